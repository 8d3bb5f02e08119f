//! One image in a registry, reached with Docker's credentials.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use docker_credential::{CredentialRetrievalError as LoginError, DockerCredential};
use oci_client::{
    Client, Reference, RegistryOperation,
    client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol},
    secrets::RegistryAuth,
};
use serde_json::{Value, json};

use crate::digest;

pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
pub const LAYER: &str = "application/vnd.oci.image.layer.v1.tar+gzip";
const DOCKER_LAYER: &str = "application/vnd.docker.image.rootfs.diff.tar.gzip";
const CONNECT_TIME: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Access {
    /// The registries that are reached without TLS, beside those on this machine.
    pub plain_http: Vec<String>,
    /// PEM, trusted beside the system's CAs.
    pub extra_cas: Option<String>,
}

pub struct Registry {
    client: Client,
    image: Reference,
    auth: RegistryAuth,
}

impl Registry {
    pub fn open(image: &str, access: &Access) -> Result<Self> {
        let image: Reference = image.parse()?;
        let server = image.resolve_registry();
        // Docker also takes a registry on this machine to be plain HTTP.
        let is_local = ["localhost", "127.0.0.1"].contains(&server.split(':').next().unwrap_or_default());
        let is_plain =
            is_local && access.extra_cas.is_none() || access.plain_http.iter().any(|it| it == server);
        let as_root =
            |pem: &String| Certificate { encoding: CertificateEncoding::Pem, data: pem.clone().into() };
        let config = ClientConfig {
            protocol: if is_plain { ClientProtocol::Http } else { ClientProtocol::Https },
            extra_root_certificates: access.extra_cas.iter().map(as_root).collect(),
            // Some registries, such as Google's, take no upload in chunks.
            use_monolithic_push: true,
            connect_timeout: Some(CONNECT_TIME),
            user_agent: concat!("keelwatch/", env!("CARGO_PKG_VERSION")),
            ..ClientConfig::default()
        };
        Ok(Self { client: config.try_into()?, auth: credentials(image.registry()), image })
    }

    /// The registry that has this image, as `Access::plain_http` takes it.
    pub fn server_of(image: &str) -> Result<String> {
        Ok(image.parse::<Reference>()?.resolve_registry().to_owned())
    }

    pub(crate) async fn sign_in_to_push(&self) -> Result<()> {
        self.client.auth(&self.image, &self.auth, RegistryOperation::Push).await?;
        Ok(())
    }

    /// Returns its descriptor.
    pub(crate) async fn push_blob(&self, media_type: &str, bytes: Vec<u8>) -> Result<Value> {
        let digest = digest(&bytes);
        let descriptor = json!({"mediaType": media_type, "digest": digest, "size": bytes.len()});
        if !self.has_blob(&digest).await {
            self.client.push_blob(&self.image, bytes, &digest).await.with_context(|| self.advice())?;
        }
        Ok(descriptor)
    }

    /// Returns its digest.
    pub(crate) async fn push_manifest(&self, media_type: &str, mut manifest: Value) -> Result<String> {
        manifest["schemaVersion"] = 2.into();
        manifest["mediaType"] = media_type.into();
        let bytes = manifest.to_string().into_bytes();
        let digest = digest(&bytes);
        self.client
            .push_manifest_raw(&self.image, bytes, media_type.parse()?)
            .await
            .with_context(|| self.advice())?;
        Ok(digest)
    }

    /// Returns the descriptors of the layers, and the image's config.
    pub(crate) async fn copy_layers_to(&self, target: &Self) -> Result<(Vec<Value>, Value)> {
        let (manifest, _, config) = self.client.pull_manifest_and_config(&self.image, &self.auth).await?;
        let mut layers = Vec::new();
        for layer in &manifest.layers {
            let media_type = if layer.media_type == DOCKER_LAYER { LAYER } else { &layer.media_type };
            if !target.has_blob(&layer.digest).await {
                let mut bytes = Vec::new();
                self.client.pull_blob(&self.image, layer, &mut bytes).await?;
                target.push_blob(media_type, bytes).await?;
            }
            layers.push(json!({"mediaType": media_type, "digest": layer.digest, "size": layer.size}));
        }
        let config: Value = serde_json::from_str(&config)?;
        if !config["rootfs"].is_object() || !(config["config"].is_object() || config["config"].is_null()) {
            bail!("it is not a container image");
        }
        Ok((layers, config))
    }

    pub(crate) async fn index_entry(&self) -> Result<Value> {
        let (bytes, digest) = self.client.pull_manifest_raw(&self.image, &self.auth, &[MANIFEST]).await?;
        let (_, _, config) = self.client.pull_manifest_and_config(&self.image, &self.auth).await?;
        let config: Value = serde_json::from_str(&config)?;
        let platform = json!({"os": config["os"], "architecture": config["architecture"]});
        Ok(json!({"mediaType": MANIFEST, "digest": digest, "size": bytes.len(), "platform": platform}))
    }

    /// If the registry does not say, the blob is sent, and that gives the clearer error.
    async fn has_blob(&self, digest: &str) -> bool {
        self.client.blob_exists(&self.image, digest).await.unwrap_or(false)
    }

    fn advice(&self) -> String {
        let server = self.image.registry();
        match self.auth {
            RegistryAuth::Anonymous => format!("the upload failed, and Docker has no login for {server}"),
            _ => format!("the upload failed, with Docker's login for {server}"),
        }
    }
}

/// A credential helper's own output is left out of errors, because it may hold the secret.
fn credentials(server: &str) -> RegistryAuth {
    let key = if server == "docker.io" { "https://index.docker.io/v1/" } else { server };
    match docker_credential::get_credential(key) {
        Ok(DockerCredential::UsernamePassword(user, password)) => RegistryAuth::Basic(user, password),
        // Azure's registry takes its refresh token as the password of this user.
        Ok(DockerCredential::IdentityToken(token)) => {
            RegistryAuth::Basic("00000000-0000-0000-0000-000000000000".to_owned(), token)
        }
        Err(LoginError::NoCredentialConfigured | LoginError::ConfigNotFound) => RegistryAuth::Anonymous,
        Err(error) => {
            let cause = match error {
                LoginError::HelperFailure { helper, .. } => format!("{helper} gave none"),
                LoginError::ConfigReadError => "its config.json is missing or cannot be read".to_owned(),
                other => other.to_string(),
            };
            tracing::info!("Going on without a login from Docker for {server}: {cause}");
            RegistryAuth::Anonymous
        }
    }
}
