//! A rustls verifier that records the chain that a server shows, without trusting it.

use std::sync::{Arc, OnceLock};

use rustls::{
    ClientConfig, DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, ServerName, UnixTime},
};

/// Keeps the chain and ends the handshake, so nothing can be sent on the connection.
#[derive(Debug, Default)]
pub struct ChainRecorder {
    chain: OnceLock<Vec<CertificateDer<'static>>>,
    keys: AcceptedKeys,
}

/// A server may have a certificate for each type of key, and shows one that the client accepts.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub enum AcceptedKeys {
    #[default]
    Any,
    Rsa,
    NotRsa,
}

impl ChainRecorder {
    pub fn accepting(keys: AcceptedKeys) -> Self {
        Self { keys, ..Self::default() }
    }

    pub fn config(self: &Arc<Self>) -> Result<ClientConfig, rustls::Error> {
        let builder = ClientConfig::builder_with_provider(Arc::new(default_provider()));
        Ok(builder
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(self.clone())
            .with_no_client_auth())
    }

    pub fn chain(&self) -> Option<&[CertificateDer<'static>]> {
        self.chain.get().map(Vec::as_slice)
    }
}

impl ServerCertVerifier for ChainRecorder {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.chain.get_or_init(|| {
            [leaf].into_iter().chain(intermediates).map(|der| der.clone().into_owned()).collect()
        });
        Err(rustls::Error::HandshakeNotComplete)
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::Error::HandshakeNotComplete)
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::Error::HandshakeNotComplete)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        use SignatureScheme::*;
        const RSA: [SignatureScheme; 6] = [
            RSA_PKCS1_SHA256,
            RSA_PKCS1_SHA384,
            RSA_PKCS1_SHA512,
            RSA_PSS_SHA256,
            RSA_PSS_SHA384,
            RSA_PSS_SHA512,
        ];
        let mut schemes = default_provider().signature_verification_algorithms.supported_schemes();
        schemes.retain(|scheme| match self.keys {
            AcceptedKeys::Any => true,
            AcceptedKeys::Rsa => RSA.contains(scheme),
            AcceptedKeys::NotRsa => !RSA.contains(scheme),
        });
        schemes
    }
}
