//! The settings of `keelwatch check`, and of a GitHub App.

use std::path::PathBuf;

use clap::Args;
use keelwatch_input::fall_back;
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a mapping of check settings")]
pub struct CheckSettings {
    /// The environments to render [default: all that the repo has]
    #[arg(
        short = 'e',
        long = "environment",
        env = "KEELWATCH_ENVIRONMENT",
        value_delimiter = ',',
        value_name = "NAME"
    )]
    pub environments: Option<Vec<String>>,

    /// A command that prints the manifests, with {environment} for the name. No shell reads it [default: find them]
    #[arg(long, env = "KEELWATCH_RENDER", value_name = "COMMAND")]
    pub render: Option<String>,

    /// Files and folders of the repo to leave out; * and ? are wildcards
    #[arg(long = "exclude-path", env = "KEELWATCH_EXCLUDE_PATH", value_delimiter = ',', value_name = "PATH")]
    pub exclude_paths: Option<Vec<String>>,
}

#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[serde(
    default,
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = "a mapping of GitHub App settings"
)]
pub struct GitHubAppSettings {
    /// Sign in to Git and the forge as this GitHub App, where no token is given
    #[arg(id = "github-app-id", long, global = true, env = "KEELWATCH_GITHUB_APP_ID", value_name = "ID")]
    pub id: Option<String>,

    /// The App's private key [default: the variable KEELWATCH_GITHUB_APP_KEY]
    #[arg(id = "github-app-key-file", long, global = true, env = "KEELWATCH_GITHUB_APP_KEY_FILE")]
    #[arg(hide_env_values = true, value_name = "FILE")]
    pub key_file: Option<PathBuf>,

    /// The API that gives the App its tokens for Git [default: that of the results repo's server]
    #[arg(skip)]
    pub api_url: Option<String>,
}

impl CheckSettings {
    pub(super) fn or(self, fallback: Self) -> Self {
        fall_back!(self, fallback: environments, render, exclude_paths)
    }
}

impl GitHubAppSettings {
    pub(super) fn or(self, fallback: Self) -> Self {
        fall_back!(self, fallback: id, key_file, api_url)
    }
}
