//! Distinguished names. Their DER bytes are kept, because no other form preserves repeated and multi-valued
//! parts.

use std::{fmt, str::FromStr};

use md5::{Digest, Md5};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use x509_parser::{
    asn1_rs::Tag,
    objects::{oid_registry, oid2abbrev},
    prelude::{AttributeTypeAndValue, FromDer, X509Name},
};
use yasna::tags;

use crate::{der, hex};

/// What a subject may be written with, and the last arc of each one's OID.
const KEYS: [(&str, u64); 6] = [("C", 6), ("ST", 8), ("L", 7), ("O", 10), ("OU", 11), ("CN", 3)];
const MAX_VALUE_CHARS: usize = 64;

#[derive(Debug, Clone)]
pub struct Subject {
    pub(crate) der: Vec<u8>,
    attributes: Vec<Attribute>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Attribute {
    key: String,
    value: String,
    /// It is in one multi-valued part with the attribute before it.
    is_joined: bool,
}

impl Subject {
    pub(crate) fn of(name: &X509Name) -> Self {
        let attribute = |(index, attribute): (usize, &AttributeTypeAndValue)| Attribute {
            key: key_of(attribute),
            value: value_of(attribute),
            is_joined: index > 0,
        };
        let attributes = name.iter().flat_map(|part| part.iter().enumerate().map(attribute)).collect();
        Self { der: name.as_raw().to_vec(), attributes }
    }

    pub fn values<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        self.attributes.iter().filter(move |attribute| attribute.key == key).map(|a| a.value.as_str())
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.der
    }

    /// OpenSSL ignores case and repeated spaces.
    pub fn is_same_to_openssl(&self, other: &Self) -> bool {
        let canonical = |name: &Self| {
            Vec::from_iter(name.to_string().split_whitespace().map(str::to_ascii_lowercase)).join(" ")
        };
        canonical(self) == canonical(other)
    }

    /// The same name with another CN. Parts that `--subject` cannot express, such as DC, are left out.
    pub fn with_common_name(&self, common_name: &str) -> Result<Self, String> {
        let kept = self.attributes.iter().filter(|attribute| attribute.key != "CN");
        let kept = kept.filter(|attribute| encode(&attribute.key, &attribute.value).is_ok());
        let pairs = kept.map(|attribute| (attribute.key.as_str(), attribute.value.clone()));
        Self::from_pairs(&Vec::from_iter(pairs.chain([("CN", common_name.to_owned())])))
    }

    fn from_pairs(pairs: &[(&str, String)]) -> Result<Self, String> {
        let mut attributes = Vec::new();
        let mut parts = Vec::new();
        for (key, arc) in KEYS {
            let Some((_, value)) = pairs.iter().rfind(|(given, _)| *given == key) else { continue };
            parts.push(der::set_of_one(&der::sequence([der::oid(&[2, 5, 4, arc]), encode(key, value)?])));
            attributes.push(Attribute { key: key.to_owned(), value: value.clone(), is_joined: false });
        }
        match attributes.last() {
            Some(last) if last.key == "CN" => Ok(Self { der: der::sequence(parts), attributes }),
            _ => Err("a subject needs a CN, such as CN=kubernetes".to_owned()),
        }
    }

    pub(crate) fn starlingx_hash(&self) -> String {
        let path: String = self.attributes.iter().map(|a| format!("/{}={}", a.key, a.value)).collect();
        hex(&Md5::digest(path)[..8])
    }
}

fn key_of(attribute: &AttributeTypeAndValue) -> String {
    let oid = attribute.attr_type();
    match oid2abbrev(oid, oid_registry()) {
        Ok("Email") => "emailAddress".to_owned(),
        known => known.map_or_else(|_| oid.to_id_string(), str::to_owned),
    }
}

fn value_of(attribute: &AttributeTypeAndValue) -> String {
    let bytes = attribute.attr_value().data;
    match (attribute.attr_value().tag(), str::from_utf8(bytes)) {
        (Tag::BmpString, _) => String::from_utf16_lossy(&Vec::from_iter(
            bytes.as_chunks().0.iter().copied().map(u16::from_be_bytes),
        )),
        (_, Ok(text)) => text.to_owned(),
        // A T61String, which in practice is Latin-1.
        (_, Err(_)) => bytes.iter().copied().map(char::from).collect(),
    }
}

/// `C=CA ST=ON L=New York CN=kubernetes`. A word with no `=` continues the value before it, and the last repeat wins.
impl Serialize for Subject {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.der.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Subject {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let der = Vec::<u8>::deserialize(deserializer)?;
        X509Name::from_der(&der).map(|(_, name)| Self::of(&name)).map_err(serde::de::Error::custom)
    }
}

impl FromStr for Subject {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut pairs: Vec<(&str, String)> = Vec::new();
        for word in text.split_whitespace() {
            match (word.split_once('='), pairs.last_mut()) {
                (Some((key, value)), _) if KEYS.iter().any(|(known, _)| *known == key) => {
                    pairs.push((key, value.to_owned()));
                }
                (None, Some((_, value))) => *value = format!("{value} {word}"),
                _ => return Err(format!("{word:?} is not one of C=, ST=, L=, O=, OU= and CN=")),
            }
        }
        Self::from_pairs(&pairs)
    }
}

/// Uses a PrintableString if the value fits in one, as Go does.
fn encode(key: &str, value: &str) -> Result<Vec<u8>, String> {
    if key == "C" && (value.len() != 2 || !value.bytes().all(|byte| byte.is_ascii_alphabetic())) {
        return Err(format!("C must be a two-letter country code, not {value:?}"));
    } else if !(1..=MAX_VALUE_CHARS).contains(&value.chars().count()) {
        return Err(format!("{key} must have 1 to {MAX_VALUE_CHARS} characters"));
    }
    let is_printable = value.chars().all(|c| c.is_ascii_alphanumeric() || " '()+,-./:=?".contains(c));
    Ok(der::primitive(
        if is_printable { tags::TAG_PRINTABLESTRING } else { tags::TAG_UTF8STRING },
        value.as_bytes(),
    ))
}

/// Names are compared by text, because a CA and its leaves may encode one name with different string types.
impl PartialEq for Subject {
    fn eq(&self, other: &Self) -> bool {
        self.attributes == other.attributes
    }
}

impl Eq for Subject {}

impl std::hash::Hash for Subject {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.attributes.hash(state);
    }
}

/// Attributes are shown in the certificate's own order, as `openssl x509 -subject` does.
impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (index, Attribute { key, value, is_joined }) in self.attributes.iter().enumerate() {
            let separator = match (index, is_joined) {
                (0, _) => "",
                (_, true) => " + ",
                (_, false) => ", ",
            };
            write!(f, "{separator}{key}={value}")?;
        }
        Ok(())
    }
}
