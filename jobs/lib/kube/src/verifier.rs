//! Verifies an API server's certificate as kubectl does.

use std::sync::Arc;

use jiff::Timestamp;
use keelwatch_x509::{Bundle, Certificate};
use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

/// Go accepts two things that rustls does not: a server certificate that is itself trusted, and one with `CA:TRUE`,
/// which `openssl req -x509` sets. Every other certificate is left to rustls.
#[derive(Debug)]
pub struct KubectlVerifier {
    trusted: Bundle,
    standard: Arc<WebPkiServerVerifier>,
}

impl KubectlVerifier {
    pub fn trusting(roots: &[Vec<u8>]) -> Result<Self, Error> {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().map(|der| CertificateDer::from(der.as_slice())));
        let standard = WebPkiServerVerifier::builder_with_provider(store.into(), default_provider().into())
            .build()
            .map_err(|_| Error::General("the certificate authority holds no certificate".to_owned()))?;
        Ok(Self { trusted: roots.iter().flat_map(|der| Certificate::from_der(der)).collect(), standard })
    }

    /// Name constraints are not checked here, so a CA that has them is not used.
    fn vouches_for(&self, leaf: &Certificate, now: Timestamp) -> bool {
        let has_signed_it = |ca: &Certificate| {
            let is_usable = ca.may_sign && ca.may_serve && !ca.has_name_constraints && ca.is_valid_at(now);
            is_usable && leaf.issuer == ca.subject && leaf.is_signed_by(ca) == Some(true)
        };
        leaf.may_serve
            && (self.trusted.contains(leaf)
                || leaf.is_ca && leaf.broken_hash.is_none() && self.trusted.iter().any(has_signed_it))
    }
}

impl ServerCertVerifier for KubectlVerifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        time: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let refusal = match self.standard.verify_server_cert(der, intermediates, name, ocsp, time) {
            Ok(verified) => return Ok(verified),
            Err(refusal) => refusal,
        };
        let now = Timestamp::from_second(time.as_secs() as i64).map_err(|_| Error::FailedToGetCurrentTime)?;
        let leaf = Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding)?;
        if !leaf.is_valid_at(now) || !self.vouches_for(&leaf, now) {
            return Err(refusal);
        }
        verify_server_name(&ParsedCertificate::try_from(der)?, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.standard.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.standard.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.standard.supported_verify_schemes()
    }
}
