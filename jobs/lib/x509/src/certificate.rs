//! One certificate, parsed once and cheap to copy.

use std::{cmp::Ordering, fmt, hash::Hash, net::IpAddr, ops::Deref, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use sha2::{Digest, Sha256};
use x509_parser::{
    prelude::{GeneralName, ParsedExtension, X509Certificate},
    time::ASN1Time,
};

use crate::{KeyId, KeyType, Subject, hex, pem, signature};

#[derive(Clone)]
pub struct Certificate(Arc<Facts>);

pub struct Facts {
    pub der: Vec<u8>,
    pub sha256: String,
    pub subject: Subject,
    pub issuer: Subject,
    /// The serial number, in decimal.
    pub serial: String,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    /// The subject alternative names, as OpenSSL writes them: `DNS:name`, `IP:address`.
    pub sans: Vec<String>,
    pub key_type: KeyType,
    pub key_id: KeyId,
    /// A self-issued v1 certificate counts, since it has no way to say so.
    pub is_ca: bool,
    pub may_sign: bool,
    /// How many CAs may be between it and a leaf.
    pub path_length: Option<u64>,
    pub has_name_constraints: bool,
    /// Its extended key usage, if it has one, allows a TLS server.
    pub may_serve: bool,
    /// The same, for a TLS client.
    pub may_be_a_client: bool,
    pub signature_oid: String,
    /// The hash that it is signed with, if that one is broken.
    pub broken_hash: Option<&'static str>,
    pub(crate) subject_key_identifier: Option<Vec<u8>>,
    authority_key_identifier: Option<Vec<u8>>,
}

impl Certificate {
    pub fn from_der(der: &[u8]) -> Result<Self, String> {
        let (rest, parsed) = x509_parser::parse_x509_certificate(der)
            .map_err(|_| "the certificate is damaged: it is not valid X.509".to_owned())?;
        let der = &der[..der.len() - rest.len()];
        let subject = Subject::of(parsed.subject());
        let issuer = Subject::of(parsed.issuer());
        let is_ca = parsed.is_ca() || parsed.version().0 == 0 && subject == issuer;
        let mut facts = Facts {
            der: der.to_vec(),
            sha256: hex(&Sha256::digest(der)),
            subject,
            issuer,
            serial: parsed.serial.to_string(),
            not_before: timestamp(parsed.validity().not_before),
            not_after: timestamp(parsed.validity().not_after),
            sans: Vec::new(),
            key_type: KeyType::of(parsed.public_key()),
            key_id: KeyId::of(&parsed.public_key().subject_public_key.data),
            is_ca,
            may_sign: is_ca,
            path_length: None,
            has_name_constraints: false,
            may_serve: true,
            may_be_a_client: true,
            signature_oid: parsed.signature_algorithm.algorithm.to_id_string(),
            broken_hash: signature::broken_hash(&parsed.signature_algorithm),
            subject_key_identifier: None,
            authority_key_identifier: None,
        };
        parsed.extensions().iter().for_each(|extension| facts.add(extension.parsed_extension()));
        Ok(Self(Arc::new(facts)))
    }

    /// Such as "CN=kubernetes (3aac7f2d, expires 2029-06-13)".
    pub fn name_and_expiry(&self) -> String {
        format!("{} ({}, expires {})", self.subject, &self.sha256[..8], self.not_after.strftime("%Y-%m-%d"))
    }

    pub fn to_pem(&self) -> String {
        pem::encode("CERTIFICATE", &self.der)
    }

    /// Returns the ID in StarlingX's format. Two CAs can have the same ID, so use it only for display, and
    /// compare `sha256`.
    pub fn id(&self) -> String {
        format!("{}-{}", self.issuer.starlingx_hash(), self.serial)
    }

    /// Returns the name, with enough of the fingerprint to distinguish certificates that have the same name.
    pub fn label(&self) -> String {
        let name = Some(self.subject.to_string()).filter(|name| !name.is_empty());
        format!("{} ({})", name.or(self.sans.first().cloned()).unwrap_or_default(), &self.sha256[..8])
    }

    /// Checks the signature. If its algorithm cannot be checked, as with MD5, compares the name and key
    /// identifier.
    pub fn is_issued_by(&self, ca: &Self) -> bool {
        let identifiers = self.authority_key_identifier.as_ref().zip(ca.subject_key_identifier.as_ref());
        self.issuer == ca.subject
            && self.is_signed_by(ca).unwrap_or_else(|| identifiers.is_none_or(|(ours, its)| ours == its))
    }

    /// Returns `None` if the algorithm cannot be checked.
    pub fn is_signed_by(&self, ca: &Self) -> Option<bool> {
        let own = self.parsed();
        let signed = own.tbs_certificate.as_ref();
        signature::verify(ca.parsed().public_key(), &own.signature_algorithm, &own.signature_value, signed)
    }

    /// Whether OpenSSL could try this CA in place of `other`. It tries only one CA of a name, and tells two apart
    /// only if both have a key identifier. Go and rustls try them all.
    pub fn is_mistaken_for(&self, other: &Self) -> bool {
        let identifiers = self.subject_key_identifier.as_ref().zip(other.subject_key_identifier.as_ref());
        self != other
            && self.subject.is_same_to_openssl(&other.subject)
            && identifiers.is_none_or(|(ours, its)| ours == its)
    }

    /// Without this extension, OpenSSL finds the issuer by its name alone.
    pub fn names_its_issuers_key(&self) -> bool {
        self.authority_key_identifier.is_some()
    }

    /// Whether the two say the same about the same key, whatever their dates.
    pub fn has_identity_of(&self, other: &Self) -> bool {
        (&self.key_id, &self.subject, &self.issuer, &self.sans, self.is_ca)
            == (&other.key_id, &other.subject, &other.issuer, &other.sans, other.is_ca)
    }

    pub fn is_self_signed(&self) -> bool {
        self.is_issued_by(self)
    }

    pub fn is_valid_at(&self, time: Timestamp) -> bool {
        (self.not_before..=self.not_after).contains(&time)
    }

    /// Returns when cert-manager renews the certificate. If `planned` belongs to another certificate's
    /// status, the default is used.
    pub fn cert_manager_renewal(&self, planned: Option<Timestamp>) -> Timestamp {
        let default = self.not_before + self.not_after.duration_since(self.not_before) / 3 * 2;
        planned.filter(|time| self.is_valid_at(*time)).unwrap_or(default)
    }

    pub(crate) fn parsed(&self) -> X509Certificate<'_> {
        x509_parser::parse_x509_certificate(&self.der).expect("it was parsed when it was made").1
    }
}

impl Facts {
    fn add(&mut self, extension: &ParsedExtension) {
        match extension {
            ParsedExtension::SubjectAlternativeName(names) => {
                self.sans = names.general_names.iter().map(alternative_name).collect();
            }
            ParsedExtension::KeyUsage(usage) => self.may_sign &= usage.key_cert_sign(),
            ParsedExtension::BasicConstraints(limits) => {
                self.path_length = limits.path_len_constraint.map(u64::from)
            }
            ParsedExtension::NameConstraints(_) => self.has_name_constraints = true,
            ParsedExtension::ExtendedKeyUsage(usage) => {
                self.may_serve = usage.any || usage.server_auth;
                self.may_be_a_client = usage.any || usage.client_auth;
            }
            ParsedExtension::SubjectKeyIdentifier(id) => self.subject_key_identifier = Some(id.0.to_vec()),
            ParsedExtension::AuthorityKeyIdentifier(authority) => {
                self.authority_key_identifier = authority.key_identifier.as_ref().map(|id| id.0.to_vec());
            }
            _ => {}
        }
    }
}

/// "No expiry" is written as the last second of 9999, which is a day past what a `Timestamp` holds.
fn timestamp(time: ASN1Time) -> Timestamp {
    let seconds = time.timestamp().clamp(Timestamp::MIN.as_second(), Timestamp::MAX.as_second());
    Timestamp::from_second(seconds).unwrap_or_default()
}

fn alternative_name(name: &GeneralName) -> String {
    match name {
        GeneralName::DNSName(name) => format!("DNS:{name}"),
        GeneralName::RFC822Name(address) => format!("email:{address}"),
        GeneralName::URI(uri) => format!("URI:{uri}"),
        GeneralName::IPAddress(bytes) => {
            let v4 = <[u8; 4]>::try_from(*bytes).map(IpAddr::from);
            let address = v4.or(<[u8; 16]>::try_from(*bytes).map(IpAddr::from));
            format!("IP:{}", address.map_or(hex(bytes), |address| address.to_string()))
        }
        GeneralName::DirectoryName(name) => format!("DirName:{}", Subject::of(name)),
        GeneralName::RegisteredID(oid) => format!("RID:{oid}"),
        GeneralName::OtherName(oid, _) => format!("othername:{oid}"),
        _ => "unsupported".to_owned(),
    }
}

impl Deref for Certificate {
    type Target = Facts;

    fn deref(&self) -> &Facts {
        &self.0
    }
}

impl PartialEq for Certificate {
    fn eq(&self, other: &Self) -> bool {
        self.sha256 == other.sha256
    }
}

impl Eq for Certificate {}

impl Hash for Certificate {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.sha256.hash(state);
    }
}

impl PartialOrd for Certificate {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Certificate {
    fn cmp(&self, other: &Self) -> Ordering {
        self.sha256.cmp(&other.sha256)
    }
}

impl fmt::Debug for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.label())
    }
}

impl Serialize for Certificate {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(&self.der))
    }
}

impl<'de> Deserialize<'de> for Certificate {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let der = STANDARD.decode(String::deserialize(deserializer)?).map_err(D::Error::custom)?;
        Self::from_der(&der).map_err(D::Error::custom)
    }
}
