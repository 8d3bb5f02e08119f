//! The secret that the agents and the coordinator of one run share. It never crosses the network.

use aws_lc_rs::{constant_time, hmac};

pub const PROOF_BYTES: usize = 16;
pub type Proof = [u8; PROOF_BYTES];

#[derive(Clone)]
pub struct Key(hmac::Key);

impl Key {
    /// A shorter secret could be guessed from a proof seen on the wire.
    pub const MIN_SECRET_CHARS: usize = 16;

    pub fn new(secret: &str) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()))
    }

    pub fn random_secret() -> String {
        random::<16>().iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// `purpose` keeps a proof made for one step from being replayed as another.
    pub(crate) fn prove(&self, purpose: u8, parts: &[&[u8]]) -> Proof {
        let mut context = hmac::Context::with_key(&self.0);
        context.update(&[purpose]);
        parts.iter().for_each(|part| context.update(part));
        *context.sign().as_ref().first_chunk().expect("SHA-256 is longer than a proof")
    }

    pub(crate) fn accepts(&self, proof: &[u8], purpose: u8, parts: &[&[u8]]) -> bool {
        constant_time::verify_slices_are_equal(proof, &self.prove(purpose, parts)).is_ok()
    }
}

/// From the kernel: the TLS library's generator spends about 30 ms of CPU on its first use.
pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system has no source of randomness");
    bytes
}
