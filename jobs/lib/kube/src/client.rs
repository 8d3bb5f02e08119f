//! Builds kube's client from its own layers, over a TLS configuration that accepts what kubectl's does.

use std::{
    panic,
    sync::{Arc, Once},
};

use http::Uri;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::legacy::Client as HttpClient,
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use kube::{Config, Error, client::ConfigExt};
use rustls::{
    ClientConfig,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use tower::{BoxError, ServiceBuilder, service_fn};

use crate::{credentials::ClientCertificate, tls::dial, verifier::KubectlVerifier};

/// kube panics if an exec plugin prints a token that cannot be sent, and has no way to check it first.
pub fn build(config: Config) -> Result<kube::Client, Error> {
    static SILENCE: Once = Once::new();
    SILENCE.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !panic.location().is_some_and(|at| at.file().ends_with("add_authorization.rs")) {
                usual(panic)
            }
        }));
    });
    panic::catch_unwind(panic::AssertUnwindSafe(|| from_layers(config)))
        .unwrap_or_else(|_| Err(invalid("its token has a line break or another control character in it")))
}

fn from_layers(config: Config) -> Result<kube::Client, Error> {
    // A pod's CA is reloaded by kube's own verifier, and only kube's connector goes through an HTTPS proxy.
    let can_dial = |proxy: &Uri| matches!(proxy.scheme_str(), Some("http" | "socks5" | "socks5h"));
    if config.root_cert_file.is_some() || !config.proxy_url.as_ref().is_none_or(can_dial) {
        return kube::Client::try_from(config);
    }
    let authentication = config.auth_layer()?;
    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls_config(&config)?).https_or_http();
    if let Some(name) = &config.tls_server_name {
        let name =
            ServerName::try_from(name.clone()).map_err(|_| invalid("tls-server-name is not a host name"))?;
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    let proxy = config.proxy_url.clone();
    let tcp = service_fn(move |url: Uri| {
        let proxy = proxy.clone();
        Box::pin(async move { dial(&url, proxy.as_ref()).await.map(TokioIo::new) })
    });
    let mut connector = TimeoutConnector::new(https.enable_http1().wrap_connector(tcp));
    connector.set_connect_timeout(config.connect_timeout);
    connector.set_read_timeout(config.read_timeout);
    connector.set_write_timeout(config.write_timeout);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(authentication)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(HttpClient::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector));
    Ok(kube::Client::new(service, config.default_namespace))
}

fn tls_config(config: &Config) -> Result<ClientConfig, Error> {
    // It fails only if a provider is already installed.
    drop(default_provider().install_default());
    let mut without_certificate = config.clone();
    let user = &mut without_certificate.auth_info;
    (user.client_certificate, user.client_certificate_data) = (None, None);
    (user.client_key, user.client_key_data) = (None, None);
    let mut tls = without_certificate.rustls_client_config()?;
    if let Some(client) =
        ClientCertificate::of(&config.auth_info).filter(|_| !tls.client_auth_cert_resolver.has_certs())
    {
        tls.client_auth_cert_resolver =
            Arc::new(SingleCertAndKey::from(certified_key(client).map_err(invalid)?));
    }
    if let Some(roots) = config.root_cert.as_ref().filter(|_| !config.accept_invalid_certs) {
        let verifier = KubectlVerifier::trusting(roots)
            .map_err(|_| invalid("its certificate authority holds no certificate"))?;
        tls.dangerous().set_certificate_verifier(Arc::new(verifier));
    }
    Ok(tls)
}

/// rustls would compare the key with the certificate by parsing that, and it cannot parse version 1.
fn certified_key(client: ClientCertificate) -> Result<CertifiedKey, String> {
    let pem = client.certificate.map_err(|cause| format!("its client certificate: {cause}"))?;
    let key = client
        .key
        .ok_or("it has a client certificate, and no key")?
        .map_err(|cause| format!("its client key: {cause}"))?;
    let chain = Vec::from_iter(CertificateDer::pem_slice_iter(&pem).flatten());
    let leaf =
        keelwatch_x509::Certificate::from_der(chain.first().ok_or("its client certificate is not PEM")?)?;
    if keelwatch_x509::Material::read(&key).keys.first().is_some_and(|key| key.id != leaf.key_id) {
        return Err("its client key is not the key of its client certificate".to_owned());
    }
    let key =
        PrivateKeyDer::from_pem_slice(&key).map_err(|_| "its client key is not an unencrypted PEM key")?;
    let key = default_provider()
        .key_provider
        .load_private_key(key)
        .map_err(|error| format!("its client key: {error}"))?;
    Ok(CertifiedKey::new(chain, key))
}

fn invalid(cause: impl Into<String>) -> Error {
    Error::Service(cause.into().into())
}
