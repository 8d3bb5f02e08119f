//! Makes an image of the running program and pushes it, with no other program.

mod layer;
mod registry;

use anyhow::{Context, Result, ensure};
use oci_client::Reference;
use serde_json::{Value, json};

use crate::layer::{Layer, Program};
pub use crate::registry::{Access, Registry};

/// It has helmfile, helm, kubectl, kustomize, Git and a shell.
pub const PIPELINE_BASE: &str = "ghcr.io/helmfile/helmfile:v1.5.2";
/// What the pipelines' image adds to the tag.
pub const PIPELINE_SUFFIX: &str = "-ci";
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// An image's name and tag.
#[derive(Debug, Clone)]
pub struct ImageName {
    pub repository: String,
    pub tag: String,
}

impl std::str::FromStr for ImageName {
    type Err = anyhow::Error;

    /// With no tag, it gets this version's, as the chart does.
    fn from_str(text: &str) -> Result<Self> {
        ensure!(!text.contains('@'), "give a tag, and not a digest");
        ensure!(!text.contains("://"), "leave out the scheme, as in registry.example.com/platform/keelwatch");
        text.parse::<Reference>()
            .context("it is not an image's name, such as registry.example.com/platform/keelwatch")?;
        let (repository, tag) =
            text.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((text, VERSION));
        Ok(Self { repository: repository.to_owned(), tag: tag.to_owned() })
    }
}

impl std::fmt::Display for ImageName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.repository, self.tag)
    }
}

impl ImageName {
    pub fn for_pipelines(&self) -> Self {
        Self { tag: format!("{}{PIPELINE_SUFFIX}", self.tag), ..self.clone() }
    }
}

/// The program, its libraries and this machine's CA certificates, with no shell. Returns the digest.
pub async fn push(name: &ImageName, access: &Access) -> Result<String> {
    let registry = Registry::open(&name.to_string(), access)?;
    registry.sign_in_to_push().await?;
    let program = Program::running()?;
    let path = "PATH=/usr/local/bin".to_owned();
    let env = [path, "HOME=/tmp".to_owned(), format!("SSL_CERT_FILE={}", layer::CA_BUNDLE)];
    let config = json!({
        "os": "linux",
        "architecture": architecture(),
        "rootfs": {"type": "layers", "diff_ids": []},
        "config": {
            "User": "65532:65532",
            "Entrypoint": ["keelwatch"],
            "WorkingDir": "/tmp",
            "Env": Vec::from_iter(env.into_iter().chain(program.library_path())),
            "Labels": {"org.opencontainers.image.version": VERSION, "org.opencontainers.image.licenses": "Apache-2.0"},
        },
    });
    let layer = tokio::task::spawn_blocking(move || Layer::standalone(&program)).await??;
    push_on_top(&registry, Vec::new(), config, layer).await
}

/// Lays the program over `base`, which may have another C library. Returns the digest.
pub async fn push_for_pipelines(name: &ImageName, base: &str, access: &Access) -> Result<String> {
    let registry = Registry::open(&name.to_string(), access)?;
    registry.sign_in_to_push().await?;
    let copied = async { Registry::open(base, access)?.copy_layers_to(&registry).await };
    let (layers, mut config) = copied.await.with_context(|| format!("cannot copy the base image {base}"))?;
    ensure!(
        config["architecture"] == architecture(),
        "{base} is for {}, and this program for {}",
        config["architecture"],
        architecture()
    );
    config["config"]["Entrypoint"] = Value::Null;
    let program = Program::running()?;
    let layer = tokio::task::spawn_blocking(move || Layer::overlay(&program)).await??;
    push_on_top(&registry, layers, config, layer).await
}

/// Makes one tag for several architectures' images, which are tags of the same repository. Returns the digest.
pub async fn join(name: &ImageName, tags: &[String], access: &Access) -> Result<String> {
    let mut entries = Vec::new();
    for tag in tags {
        let part = ImageName { tag: tag.clone(), ..name.clone() }.to_string();
        let entry = Registry::open(&part, access)?
            .index_entry()
            .await
            .with_context(|| format!("cannot read {part}"))?;
        ensure!(
            entries.iter().all(|other: &Value| other["platform"] != entry["platform"]),
            "{part} is a second image for {}",
            entry["platform"]["architecture"]
        );
        entries.push(entry);
    }
    let registry = Registry::open(&name.to_string(), access)?;
    registry.sign_in_to_push().await?;
    registry.push_manifest(registry::INDEX, json!({"manifests": entries})).await
}

async fn push_on_top(
    registry: &Registry,
    mut layers: Vec<Value>,
    mut config: Value,
    layer: Layer,
) -> Result<String> {
    config["rootfs"]["diff_ids"]
        .as_array_mut()
        .context("the base lists no layers")?
        .push(layer.diff_id.into());
    if let Some(history) = config.get_mut("history").and_then(Value::as_array_mut) {
        history.push(json!({"created_by": "keelwatch image push"}));
    }
    layers.push(registry.push_blob(registry::LAYER, layer.compressed).await?);
    let config = registry.push_blob(registry::CONFIG, config.to_string().into()).await?;
    registry.push_manifest(registry::MANIFEST, json!({"config": config, "layers": layers})).await
}

/// By Go's names, which registries use.
fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        other => other,
    }
}

fn digest(bytes: &[u8]) -> String {
    use sha2::Digest;
    format!(
        "sha256:{}",
        String::from_iter(sha2::Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")))
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_not_a_tag_and_the_tag_defaults_to_this_version() {
        let parsed = |text: &str| text.parse::<ImageName>().map(|name| name.to_string()).ok();
        assert_eq!(parsed("r.example:5000/a/b"), Some(format!("r.example:5000/a/b:{VERSION}")));
        assert_eq!(parsed("r.example:5000/a:v1").as_deref(), Some("r.example:5000/a:v1"));
        for bad in ["", "https://r.example/a", "r.example/A B", "r.example/a@sha256:00"] {
            assert_eq!(parsed(bad), None, "{bad}");
        }
    }
}
