//! Private keys, and the public facts about them.

use std::fmt;

use aws_lc_rs::{
    encoding::AsDer,
    rand::SystemRandom,
    rsa::{self, KeySize},
    signature::{self, EcdsaKeyPair, EcdsaSigningAlgorithm, Ed25519KeyPair, KeyPair},
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use x509_parser::{prelude::SubjectPublicKeyInfo, public_key::PublicKey};

use crate::{der, hex, pem};

const RSA: [u64; 7] = [1, 2, 840, 113_549, 1, 1, 1];
const NULL: [u8; 2] = [5, 0];
/// The bits, the way to sign, and the last arc of that signature's OID.
static CURVES: [(u16, &EcdsaSigningAlgorithm, u64); 3] = [
    (256, &signature::ECDSA_P256_SHA256_ASN1_SIGNING, 2),
    (384, &signature::ECDSA_P384_SHA384_ASN1_SIGNING, 3),
    (521, &signature::ECDSA_P521_SHA512_ASN1_SIGNING, 4),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeyType {
    Rsa(usize),
    Ecdsa(u16),
    Ed25519,
    Dsa,
    Other,
}

/// A hash of the public key, which is enough to match a private key to a certificate.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KeyId(String);

/// It has no `Debug` and no `Serialize`, so that it cannot reach a log or a result by accident.
#[derive(Clone)]
pub struct PrivateKey {
    der: Vec<u8>,
    label: &'static str,
    pub key_type: KeyType,
    pub id: KeyId,
    /// A SubjectPublicKeyInfo.
    pub(crate) public: Vec<u8>,
}

impl KeyType {
    pub(crate) fn of(key: &SubjectPublicKeyInfo) -> Self {
        let curve = key.algorithm.parameters.as_ref().and_then(|curve| curve.as_oid().ok());
        let curve = curve.map(|curve| curve.to_id_string());
        match (key.algorithm.algorithm.to_id_string().as_str(), curve.as_deref(), key.parsed()) {
            (_, _, Ok(PublicKey::RSA(rsa))) => {
                let modulus = rsa.modulus.iter().skip_while(|byte| **byte == 0);
                let unused = modulus.clone().next().map_or(0, |byte| byte.leading_zeros() as usize);
                Self::Rsa(modulus.count() * 8 - unused)
            }
            (_, Some("1.2.840.10045.3.1.1"), _) => Self::Ecdsa(192),
            (_, Some("1.3.132.0.33"), _) => Self::Ecdsa(224),
            (_, Some("1.2.840.10045.3.1.7"), _) => Self::Ecdsa(256),
            (_, Some("1.3.132.0.34"), _) => Self::Ecdsa(384),
            (_, Some("1.3.132.0.35"), _) => Self::Ecdsa(521),
            ("1.3.101.112", ..) => Self::Ed25519,
            ("1.2.840.10040.4.1", ..) => Self::Dsa,
            _ => Self::Other,
        }
    }

    pub fn is_weak(self) -> bool {
        matches!(self, Self::Rsa(..2048) | Self::Ecdsa(..256) | Self::Dsa)
    }
}

impl fmt::Display for KeyType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Rsa(bits) => write!(f, "RSA-{bits}"),
            Self::Ecdsa(bits) => write!(f, "ECDSA-P{bits}"),
            Self::Ed25519 => f.write_str("Ed25519"),
            Self::Dsa => f.write_str("DSA"),
            Self::Other => f.write_str("other"),
        }
    }
}

impl KeyId {
    pub fn short(&self) -> &str {
        self.0.get(..16).unwrap_or(&self.0)
    }

    pub(crate) fn of(public_bits: &[u8]) -> Self {
        Self(hex(&Sha256::digest(public_bits)))
    }
}

impl PrivateKey {
    /// Reads PKCS#1, SEC1 or PKCS#8, and detects which by its structure.
    pub(crate) fn from_der(der: &[u8]) -> Result<Self, String> {
        let unreadable = || "the private key is damaged, or is not RSA, ECDSA or Ed25519".to_owned();
        let parts = der::parts_of(der).filter(|parts| parts.len() >= 2).ok_or_else(unreadable)?;
        let (label, public) = match parts[1][0] {
            der::SEQUENCE if parts[1] == rsa_algorithm() => {
                ("PRIVATE KEY", parts.get(2).and_then(|inner| rsa_public(&der::content_of(inner)?)))
            }
            der::SEQUENCE => ("PRIVATE KEY", ecdsa_public(der).or_else(|| ed25519_public(der))),
            der::OCTETS => ("EC PRIVATE KEY", ecdsa_public(der)),
            _ => ("RSA PRIVATE KEY", rsa_public(der)),
        };
        let public = public.ok_or_else(unreadable)?;
        let (_, parsed) = x509_parser::prelude::FromDer::from_der(&public).map_err(|_| unreadable())?;
        let key_type = KeyType::of(&parsed);
        let id = KeyId::of(&parsed.subject_public_key.data);
        Ok(Self { der: der.to_vec(), label, key_type, id, public })
    }

    /// Generates a key of this type, or of the next stronger type that is supported.
    pub fn generate(like: KeyType) -> Result<Self, String> {
        let rsa = |size| Some(rsa::KeyPair::generate(size).ok()?.as_der().ok()?.as_ref().to_vec());
        let ecdsa = |bits| {
            let (_, algorithm, _) = CURVES.iter().find(|(size, ..)| *size >= bits)?;
            Some(EcdsaKeyPair::generate(algorithm).ok()?.to_pkcs8v1().ok()?.as_ref().to_vec())
        };
        let der = match like {
            KeyType::Rsa(3073..) => rsa(KeySize::Rsa4096),
            KeyType::Rsa(2049..) => rsa(KeySize::Rsa3072),
            KeyType::Rsa(_) | KeyType::Dsa | KeyType::Other => rsa(KeySize::Rsa2048),
            KeyType::Ecdsa(bits) => ecdsa(bits),
            KeyType::Ed25519 => {
                Ed25519KeyPair::generate_pkcs8v1(&SystemRandom::new()).ok().map(|der| der.as_ref().to_vec())
            }
        };
        Self::from_der(&der.ok_or(format!("cannot generate a key of type {like}"))?)
    }

    pub fn public_key(&self) -> Result<crate::PublicKey, String> {
        crate::PublicKey::from_der(&self.public)
    }

    /// Keeps the format that the key was read in, because Go picks its parser by the PEM label.
    pub fn expose_pem(&self) -> String {
        pem::encode(self.label, &self.der)
    }

    pub(crate) fn label(&self) -> &'static str {
        self.label
    }

    /// The AlgorithmIdentifier of the signatures that `sign` makes.
    pub(crate) fn algorithm(&self) -> Vec<u8> {
        match (self.key_type, self.curve()) {
            (_, Some((_, _, arc))) => der::sequence([der::oid(&[1, 2, 840, 10_045, 4, 3, *arc])]),
            (KeyType::Ed25519, _) => der::sequence([der::oid(&[1, 3, 101, 112])]),
            _ => der::sequence([&der::oid(&[1, 2, 840, 113_549, 1, 1, 11])[..], &NULL]),
        }
    }

    /// Returns `body` with its signature. Certificates and requests both have this structure.
    pub(crate) fn sign(&self, body: Vec<u8>) -> Result<Vec<u8>, String> {
        let signature =
            self.signature(&body).ok_or(format!("cannot sign with this {} key", self.key_type))?;
        Ok(der::sequence([body, self.algorithm(), der::bits(&signature)]))
    }

    fn signature(&self, body: &[u8]) -> Option<Vec<u8>> {
        let random = SystemRandom::new();
        if let Some((_, algorithm, _)) = self.curve() {
            let pair = EcdsaKeyPair::from_private_key_der(algorithm, &self.der).ok()?;
            return Some(pair.sign(&random, body).ok()?.as_ref().to_vec());
        } else if self.key_type == KeyType::Ed25519 {
            return Some(Ed25519KeyPair::from_pkcs8(&self.der).ok()?.sign(body).as_ref().to_vec());
        }
        let pair = rsa::KeyPair::from_pkcs8(&self.der).or_else(|_| rsa::KeyPair::from_der(&self.der)).ok()?;
        let mut signature = vec![0; pair.public_modulus_len()];
        pair.sign(&signature::RSA_PKCS1_SHA256, &random, body, &mut signature).ok().map(|()| signature)
    }

    fn curve(&self) -> Option<&'static (u16, &'static EcdsaSigningAlgorithm, u64)> {
        CURVES.iter().find(|(bits, ..)| self.key_type == KeyType::Ecdsa(*bits))
    }
}

pub(crate) fn rsa_algorithm() -> Vec<u8> {
    der::sequence([&der::oid(&RSA)[..], &NULL])
}

/// Reads the public key from the key's own fields, so that a key too weak for the library to load can still
/// be matched.
fn rsa_public(pkcs1: &[u8]) -> Option<Vec<u8>> {
    let numbers = der::parts_of(pkcs1).filter(|numbers| numbers.len() >= 9)?;
    Some(der::sequence([rsa_algorithm(), der::bits(&der::sequence(&numbers[1..3]))]))
}

fn ecdsa_public(der: &[u8]) -> Option<Vec<u8>> {
    let pair = CURVES
        .iter()
        .find_map(|(_, algorithm, _)| EcdsaKeyPair::from_private_key_der(algorithm, der).ok())?;
    Some(pair.public_key().as_der().ok()?.as_ref().to_vec())
}

fn ed25519_public(der: &[u8]) -> Option<Vec<u8>> {
    Some(Ed25519KeyPair::from_pkcs8(der).ok()?.public_key().as_der().ok()?.as_ref().to_vec())
}
