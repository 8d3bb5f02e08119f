//! Certificates and keys in a file, however it was saved.

use base64::{Engine, engine::general_purpose::STANDARD};
use keelwatch_results::text;

use crate::{Certificate, PrivateKey, der};

const BEGIN: &str = "-----BEGIN ";
const END: &str = "-----END ";
const DASHES: &str = "-----";

/// The certificates and keys that could be read, and the errors for the rest.
#[derive(Default)]
pub struct Material {
    pub certificates: Vec<Certificate>,
    pub keys: Vec<PrivateKey>,
    pub problems: Vec<String>,
}

/// Detects PEM or DER by content, for a file whose name does not show its type.
pub fn looks_like_material(bytes: &[u8]) -> bool {
    let starts_a_block = |line: &str| line.starts_with(BEGIN);
    Certificate::from_der(bytes).is_ok() || text_of(bytes).lines().any(starts_a_block)
}

impl Material {
    /// Reads DER, or PEM with any text around its blocks. Blocks of other kinds, such as public keys, are
    /// ignored.
    pub fn read(bytes: &[u8]) -> Self {
        let mut material = Self::default();
        let text = text_of(bytes);
        if bytes.first() == Some(&der::SEQUENCE) && der::parts_of(bytes).is_some() {
            match (Certificate::from_der(bytes), PrivateKey::from_der(bytes)) {
                (Ok(certificate), _) => material.certificates.push(certificate),
                (_, Ok(key)) => material.keys.push(key),
                _ => material
                    .problems
                    .push("it is DER, but neither a certificate nor a private key".to_owned()),
            }
        } else if text.trim().is_empty() {
            material.problems.push("it is empty".to_owned());
        } else if !text.contains(BEGIN) {
            material.problems.push("it holds neither PEM nor DER".to_owned());
        } else {
            material.add_blocks(&text);
        }
        material
    }

    /// Fails on any error. Use this for a file that is about to be rewritten, where nothing may be skipped.
    pub fn read_whole(bytes: &[u8]) -> Result<Self, String> {
        let material = Self::read(bytes);
        material.problems.first().cloned().map_or(Ok(material), Err)
    }

    fn add_blocks(&mut self, text: &str) {
        let mut pieces = text.split(BEGIN);
        let mut before = pieces.next().unwrap_or_default();
        let mut line = 1;
        for block in pieces {
            line += before.matches('\n').count();
            if before.ends_with(DASHES) {
                let cause = "two blocks are joined with no line break, which OpenSSL and Go reject";
                self.problems.push(format!("line {line}: {cause}"));
            }
            if let Err(cause) = self.add_block(block) {
                self.problems.push(format!("line {line}: {cause}"));
            }
            before = block;
        }
    }

    fn add_block(&mut self, block: &str) -> Result<(), String> {
        let (label, rest) = block.split_once(DASHES).ok_or("the BEGIN line is truncated")?;
        let is_certificate = ["CERTIFICATE", "X509 CERTIFICATE", "TRUSTED CERTIFICATE"].contains(&label);
        if label == "PKCS7" {
            return Err("it is PKCS#7, where PEM certificates are needed: convert it with `openssl pkcs7 -print_certs`".to_owned());
        } else if !is_certificate && !label.ends_with("PRIVATE KEY") {
            return Ok(());
        }
        let (body, _) = rest.split_once(END).ok_or("the block has no END line")?;
        if label.starts_with("ENCRYPTED") || body.contains("ENCRYPTED") {
            return Err("the private key is encrypted".to_owned());
        }
        let base64: Vec<u8> = body.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
        let der = STANDARD.decode(base64).map_err(|_| "the block is not valid base64")?;
        if is_certificate {
            self.certificates.push(Certificate::from_der(&der)?);
            return Ok(());
        }
        let key = PrivateKey::from_der(&der)?;
        if key.label() != label {
            return Err(format!("the key has the wrong label, which kubeadm rejects: write {}", key.label()));
        }
        self.keys.push(key);
        Ok(())
    }
}

/// Text above a block may be in any encoding.
pub(crate) fn text_of(bytes: &[u8]) -> String {
    let lossy = |_| String::from_utf8_lossy(bytes).into_owned();
    text::decode(bytes).map_or_else(lossy, String::from)
}

pub fn encode(label: &str, der: &[u8]) -> String {
    let lines: String = der.chunks(48).map(|line| STANDARD.encode(line) + "\n").collect();
    format!("{BEGIN}{label}{DASHES}\n{lines}{END}{label}{DASHES}\n")
}
