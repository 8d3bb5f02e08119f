//! Issuing certificates. Names and extensions are copied as bytes, and every certificate is verified before it is returned.

use jiff::{SignedDuration, Timestamp};
use sha2::{Digest, Sha256};
use x509_parser::prelude::ParsedExtension;
use yasna::{Tag, tags};

use crate::{Certificate, Material, PrivateKey, Request, Subject, der};

/// Certificates are backdated by this much, as kubeadm and the controller manager do, for clocks that are
/// slightly behind.
pub const BACKDATE: SignedDuration = SignedDuration::from_mins(5);

const SUBJECT_KEY_IDENTIFIER: [u64; 4] = [2, 5, 29, 14];
const KEY_USAGE: [u64; 4] = [2, 5, 29, 15];
const SUBJECT_ALT_NAME: [u64; 4] = [2, 5, 29, 17];
const BASIC_CONSTRAINTS: [u64; 4] = [2, 5, 29, 19];
const AUTHORITY_KEY_IDENTIFIER: [u64; 4] = [2, 5, 29, 35];
const EXTENDED_KEY_USAGE: [u64; 4] = [2, 5, 29, 37];
const TRUE: [u8; 3] = [1, 1, 0xff];

/// A CA with its key, which are known to match.
#[derive(Clone)]
pub struct Authority {
    certificate: Certificate,
    key: PrivateKey,
}

pub enum Usage<'a> {
    Client,
    Server { dns_name: &'a str },
}

struct Template<'a> {
    subject: &'a Subject,
    public_key: &'a [u8],
    validity: [Timestamp; 2],
    extensions: Vec<Vec<u8>>,
}

impl Authority {
    pub fn new(certificate: Certificate, key: PrivateKey) -> Result<Self, String> {
        match certificate.key_id == key.id {
            true => Ok(Self { certificate, key }),
            false => Err(format!("the key is not that of {}", certificate.label())),
        }
    }

    /// One certificate and its key, in either order.
    pub fn read(pem: &[u8]) -> Result<Self, String> {
        let Material { certificates, keys, .. } = Material::read_whole(pem)?;
        match (&certificates[..], &keys[..]) {
            ([certificate], [key]) => Self::new(certificate.clone(), key.clone()),
            _ => Err(format!(
                "it must hold one certificate and one private key, and holds {} and {}",
                certificates.len(),
                keys.len()
            )),
        }
    }

    pub fn create(
        subject: &Subject,
        key: PrivateKey,
        now: Timestamp,
        until: Timestamp,
    ) -> Result<Self, String> {
        let extensions = vec![
            // Digital signature, key encipherment and certificate signing.
            extension(&KEY_USAGE, true, &der::primitive(tags::TAG_BITSTRING, &[2, 0xa4])),
            extension(&BASIC_CONSTRAINTS, true, &der::sequence([TRUE])),
            key_identifier(&key.public),
        ];
        let template =
            Template { subject, public_key: &key.public, validity: [now - BACKDATE, until], extensions };
        let certificate = template.sign(subject, &key)?;
        verified(&certificate, &certificate)?;
        Self::new(certificate, key)
    }

    pub fn certificate(&self) -> &Certificate {
        &self.certificate
    }

    pub fn key(&self) -> &PrivateKey {
        &self.key
    }

    /// The certificate, then the key.
    pub fn expose_pem(&self) -> String {
        self.certificate.to_pem() + &self.key.expose_pem()
    }

    pub fn issue(
        &self,
        subject: &Subject,
        usage: Usage,
        key: &PrivateKey,
        [now, until]: [Timestamp; 2],
    ) -> Result<Certificate, String> {
        let purpose = |arc| der::sequence([der::oid(&[1, 3, 6, 1, 5, 5, 7, 3, arc])]);
        let mut extensions = vec![
            extension(&KEY_USAGE, true, &der::primitive(tags::TAG_BITSTRING, &[7, 0x80])),
            extension(&BASIC_CONSTRAINTS, true, &der::sequence::<&[u8]>([])),
        ];
        extensions.extend(match usage {
            Usage::Client => vec![extension(&EXTENDED_KEY_USAGE, false, &purpose(2))],
            Usage::Server { dns_name } => {
                let names = der::sequence([der::primitive(Tag::context(2), dns_name.as_bytes())]);
                vec![
                    extension(&EXTENDED_KEY_USAGE, false, &purpose(1)),
                    extension(&SUBJECT_ALT_NAME, false, &names),
                ]
            }
        });
        self.sign(Template {
            subject,
            public_key: &key.public,
            validity: [now - BACKDATE, until],
            extensions,
        })
    }

    /// A CA that may sign only leaves. It does not outlive this one.
    pub fn issue_intermediate(
        &self,
        subject: &Subject,
        key: PrivateKey,
        [now, until]: [Timestamp; 2],
    ) -> Result<Self, String> {
        let extensions = vec![
            // Certificate and CRL signing.
            extension(&KEY_USAGE, true, &der::primitive(tags::TAG_BITSTRING, &[1, 0x06])),
            extension(&BASIC_CONSTRAINTS, true, &der::sequence([&TRUE[..], &der::integer(&[0])])),
            key_identifier(&key.public),
        ];
        let validity = [now - BACKDATE, until.min(self.certificate.not_after)];
        Self::new(self.sign(Template { subject, public_key: &key.public, validity, extensions })?, key)
    }

    /// Issues `old` again from this CA, with the same subject, extensions, lifetime and key.
    pub fn reissue(&self, old: &Certificate, now: Timestamp) -> Result<Certificate, String> {
        self.renew(old, same_lifetime(old, now))
    }

    /// Works like `reissue`, with other dates. No certificate outlives its CA.
    pub fn renew(&self, old: &Certificate, validity: [Timestamp; 2]) -> Result<Certificate, String> {
        self.reissue_for(old, old.parsed().public_key().raw, validity)
    }

    /// The same CA with a later end. Its serial number stays too, because a leaf may name its issuer by it.
    pub fn extended(&self, until: Timestamp) -> Result<Self, String> {
        let ca = &self.certificate;
        if !ca.is_self_signed() {
            return Err(format!("{} was issued by another CA, whose owner must renew it", ca.label()));
        }
        let mut body = der::parts_of(ca.parsed().tbs_certificate.as_ref()).ok_or("the CA is damaged")?;
        // A certificate of version 1 has no field for its version.
        let serial = usize::from(ca.parsed().version().0 > 0);
        body[serial + 1] = self.key.algorithm();
        body[serial + 3] = der::sequence([ca.not_before, until].map(der::time));
        let certificate = Certificate::from_der(&self.key.sign(der::sequence(body))?)?;
        verified(&certificate, &certificate)?;
        Self::new(certificate, self.key.clone())
    }

    /// Works like `reissue`, but for the key of a request. Nothing else is taken from the request.
    pub fn reissue_on_request(
        &self,
        old: &Certificate,
        request: &Request,
        now: Timestamp,
    ) -> Result<Certificate, String> {
        self.renew_on_request(old, request, same_lifetime(old, now))
    }

    pub fn renew_on_request(
        &self,
        old: &Certificate,
        request: &Request,
        validity: [Timestamp; 2],
    ) -> Result<Certificate, String> {
        let (subject, public_key) = request.open()?;
        if subject.der != old.subject.der {
            return Err(format!("the request is for {subject}, and not for {}", old.subject));
        }
        self.reissue_for(old, &public_key, validity)
    }

    fn reissue_for(
        &self,
        old: &Certificate,
        public_key: &[u8],
        [from, until]: [Timestamp; 2],
    ) -> Result<Certificate, String> {
        let parsed = old.parsed();
        let extensions = parsed.extensions().iter().filter_map(|old| match old.parsed_extension() {
            // These name the old CA, or where to ask about it.
            ParsedExtension::AuthorityKeyIdentifier(_)
            | ParsedExtension::AuthorityInfoAccess(_)
            | ParsedExtension::CRLDistributionPoints(_) => None,
            ParsedExtension::SubjectKeyIdentifier(_) => Some(key_identifier(public_key)),
            _ => Some(encoded_extension(
                der::primitive(tags::TAG_OID, old.oid.as_bytes()),
                old.critical,
                old.value,
            )),
        });
        self.sign(Template {
            subject: &old.subject,
            public_key,
            validity: [from, until.min(self.certificate.not_after)],
            extensions: extensions.collect(),
        })
    }

    fn sign(&self, mut template: Template) -> Result<Certificate, String> {
        // Without this extension, OpenSSL tries only the first of two CAs with the same name.
        template.extensions.extend(self.certificate.subject_key_identifier.as_ref().map(|id| {
            extension(&AUTHORITY_KEY_IDENTIFIER, false, &der::sequence([der::primitive(Tag::context(0), id)]))
        }));
        let certificate = template.sign(&self.certificate.subject, &self.key)?;
        verified(&certificate, &self.certificate).map(|()| certificate)
    }
}

impl Template<'_> {
    fn sign(self, issuer: &Subject, key: &PrivateKey) -> Result<Certificate, String> {
        let mut serial = [0; 8];
        aws_lc_rs::rand::fill(&mut serial).map_err(|_| "the system has no source of randomness")?;
        let mut body = vec![
            der::explicit(0, &der::integer(&[2])),
            der::integer(&serial),
            key.algorithm(),
            issuer.der.clone(),
            der::sequence(self.validity.map(der::time)),
            self.subject.der.clone(),
            self.public_key.to_vec(),
        ];
        body.extend((!self.extensions.is_empty()).then(|| der::explicit(3, &der::sequence(self.extensions))));
        Certificate::from_der(&key.sign(der::sequence(body))?)
    }
}

fn same_lifetime(old: &Certificate, now: Timestamp) -> [Timestamp; 2] {
    let from = now - BACKDATE;
    [from, from.saturating_add(old.not_after.duration_since(old.not_before)).unwrap_or(Timestamp::MAX)]
}

fn verified(certificate: &Certificate, ca: &Certificate) -> Result<(), String> {
    match certificate.is_signed_by(ca) == Some(true) && certificate.not_before < certificate.not_after {
        true => Ok(()),
        false => Err(format!("the certificate made for {} does not verify", certificate.subject)),
    }
}

fn key_identifier(public_key: &[u8]) -> Vec<u8> {
    extension(&SUBJECT_KEY_IDENTIFIER, false, &der::octets(&Sha256::digest(public_key)[..20]))
}

fn extension(oid: &[u64], is_critical: bool, value: &[u8]) -> Vec<u8> {
    encoded_extension(der::oid(oid), is_critical, value)
}

fn encoded_extension(oid: Vec<u8>, is_critical: bool, value: &[u8]) -> Vec<u8> {
    der::sequence(
        [Some(oid), is_critical.then(|| TRUE.to_vec()), Some(der::octets(value))].into_iter().flatten(),
    )
}
