//! Pull requests, comments and commit statuses on GitHub, GitLab and Gitea.

mod api;
mod dialects;
mod github_app;
mod marker;
mod repo;
mod sticky;

pub use api::{CommitStatus, Forge, Pipeline, Project, Pull};
pub use github_app::{AppToken, GitHubApp};
pub use marker::Marker;
pub use repo::{ForgeType, Repo};
pub use sticky::{Posted, keep_current};

/// Under GitHub's limit of 65,536 characters. The others take more, which nobody would read.
pub const MAX_BODY_BYTES: usize = 60_000;
