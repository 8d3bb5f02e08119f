//! A public key by itself, as in `sa.pub`.

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use sha2::{Digest, Sha256};
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo};

use crate::{KeyId, KeyType, der, embedded::without_line_breaks, key::rsa_algorithm, pem};

const BEGIN: &str = "-----BEGIN PUBLIC KEY-----";

#[derive(Debug, Clone, PartialEq)]
pub struct PublicKey {
    der: Vec<u8>,
    pub id: KeyId,
    pub key_type: KeyType,
}

impl PublicKey {
    pub(crate) fn from_der(der: &[u8]) -> Result<Self, String> {
        let (_, parsed) = SubjectPublicKeyInfo::from_der(der).map_err(|_| "the public key is damaged")?;
        Ok(Self {
            der: parsed.raw.to_vec(),
            id: KeyId::of(&parsed.subject_public_key.data),
            key_type: KeyType::of(&parsed),
        })
    }

    /// Reads an RSA key of a JWKS. kubeadm makes no other kind unless it is told to.
    pub fn from_jwk(modulus: &str, exponent: &str) -> Option<Self> {
        let number = |text| URL_SAFE_NO_PAD.decode(text).ok().map(|bytes| der::integer(&bytes));
        let numbers = der::sequence([number(modulus)?, number(exponent)?]);
        Self::of_rsa(&numbers)
    }

    /// The keys inside text of any format.
    pub fn all_in(text: &str) -> Vec<Self> {
        blocks_in(text, BEGIN).filter_map(|der| Self::from_der(&der).ok()).collect()
    }

    /// Kubernetes does not read this form, but a verifier may.
    pub fn in_pkcs1_form(text: &str) -> Vec<Self> {
        blocks_in(text, "-----BEGIN RSA PUBLIC KEY-----")
            .filter_map(|numbers| Self::of_rsa(&numbers))
            .collect()
    }

    fn of_rsa(numbers: &[u8]) -> Option<Self> {
        Self::from_der(&der::sequence([rsa_algorithm(), der::bits(numbers)])).ok()
    }

    /// For a file that is about to be rewritten, so any other block is an error.
    pub fn read_whole(bytes: &[u8]) -> Result<Vec<Self>, String> {
        let text = String::from_utf8_lossy(bytes);
        let keys = Self::all_in(&text);
        match !keys.is_empty() && keys.len() == text.matches("-----BEGIN ").count() {
            true => Ok(keys),
            false => Err("it must hold PUBLIC KEY blocks, and no other kind".to_owned()),
        }
    }

    pub fn to_pem(&self) -> String {
        pem::encode("PUBLIC KEY", &self.der)
    }

    /// The `kid` that Kubernetes gives the tokens which this key verifies.
    pub fn kid(&self) -> String {
        URL_SAFE_NO_PAD.encode(Sha256::digest(&self.der))
    }
}

fn blocks_in(text: &str, begin: &str) -> impl Iterator<Item = Vec<u8>> {
    let content = |block: &str| STANDARD.decode(without_line_breaks(block.split_once("-----END")?.0)).ok();
    text.split(begin).skip(1).filter_map(content)
}

impl Serialize for PublicKey {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(&self.der))
    }
}

impl<'de> Deserialize<'de> for PublicKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let der = STANDARD.decode(String::deserialize(deserializer)?).map_err(D::Error::custom)?;
        Self::from_der(&der).map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use keelwatch_testkit::openssl::OpenSsl;

    use super::*;

    #[test]
    fn both_forms_of_an_rsa_key_are_the_same_key() {
        let ssl = OpenSsl::new();
        ssl.run("genrsa -out sa.key 2048");
        let usual = PublicKey::all_in(&ssl.run("rsa -in sa.key -pubout"));
        assert_eq!(usual.len(), 1);
        assert_eq!(PublicKey::in_pkcs1_form(&ssl.run("rsa -in sa.key -RSAPublicKey_out")), usual);
    }
}
