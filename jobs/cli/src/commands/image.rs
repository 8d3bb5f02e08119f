//! `keelwatch image`: push this program as an image.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use keelwatch_image::{Access, ImageName, PIPELINE_BASE, Registry};
use keelwatch_input::{Span, files::read_text};

use crate::{gate::Gate, logging, output, shutdown::Shutdown};

#[derive(Subcommand)]
pub enum ImageCommand {
    /// Push this program as an image, with Docker's credentials
    Push {
        #[command(flatten)]
        target: Target,

        /// Also push TAG-ci, for pipelines: this program on top of --ci-base
        #[arg(long)]
        ci: bool,

        /// An image with Git, a shell and the programs that render your repo
        #[arg(long, value_name = "REF", default_value = PIPELINE_BASE)]
        ci_base: String,
    },
    /// Make one tag for the images of several architectures
    Join {
        #[command(flatten)]
        target: Target,

        /// Tags in the same repository, one for each architecture
        #[arg(required = true, value_name = "TAG")]
        tags: Vec<String>,
    },
}

#[derive(Args)]
pub struct Target {
    /// Such as registry.example.com/platform/keelwatch. With no tag, it gets this version's
    #[arg(id = "reference", value_name = "REF")]
    name: ImageName,

    /// Reach the registry of REF without TLS
    #[arg(long)]
    plain_http: bool,

    /// CA certificates to trust for the registry, beside the system's
    #[arg(long, value_name = "FILE")]
    registry_ca_file: Option<PathBuf>,

    /// The deadline for all uploads
    #[arg(long, value_name = "DURATION", default_value = "15m")]
    push_timeout: Span,
}

pub async fn run(command: &ImageCommand) -> Result<Gate> {
    let (ImageCommand::Push { target, .. } | ImageCommand::Join { target, .. }) = command;
    let name = &target.name;
    let access = Access {
        plain_http: Vec::from_iter(
            target.plain_http.then(|| Registry::server_of(&name.to_string())).transpose()?,
        ),
        extra_cas: target.registry_ca_file.as_deref().map(read_text).transpose()?,
    };
    let push = async {
        match command {
            ImageCommand::Join { tags, .. } => {
                announced(name, keelwatch_image::join(name, tags, &access)).await
            }
            ImageCommand::Push { ci, ci_base, .. } => {
                announced(name, keelwatch_image::push(name, &access)).await?;
                let name = &name.for_pipelines();
                match ci {
                    true => {
                        announced(name, keelwatch_image::push_for_pipelines(name, ci_base, &access)).await
                    }
                    false => Ok(()),
                }
            }
        }
    };
    let in_time =
        async { tokio::time::timeout(target.push_timeout.0, push).await.context("--push-timeout passed")? };
    Shutdown::listen()?.interrupt(in_time).await.map(|()| Gate::Open)
}

async fn announced(name: &ImageName, pushing: impl Future<Output = Result<String>>) -> Result<()> {
    logging::progress(&format!("Pushing {name}"));
    let digest = pushing.await.with_context(|| format!("cannot push {name}"))?;
    logging::end_progress();
    output::print(&format!("{name}@{digest}\n"))
}
