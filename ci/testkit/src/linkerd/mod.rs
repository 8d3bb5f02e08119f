//! A stand-in for the parts of Linkerd and cert-manager that a rotation depends on, written from their source.
//!
//! It shares no code with keelwatch. What it leaves out is in docs/mesh-anchor.md.

mod cert_manager;
mod identity;
mod injector;
mod proxy;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

pub use injector::proxy_container;
use rcgen::{CertificateParams, Issuer, KeyPair};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};

pub const IMAGE: &str = "lab.invalid/linkerd:dev";
const NAMESPACE: &str = "linkerd";
const ISSUER: &str = "linkerd-identity-issuer";
/// Where the control plane mounts the ConfigMap `linkerd-identity-trust-roots`.
const MOUNTED_BUNDLE: &str = "/roots/ca-bundle.crt";
const CLOCK_SKEW_ALLOWANCE: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(300);

type Failure = Box<dyn std::error::Error + Send + Sync>;

pub async fn run(part: &str) {
    rustls::crypto::aws_lc_rs::default_provider().install_default().unwrap();
    match part {
        "proxy" => proxy::run().await,
        "identity" => identity::run().await,
        "injector" => injector::run().await,
        "cert-manager" => cert_manager::run().await,
        _ => std::future::pending().await,
    }
}

fn identity_of(account: &str, namespace: &str) -> String {
    format!("{account}.{namespace}.serviceaccount.identity.linkerd.cluster.local")
}

fn certificates(pem: &str) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect()
}

fn root_store(pem: &str) -> Arc<RootCertStore> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(certificates(pem));
    Arc::new(store)
}

/// When the first certificate ends.
fn end_of(pem: &str) -> Result<SystemTime, Failure> {
    let der = certificates(pem).into_iter().next().ok_or("there is no certificate")?;
    Ok(x509_parser::parse_x509_certificate(&der)?.1.validity().not_after.to_datetime().into())
}

/// Returns the PEM of a new certificate and of its new key. It does not outlive its signer.
fn sign(
    mut params: CertificateParams,
    life: Duration,
    [certificate, key]: &[String; 2],
) -> Result<[String; 2], Failure> {
    let signer = Issuer::from_ca_cert_pem(certificate, KeyPair::from_pem(key)?)?;
    params.not_before = (SystemTime::now() - CLOCK_SKEW_ALLOWANCE).into();
    params.not_after = (SystemTime::now() + life).min(end_of(certificate)?).into();
    params.use_authority_key_identifier_extension = true;
    let own_key = KeyPair::generate()?;
    Ok([params.signed_by(&own_key, &signer)?.pem(), own_key.serialize_pem()])
}

/// The certificate and the key of a Secret, under either of Linkerd's schemes.
async fn pair_in(client: &kube::Client, name: &str) -> Result<[String; 2], Failure> {
    let secrets = kube::Api::<k8s_openapi::api::core::v1::Secret>::namespaced(client.clone(), NAMESPACE);
    let data = secrets.get(name).await?.data.unwrap_or_default();
    let text = |keys: [&str; 2]| {
        keys.iter().find_map(|key| data.get(*key)).map(|it| String::from_utf8_lossy(&it.0).into_owned())
    };
    Ok([text(["crt.pem", "tls.crt"]).ok_or("no certificate")?, text(["key.pem", "tls.key"]).ok_or("no key")?])
}

fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}
