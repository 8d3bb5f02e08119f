//! Reading, verifying and issuing certificates. No I/O.
//!
//! Errors are sentences for people, and never quote their input, which may be a key.

mod bundle;
mod certificate;
mod chain_recorder;
mod der;
mod embedded;
pub mod issue;
mod key;
mod keystore;
mod name;
mod pem;
mod public_key;
mod request;
pub mod seal;
mod signature;
#[cfg(test)]
mod tests;

pub use bundle::Bundle;
pub use certificate::{Certificate, Facts};
pub use chain_recorder::{AcceptedKeys, ChainRecorder};
pub use embedded::{embedded_certificates, with_base64_decoded};
pub use key::{KeyId, KeyType, PrivateKey};
pub use keystore::{Keystore, KeystoreError};
pub use name::Subject;
pub use pem::{Material, looks_like_material};
pub use public_key::PublicKey;
pub use request::Request;

fn hex(bytes: &[u8]) -> String {
    let digit = |nibble: u8| char::from(b"0123456789abcdef"[usize::from(nibble)]);
    bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]).collect()
}
