//! The certificates with which this client reaches the API server.

use std::{fs, sync::PoisonError};

use base64::{Engine, engine::general_purpose::STANDARD};

use keelwatch_x509::{Bundle, Certificate, PrivateKey};
use kube::config::AuthInfo;
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use crate::{Cluster, Error};

/// The content of the kubeconfig's client certificate and key, or why each cannot be read.
pub struct ClientCertificate {
    pub certificate: Result<Vec<u8>, String>,
    pub key: Option<Result<Vec<u8>, String>>,
}

impl ClientCertificate {
    pub(crate) fn of(user: &AuthInfo) -> Option<Self> {
        let certificate =
            content(user.client_certificate_data.as_deref(), user.client_certificate.as_deref())?;
        let key =
            content(user.client_key_data.as_ref().map(|key| key.expose_secret()), user.client_key.as_deref());
        Some(Self { certificate, key })
    }
}

impl Cluster {
    /// The bundle is empty if the system's CAs are trusted, or if verification is off.
    pub fn trusted(&self) -> Bundle {
        self.config.root_cert.iter().flatten().filter_map(|der| Certificate::from_der(der).ok()).collect()
    }

    /// Returns `None` for a token or an exec plugin.
    pub fn expose_client_certificate(&self) -> Option<ClientCertificate> {
        ClientCertificate::of(&self.config.auth_info)
    }

    /// Switches this client and all its clones to new certificates, once a new connection has shown that they
    /// work. Without `client`, the original credentials are used.
    pub async fn change_access(
        &self,
        trusted: &Bundle,
        client: Option<(&Certificate, &PrivateKey)>,
    ) -> Result<(), Error> {
        let mut config = self.config.clone();
        if !trusted.is_empty() {
            config.root_cert = Some(trusted.iter().map(|ca| ca.der.clone()).collect());
            config.root_cert_file = None;
        }
        if let Some((certificate, key)) = client {
            config.auth_info.client_certificate_data = Some(STANDARD.encode(certificate.to_pem()));
            config.auth_info.client_key_data = Some(STANDARD.encode(key.expose_pem()).into());
        }
        self.switch_to(config).await
    }

    /// Returns `None` for a client certificate or an exec plugin.
    pub fn expose_token(&self) -> Option<String> {
        let user = &self.config.auth_info;
        let from_file = || fs::read_to_string(user.token_file.as_ref()?).ok();
        user.token.as_ref().map(|token| token.expose_secret().to_owned()).or_else(from_file)
    }

    /// Like `change_access`, for a bearer token.
    pub async fn change_token(&self, token: &str) -> Result<(), Error> {
        let mut config = self.config.clone();
        config.auth_info.token = Some(token.to_owned().into());
        config.auth_info.token_file = None;
        self.switch_to(config).await
    }

    async fn switch_to(&self, config: kube::Config) -> Result<(), Error> {
        let changed = self.with_config(config).await?;
        changed.uid().await?;
        *self.client.write().unwrap_or_else(PoisonError::into_inner) = changed.client();
        Ok(())
    }

    /// Returns a kubeconfig with one context, and the credentials that this client was created with.
    pub fn expose_kubeconfig(&self) -> Value {
        let name = self.context().unwrap_or("keelwatch");
        let config = &self.config;
        let mut cluster = json!({"server": config.cluster_url.to_string().trim_end_matches('/')});
        let optional = [
            ("tls-server-name", config.tls_server_name.clone().map(Value::from)),
            ("proxy-url", config.proxy_url.as_ref().map(|url| url.to_string().into())),
            ("insecure-skip-tls-verify", config.accept_invalid_certs.then_some(true.into())),
        ];
        optional
            .into_iter()
            .for_each(|(key, value)| value.into_iter().for_each(|value| cluster[key] = value));
        json!({
            "apiVersion": "v1", "kind": "Config", "current-context": name,
            "clusters": [{"name": name, "cluster": cluster}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "users": [{"name": name, "user": config.auth_info}],
        })
    }
}

fn content(base64: Option<&str>, file: Option<&str>) -> Option<Result<Vec<u8>, String>> {
    let embedded = base64.map(|data| STANDARD.decode(data).map_err(|_| "it is not base64".to_owned()));
    embedded.or_else(|| file.map(|file| fs::read(file).map_err(|error| format!("{file}: {error}"))))
}
