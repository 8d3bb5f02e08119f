//! Properties that must hold for any bytes that reach an agent or its coordinator. ci/fuzz calls these.

use futures::FutureExt;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Key,
    protocol::{Hello, ProbeResult, Request, read_message},
    wire::{self, Datagram, Greeting, PAYLOAD_BYTES, PeerIdentity},
};

/// Decoded messages must encode to the same value, and no input may be accepted as proof of the key.
pub fn port(bytes: &[u8]) {
    let key = Key::new("a key that no input has");
    if let Some((whole, greeting)) =
        bytes.first_chunk().and_then(|whole| Some((whole, Greeting::decode(whole)?)))
    {
        assert!(
            greeting.upload.max(greeting.download) <= PAYLOAD_BYTES && !greeting.was_made_with(&key, whole)
        );
        assert_eq!(greeting.encode(&key).first_chunk().and_then(Greeting::decode), Some(greeting));
    }
    if let Some((datagram, tag)) = Datagram::decode(bytes) {
        assert!(
            bytes.len() == Datagram::BYTES
                && Datagram::decode(&datagram.encode(&tag)) == Some((datagram, tag))
        );
    }
    let identity = wire::read_identity(&mut &*bytes, 0, &key).now_or_never();
    assert!(!matches!(identity, None | Some(Ok(PeerIdentity::Proven(_)))));
}

/// A message must be unchanged after it is serialised and parsed again.
pub fn messages(bytes: &[u8]) {
    fn read<T: DeserializeOwned + Serialize>(mut bytes: &[u8]) -> Option<Vec<u8>> {
        let message: T = read_message(&mut bytes).now_or_never()?.ok()??;
        serde_json::to_vec(&message).ok()
    }
    for read in [read::<Request>, read::<Hello>, read::<Vec<ProbeResult>>] {
        if let Some(written) = read(bytes) {
            assert_eq!(read(&written), Some(written));
        }
    }
}
