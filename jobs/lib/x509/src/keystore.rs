//! Certificates in PKCS#12, JKS and PKCS#7.

use cms::{cert::CertificateChoices, content_info::ContentInfo, signed_data::SignedData};
use der_codec::{Decode, Encode};
use jks::decoder::Decoder;
use p12_keystore::Pkcs12Archive;
use x509_parser::pem::Pem;

use crate::{Certificate, Material, PrivateKey, der};

/// JCEKS differs from JKS in how it protects keys, which are not read.
const JAVA_MAGIC: [[u8; 4]; 2] = [[0xfe, 0xed, 0xfe, 0xed], [0xce; 4]];
const JAVA_KEY_ENTRY: u32 = 1;
const JAVA_TRUSTED_ENTRY: u32 = 2;
/// The first field of each format, in DER: the version 3, and the content type `signedData`.
const PKCS12_START: &[u8] = &[2, 1, 3];
const PKCS7_START: &[u8] = &[6, 9, 0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 7, 2];
const PKCS7_BEGIN: &str = "-----BEGIN PKCS7-----";

#[derive(Debug, PartialEq)]
pub enum KeystoreError {
    NeedsPassword,
    Unreadable(String),
}

#[derive(Clone, Copy)]
pub enum Keystore {
    Pkcs12,
    Java,
    Pkcs7,
}

impl Keystore {
    /// Detects the format by content.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        let fields = match bytes {
            [der::SEQUENCE, length @ 0x80..=0xff, rest @ ..] => {
                rest.get(usize::from(length & 0x7f)..).unwrap_or_default()
            }
            [der::SEQUENCE, _, rest @ ..] => rest,
            _ => &[],
        };
        match () {
            _ if JAVA_MAGIC.iter().any(|magic| bytes.starts_with(magic)) => Some(Self::Java),
            _ if fields.starts_with(PKCS12_START) => Some(Self::Pkcs12),
            _ if fields.starts_with(PKCS7_START) => Some(Self::Pkcs7),
            _ => crate::pem::text_of(bytes).lines().any(|line| line == PKCS7_BEGIN).then_some(Self::Pkcs7),
        }
    }

    /// Returns each key's chain, and then the other certificates together. Only PKCS#12 may need a password.
    pub fn read(self, bytes: &[u8], passwords: &[&str]) -> Result<Vec<Material>, KeystoreError> {
        let damaged = |name| {
            KeystoreError::Unreadable(format!("it is {name}, but is damaged or of a kind that is not read"))
        };
        let groups = match self {
            Self::Pkcs12 => return pkcs12(bytes, passwords),
            Self::Java => java(bytes).ok_or_else(|| damaged("a Java keystore"))?,
            Self::Pkcs7 => vec![pkcs7(bytes).ok_or_else(|| damaged("PKCS#7"))?],
        };
        Ok(groups.iter().filter(|group| !group.is_empty()).map(|group| material_of(group)).collect())
    }
}

fn material_of(certificates: &[impl AsRef<[u8]>]) -> Material {
    let mut material = Material::default();
    for der in certificates {
        match Certificate::from_der(der.as_ref()) {
            Ok(certificate) => material.certificates.push(certificate),
            Err(problem) => material.problems.push(problem),
        }
    }
    material
}

fn pkcs12(bytes: &[u8], passwords: &[&str]) -> Result<Vec<Material>, KeystoreError> {
    use p12_keystore::error::Error::{MacError, Pkcs5Error, UnpadError};
    for password in [""].iter().chain(passwords) {
        match Pkcs12Archive::from_pkcs12(bytes, password) {
            Ok(archive) => return Ok(chains_in(&archive)),
            Err(MacError(_) | UnpadError | Pkcs5Error(_)) => {}
            Err(error) => {
                return Err(KeystoreError::Unreadable(format!("it is PKCS#12, but cannot be read: {error}")));
            }
        }
    }
    Err(KeystoreError::NeedsPassword)
}

/// PKCS#12 keeps its certificates in one list, so each key's chain is followed through it.
fn chains_in(archive: &Pkcs12Archive) -> Vec<Material> {
    let mut others = material_of(&Vec::from_iter(archive.certs.iter().map(|bag| bag.cert.as_der())));
    let all = others.certificates.clone();
    let mut chains = Vec::new();
    for bag in &archive.keys {
        let Ok(key) = PrivateKey::from_der(bag.key.as_der()) else { continue };
        let linked = archive.certs.iter().find(|it| {
            it.local_key_id
                .as_deref()
                .zip(bag.local_key_id.as_ref())
                .is_some_and(|(its, ours)| its == ours.as_ref())
        });
        let linked = linked.and_then(|it| Certificate::from_der(it.cert.as_der()).ok());
        let mut chain = Vec::from_iter(linked.or_else(|| all.iter().find(|it| it.key_id == key.id).cloned()));
        while let Some(issuer) =
            all.iter().find(|ca| !chain.contains(ca) && chain.last().is_some_and(|it| it.is_issued_by(ca)))
        {
            chain.push(issuer.clone());
        }
        others.certificates.retain(|it| !chain.contains(it));
        chains.push(Material { certificates: chain, keys: vec![key], problems: Vec::new() });
    }
    chains.push(others);
    chains.retain(|it| !it.certificates.is_empty() || !it.problems.is_empty());
    chains
}

/// The library's own `load` needs the password, which protects only the keys, and allocates whatever a count claims.
fn java(bytes: &[u8]) -> Option<Vec<Vec<Vec<u8>>>> {
    let mut rest = bytes.get(4..)?;
    let number = |rest: &mut &[u8]| Decoder::new(rest).read_u32().ok();
    let version = number(&mut rest)?;
    let certificate = |rest: &mut &[u8]| Some(Decoder::new(rest).read_certificate(version).ok()?.content);
    let (mut chains, mut trusted) = (Vec::new(), Vec::new());
    for _ in 0..number(&mut rest)? {
        let tag = number(&mut rest)?;
        let alias_length = Decoder::new(&mut rest).read_u16().ok()?;
        rest = rest.get(usize::from(alias_length) + size_of::<u64>()..)?;
        match tag {
            JAVA_TRUSTED_ENTRY => trusted.push(certificate(&mut rest)?),
            JAVA_KEY_ENTRY => {
                let key_length = number(&mut rest)?;
                rest = rest.get(key_length as usize..)?;
                chains.push((0..number(&mut rest)?).map(|_| certificate(&mut rest)).collect::<Option<_>>()?);
            }
            _ => return None,
        }
    }
    chains.push(trusted);
    Some(chains)
}

fn pkcs7(bytes: &[u8]) -> Option<Vec<Vec<u8>>> {
    let blocks = match bytes[0] {
        der::SEQUENCE if Keystore::of(&bytes[..bytes.len().min(20)]).is_some() => vec![bytes.to_vec()],
        _ => {
            let text = crate::pem::text_of(bytes);
            let blocks = Pem::iter_from_buffer(text.as_bytes()).collect::<Result<Vec<_>, _>>().ok()?;
            blocks.into_iter().filter(|block| block.label == "PKCS7").map(|block| block.contents).collect()
        }
    };
    let mut all = Vec::new();
    for der in blocks {
        let signed: SignedData = ContentInfo::from_der(&der).ok()?.content.decode_as().ok()?;
        for choice in signed.certificates.iter().flat_map(|set| set.0.iter()) {
            if let CertificateChoices::Certificate(certificate) = choice {
                all.push(certificate.to_der().ok()?);
            }
        }
    }
    Some(all)
}
