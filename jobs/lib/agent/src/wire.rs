//! The bytes that agents exchange on their port.
//!
//! ```text
//! TCP probe:  greeting →   ← identity   upload →   ← ack   ack →   ← download
//! TCP orders: greeting →   ← identity   ← challenge   proof →   then lines of JSON
//! UDP:        datagram →   ← the same datagram, marked as a reply, with the time
//! ```
//! Every step but the payloads fits in one small packet, so a stall shows which way large packets are lost.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{
    key::{Key, PROOF_BYTES, Proof},
    protocol::Mark,
};

pub const PAYLOAD_BYTES: u32 = 16 << 10;
pub const ACK: u8 = b'+';
pub const MAGIC: [u8; 4] = *b"kwa1";

pub const FOR_PROBE: u8 = b'p';
pub const FOR_ORDERS: u8 = b'o';
pub const FOR_CHALLENGE: u8 = b'c';
const FOR_IDENTITY: u8 = b'i';
const FOR_DATAGRAM: u8 = b'd';

/// The payload is not all zeros, because a compressing link would shrink that to one small packet.
static PAYLOAD: [u8; PAYLOAD_BYTES as usize] = {
    let mut bytes = [0; PAYLOAD_BYTES as usize];
    let mut state = 1u32;
    let mut index = 0;
    while index < bytes.len() {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        bytes[index] = (state >> 24) as u8;
        index += 1;
    }
    bytes
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Greeting {
    pub purpose: u8,
    pub mark: Mark,
    pub nonce: u64,
    pub upload: u32,
    pub download: u32,
}

impl Greeting {
    const FIELD_BYTES: usize = 29;
    pub const BYTES: usize = Self::FIELD_BYTES + PROOF_BYTES;

    pub fn encode(&self, key: &Key) -> Vec<u8> {
        let mark = self.mark.to_be_bytes();
        let nonce = self.nonce.to_be_bytes();
        let mut bytes = [
            &MAGIC[..],
            &[self.purpose],
            &mark,
            &nonce,
            &self.upload.to_be_bytes(),
            &self.download.to_be_bytes(),
        ]
        .concat();
        bytes.extend(key.prove(self.purpose, &[&bytes]));
        bytes
    }

    pub fn decode(bytes: &[u8; Self::BYTES]) -> Option<Self> {
        let mut rest = bytes.strip_prefix(&MAGIC)?;
        let greeting = Self {
            purpose: u8::from_be_bytes(take(&mut rest)?),
            mark: u64::from_be_bytes(take(&mut rest)?),
            nonce: u64::from_be_bytes(take(&mut rest)?),
            upload: u32::from_be_bytes(take(&mut rest)?),
            download: u32::from_be_bytes(take(&mut rest)?),
        };
        (greeting.upload.max(greeting.download) <= PAYLOAD_BYTES).then_some(greeting)
    }

    pub fn was_made_with(&self, key: &Key, bytes: &[u8; Self::BYTES]) -> bool {
        let (fields, proof) = bytes.split_at(Self::FIELD_BYTES);
        key.accepts(proof, self.purpose, &[fields])
    }
}

pub enum PeerIdentity {
    Proven(String),
    OtherKey,
    NotAnAgent,
}

pub fn encode_identity(name: &str, nonce: u64, key: &Key) -> Vec<u8> {
    let proof = key.prove(FOR_IDENTITY, &[&nonce.to_be_bytes(), name.as_bytes()]);
    [&MAGIC[..], &proof, &(name.len() as u16).to_be_bytes(), name.as_bytes()].concat()
}

pub async fn read_identity(
    from: &mut (impl AsyncRead + Unpin),
    nonce: u64,
    key: &Key,
) -> io::Result<PeerIdentity> {
    let (mut magic, mut proof): ([u8; 4], Proof) = Default::default();
    from.read_exact(&mut magic).await?;
    if magic != MAGIC {
        return Ok(PeerIdentity::NotAnAgent);
    }
    from.read_exact(&mut proof).await?;
    let mut name = vec![0; from.read_u16().await?.into()];
    from.read_exact(&mut name).await?;
    Ok(match key.accepts(&proof, FOR_IDENTITY, &[&nonce.to_be_bytes(), &name]) {
        true => PeerIdentity::Proven(String::from_utf8_lossy(&name).into_owned()),
        false => PeerIdentity::OtherKey,
    })
}

pub async fn write_payload(to: &mut (impl AsyncWrite + Unpin), bytes: u32) -> io::Result<()> {
    to.write_all(&PAYLOAD[..bytes as usize]).await
}

/// Fails with `InvalidData` if the bytes are not the ones that were sent.
pub async fn read_payload(from: &mut (impl AsyncRead + Unpin), bytes: u32) -> io::Result<()> {
    let mut buffer = vec![0; bytes as usize / 2 + 1];
    for expected in PAYLOAD[..bytes as usize].chunks(buffer.len()) {
        from.read_exact(&mut buffer[..expected.len()]).await?;
        if buffer[..expected.len()] != *expected {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the payload was corrupted in transit"));
        }
    }
    Ok(())
}

/// A reply is as long as its request, so an agent cannot amplify anything.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Datagram {
    pub is_reply: bool,
    pub mark: Mark,
    pub sequence: u16,
    /// In a reply, the time by the answering agent's clock.
    pub time_us: i64,
}

impl Datagram {
    pub const BYTES: usize = 23 + PROOF_BYTES;

    /// The tag is the same for every datagram of a run. It rejects unrelated traffic, and is cheap to check.
    pub fn tag(key: &Key) -> Proof {
        key.prove(FOR_DATAGRAM, &[])
    }

    pub fn encode(&self, tag: &Proof) -> Vec<u8> {
        let mark = self.mark.to_be_bytes();
        let sequence = self.sequence.to_be_bytes();
        [&MAGIC[..], &[self.is_reply.into()], &mark, &sequence, &self.time_us.to_be_bytes(), tag].concat()
    }

    /// The datagram, and the tag that it came with.
    pub fn decode(bytes: &[u8]) -> Option<(Self, Proof)> {
        let mut rest = bytes.strip_prefix(&MAGIC)?;
        let datagram = Self {
            is_reply: take(&mut rest)? != [0],
            mark: u64::from_be_bytes(take(&mut rest)?),
            sequence: u16::from_be_bytes(take(&mut rest)?),
            time_us: i64::from_be_bytes(take(&mut rest)?),
        };
        Some((datagram, rest.try_into().ok()?))
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greeting_with_any_bit_changed_is_not_accepted() {
        let key = Key::new("secret");
        let greeting = Greeting { purpose: FOR_PROBE, mark: 7, nonce: 9, upload: 1, download: 2 };
        let bytes: [u8; Greeting::BYTES] = greeting.encode(&key).try_into().unwrap();
        let accepted = |bytes: &[u8; Greeting::BYTES], key| {
            Greeting::decode(bytes).filter(|g| g.was_made_with(key, bytes))
        };
        assert_eq!(accepted(&bytes, &key), Some(greeting));
        let other = Key::new("other");
        assert_eq!(accepted(&bytes, &other), None);
        for bit in 0..bytes.len() * 8 {
            let mut changed = bytes;
            changed[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(accepted(&changed, &key), None);
        }
    }

    #[test]
    fn only_a_whole_datagram_decodes() {
        let datagram = Datagram { is_reply: true, mark: u64::MAX, sequence: 3, time_us: -1 };
        let bytes = datagram.encode(&[1; PROOF_BYTES]);
        assert_eq!(
            (bytes.len(), Datagram::decode(&bytes)),
            (Datagram::BYTES, Some((datagram, [1; PROOF_BYTES])))
        );
        assert!((0..bytes.len()).all(|length| Datagram::decode(&bytes[..length]).is_none()));
    }
}
