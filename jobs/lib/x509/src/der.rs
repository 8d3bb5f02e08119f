//! DER as pieces that are joined and taken apart whole, so that what is copied stays the same byte for byte.

use jiff::Timestamp;
use yasna::{Tag, construct_der, models::ObjectIdentifier, tags};

pub const SEQUENCE: u8 = 0x30;
pub const OCTETS: u8 = 0x04;

pub fn sequence<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> Vec<u8> {
    construct_der(|der| {
        der.write_sequence(|der| parts.into_iter().for_each(|part| der.next().write_der(part.as_ref())))
    })
}

pub fn set_of_one(part: &[u8]) -> Vec<u8> {
    construct_der(|der| der.write_set_of(|der| der.next().write_der(part)))
}

pub fn explicit(number: u64, inner: &[u8]) -> Vec<u8> {
    construct_der(|der| der.write_tagged(Tag::context(number), |der| der.write_der(inner)))
}

pub fn primitive(tag: Tag, content: &[u8]) -> Vec<u8> {
    construct_der(|der| der.write_tagged_implicit(tag, |der| der.write_bytes(content)))
}

pub fn octets(content: &[u8]) -> Vec<u8> {
    primitive(tags::TAG_OCTETSTRING, content)
}

pub fn bits(content: &[u8]) -> Vec<u8> {
    construct_der(|der| der.write_bitvec_bytes(content, content.len() * 8))
}

pub fn oid(arcs: &[u64]) -> Vec<u8> {
    construct_der(|der| der.write_oid(&ObjectIdentifier::from_slice(arcs)))
}

pub fn integer(big_endian: &[u8]) -> Vec<u8> {
    construct_der(|der| der.write_bigint_bytes(big_endian, true))
}

pub fn time(time: Timestamp) -> Vec<u8> {
    let text = time.strftime("%Y%m%d%H%M%SZ").to_string();
    match ("1950".."2050").contains(&&text[..4]) {
        true => primitive(tags::TAG_UTCTIME, &text.as_bytes()[2..]),
        false => primitive(tags::TAG_GENERALIZEDTIME, text.as_bytes()),
    }
}

pub fn parts_of(sequence: &[u8]) -> Option<Vec<Vec<u8>>> {
    yasna::parse_der(sequence, |der| der.collect_sequence_of(|der| der.read_der())).ok()
}

pub fn content_of(octets: &[u8]) -> Option<Vec<u8>> {
    yasna::parse_der(octets, |der| der.read_bytes()).ok()
}
