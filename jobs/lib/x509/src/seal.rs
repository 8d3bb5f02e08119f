//! Sending a key through a pod's log. Only the holder of the `Recipient` can open it.

use aws_lc_rs::{
    aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey},
    agreement::{self, PrivateKey, UnparsedPublicKey, X25519},
    error::Unspecified,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub struct Recipient(PrivateKey);

/// An X25519 public key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Address(Vec<u8>);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Sealed {
    sender: Address,
    ciphertext: Vec<u8>,
}

impl Recipient {
    pub fn new() -> Result<Self, String> {
        PrivateKey::generate(&X25519).map(Self).map_err(failure)
    }

    /// For a recipient that must outlive its process. The same seed gives the same address.
    pub fn from_seed(seed: &[u8]) -> Result<Self, String> {
        PrivateKey::from_private_key(&X25519, seed).map(Self).map_err(|_| failure(Unspecified))
    }

    pub fn random_seed() -> Result<[u8; 32], String> {
        let mut seed = [0; 32];
        aws_lc_rs::rand::fill(&mut seed).map(|()| seed).map_err(failure)
    }

    pub fn address(&self) -> Result<Address, String> {
        Ok(Address(self.0.compute_public_key().map_err(failure)?.as_ref().to_vec()))
    }

    pub fn open(&self, Sealed { sender, mut ciphertext }: Sealed) -> Result<Vec<u8>, String> {
        let key = self.shared_key(&sender, [&sender, &self.address()?])?;
        Ok(key.open_in_place(only_nonce(), Aad::empty(), &mut ciphertext).map_err(failure)?.to_vec())
    }

    fn shared_key(&self, peer: &Address, [from, to]: [&Address; 2]) -> Result<LessSafeKey, String> {
        let derive =
            |secret: &[u8]| UnboundKey::new(&AES_256_GCM, &Sha256::digest([secret, &from.0, &to.0].concat()));
        let key = agreement::agree(&self.0, UnparsedPublicKey::new(&X25519, &peer.0), Unspecified, derive);
        key.map(LessSafeKey::new).map_err(failure)
    }
}

impl Address {
    pub fn seal(&self, secret: &[u8]) -> Result<Sealed, String> {
        let once = Recipient::new()?;
        let sender = once.address()?;
        let mut ciphertext = secret.to_vec();
        let key = once.shared_key(self, [&sender, self])?;
        key.seal_in_place_append_tag(only_nonce(), Aad::empty(), &mut ciphertext).map_err(failure)?;
        Ok(Sealed { sender, ciphertext })
    }
}

/// Each key seals one message.
fn only_nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; 12])
}

fn failure(_: Unspecified) -> String {
    "the key could not be sealed or unsealed".to_owned()
}
