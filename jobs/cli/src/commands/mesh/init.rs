//! `keelwatch mesh init`.

use std::{fs::File, io::Write, os::unix::fs::OpenOptionsExt, path::PathBuf};

use anyhow::{Context, Error, Result, anyhow, bail};
use clap::Args;
use keelwatch_input::files::read_document;
use keelwatch_input::{ObjectName, Span};
use keelwatch_mesh::anchor::{self, AnchorNamespaces, ExistingAnchor};
use keelwatch_results::{text, to_reviewable_json};

use crate::{
    gate::Gate,
    output,
    settings::{Format, Settings},
};

#[derive(Args)]
pub struct InitArgs {
    /// Restore this anchor: PEM of its certificate and key, or its Secret as YAML
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,

    /// Also write the anchor and its key to this new file, with mode 0600
    #[arg(long, value_name = "FILE")]
    backup: Option<PathBuf>,

    /// How long a new anchor is valid
    #[arg(long, value_name = "DURATION", default_value = "3650d")]
    lifetime: Span,

    /// Where Linkerd is, or will be [default: linkerd]
    #[arg(long, env = "KEELWATCH_LINKERD_NAMESPACE", value_name = "NAME")]
    linkerd_namespace: Option<ObjectName>,

    /// Where the Secret goes, such as cert-manager for a ClusterIssuer [default: Linkerd's namespace]
    #[arg(long, value_name = "NAME")]
    anchor_namespace: Option<ObjectName>,
}

pub async fn run(args: &InitArgs, settings: &Settings) -> Result<Gate> {
    let restored = args.from.as_ref().map(|file| {
        anchor::from_backup(&read_document(file)?)
            .map_err(|cause| anyhow!("{} cannot be the trust anchor: {cause}", file.display()))
    });
    let restored = restored.transpose()?;
    let linkerd =
        args.linkerd_namespace.as_ref().map_or(settings.shared().linkerd_namespace, ObjectName::to_string);
    let anchor_namespace = args.anchor_namespace.as_ref().map_or(linkerd.clone(), ObjectName::to_string);
    let cluster = settings.connect().await?;
    let namespaces = AnchorNamespaces { linkerd: &linkerd, anchor: &anchor_namespace };

    let existing = ExistingAnchor::read(&cluster, &namespaces).await.map_err(Error::msg)?;
    let anchor = restored
        .or(existing.anchor.clone())
        .map_or_else(|| anchor::generate(args.lifetime.0), Ok)
        .map_err(Error::msg)?;
    if let Some(conflict) = existing.conflict_with(&anchor) {
        bail!(conflict);
    }
    // First, so that no mesh comes to depend on a key that was to be backed up and was not.
    if let Some(path) = &args.backup {
        let write =
            |mut file: File| file.write_all(anchor.expose_pem().as_bytes()).and_then(|()| file.sync_all());
        let new_file = File::options().write(true).create_new(true).mode(0o600).open(path);
        new_file.and_then(write).with_context(|| format!("cannot write the backup {}", path.display()))?;
    }
    let made = existing.create_missing(&anchor, &cluster, &namespaces).await.map_err(Error::msg)?;

    let own = anchor.certificate();
    let done = if made.is_empty() {
        "Nothing was changed".to_owned()
    } else {
        format!("Created {}", made.join(" and "))
    };
    output::print(&match settings.output.unwrap_or_default() {
        Format::Json => to_reviewable_json(
            &serde_json::json!({"created": made, "sha256": own.sha256, "not_after": own.not_after}),
        ),
        _ => format!(
            "{done}. The trust anchor is {}, valid until {}.\n",
            text::printable(&own.label()),
            text::time(own.not_after)
        ),
    })?;
    Ok(Gate::Open)
}
