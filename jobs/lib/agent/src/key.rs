//! The secret that the agents and the coordinator of one run share. It never crosses the network.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::{constant_time, hmac};
use keelwatch_input::files::read_text;

pub const PROOF_BYTES: usize = 16;
pub type Proof = [u8; PROOF_BYTES];

#[derive(Clone)]
pub struct Key(hmac::Key);

impl Key {
    /// A shorter secret could be guessed from a proof seen on the wire.
    const MIN_SECRET_CHARS: usize = 16;

    pub fn new(secret: &str) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()))
    }

    /// Reads the token from `file`, or else from the variable KEELWATCH_AGENT_TOKEN.
    pub fn read(file: Option<&Path>) -> Result<Self> {
        let token = match file {
            Some(file) => read_text(file)?,
            None => std::env::var("KEELWATCH_AGENT_TOKEN").context(
                "keelwatch and its agents need one shared token: set KEELWATCH_AGENT_TOKEN to the same \
                 value for each, such as the output of `openssl rand -hex 16`",
            )?,
        };
        ensure!(
            token.trim().len() >= Self::MIN_SECRET_CHARS,
            "the agent token must have at least {} characters",
            Self::MIN_SECRET_CHARS
        );
        Ok(Self::new(token.trim()))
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

/// Uses the kernel's generator, because the TLS library's spends about 30 ms of CPU on its first use.
pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system has no source of randomness");
    bytes
}
