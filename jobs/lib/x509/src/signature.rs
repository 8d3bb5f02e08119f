//! Checking signatures.

use aws_lc_rs::signature::{self, UnparsedPublicKey, VerificationAlgorithm};
use x509_parser::{
    asn1_rs::BitString,
    prelude::{AlgorithmIdentifier, SubjectPublicKeyInfo, X509Error},
};

use crate::KeyType;

/// Returns `None` if the algorithm or key is not supported.
pub fn verify(
    key: &SubjectPublicKeyInfo,
    algorithm: &AlgorithmIdentifier,
    value: &BitString,
    signed: &[u8],
) -> Option<bool> {
    let oid = algorithm.algorithm.to_id_string();
    // x509-parser wrongly rejects some of these signatures, and cannot check the others.
    let beyond_the_parser: &dyn VerificationAlgorithm = match (KeyType::of(key), oid.as_str()) {
        (KeyType::Rsa(1024..2048), "1.2.840.113549.1.1.11") => {
            &signature::RSA_PKCS1_1024_8192_SHA256_FOR_LEGACY_USE_ONLY
        }
        (KeyType::Ecdsa(256), "1.2.840.10045.4.3.4") => &signature::ECDSA_P256_SHA512_ASN1,
        (KeyType::Ecdsa(384), "1.2.840.10045.4.3.4") => &signature::ECDSA_P384_SHA512_ASN1,
        (KeyType::Ecdsa(521), "1.2.840.10045.4.3.2") => &signature::ECDSA_P521_SHA256_ASN1,
        (KeyType::Ecdsa(521), "1.2.840.10045.4.3.3") => &signature::ECDSA_P521_SHA384_ASN1,
        (KeyType::Ecdsa(521), "1.2.840.10045.4.3.4") => &signature::ECDSA_P521_SHA512_ASN1,
        (KeyType::Rsa(..2048 | 8193..) | KeyType::Other, _) => return None,
        _ => {
            return match x509_parser::verify::verify_signature(key, algorithm, value, signed) {
                Err(X509Error::SignatureUnsupportedAlgorithm) => None,
                // PSS is checked with one length of salt, and OpenSSL signs with another.
                Err(_) if oid == "1.2.840.113549.1.1.10" => None,
                result => Some(result.is_ok()),
            };
        }
    };
    Some(
        UnparsedPublicKey::new(beyond_the_parser, &key.subject_public_key.data)
            .verify(signed, &value.data)
            .is_ok(),
    )
}

pub fn broken_hash(algorithm: &AlgorithmIdentifier) -> Option<&'static str> {
    match algorithm.algorithm.to_id_string().as_str() {
        "1.2.840.113549.1.1.2" => Some("MD2"),
        "1.2.840.113549.1.1.4" => Some("MD5"),
        "1.2.840.113549.1.1.5" | "1.3.14.3.2.29" | "1.2.840.10045.4.1" | "1.2.840.10040.4.3" => Some("SHA-1"),
        _ => None,
    }
}
