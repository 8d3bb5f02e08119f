//! A PKCS#10 request: proof that its maker holds a key.

use serde::{Deserialize, Serialize};
use x509_parser::prelude::{FromDer, X509CertificationRequest};

use crate::{PrivateKey, Subject, der, signature};

const NO_ATTRIBUTES: [u8; 2] = [0xa0, 0];

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Request(Vec<u8>);

impl Request {
    pub fn new(subject: &Subject, key: &PrivateKey) -> Result<Self, String> {
        key.sign(der::sequence([&der::integer(&[0])[..], &subject.der, &key.public, &NO_ATTRIBUTES]))
            .map(Self)
    }

    /// Returns the request's subject and SubjectPublicKeyInfo, if its signature is valid.
    pub(crate) fn open(&self) -> Result<(Subject, Vec<u8>), String> {
        let (_, request) =
            X509CertificationRequest::from_der(&self.0).map_err(|_| "the request is damaged")?;
        let body = &request.certification_request_info;
        match signature::verify(
            &body.subject_pki,
            &request.signature_algorithm,
            &request.signature_value,
            body.raw,
        ) {
            Some(true) => Ok((Subject::of(&body.subject), body.subject_pki.raw.to_vec())),
            _ => Err("the request is not signed by its own key".to_owned()),
        }
    }
}
