//! Showing a verdict on a pull request: as a comment, a commit status and the CI's summary.

use std::{fs::File, io::Write};

use anyhow::{Context, Result};
use keelwatch_forge::{CommitStatus, Forge, Marker, Pipeline, Posted, keep_current};
use keelwatch_input::files::variable;
use keelwatch_report::markdown::Summary;
use keelwatch_results::ClusterStatus;
use keelwatch_review::marked;

use crate::{
    forge::{self, Hints},
    settings::{FailOn, Settings},
};

pub struct Comment<'a> {
    cluster_status: &'a ClusterStatus,
    marker: Marker,
    pub body: String,
    passes: bool,
}

pub struct PullRequest {
    /// It is `None` for a pull request from outside, whose pipeline has no token.
    forge: Option<Forge>,
    pull: u64,
    commit: Option<String>,
    pipeline: Option<Pipeline>,
    is_from_outside: bool,
}

impl<'a> Comment<'a> {
    pub fn on(cluster_status: &'a ClusterStatus, advice: &[ClusterStatus], settings: &Settings) -> Self {
        let report_url = settings.report.url.as_ref().map(|url| url.as_str());
        let mut summary = match settings.fail_on {
            Some(FailOn::New) => Summary::of_what_is_new(cluster_status, report_url),
            _ => Summary::of(cluster_status, report_url),
        };
        advice
            .iter()
            .filter(|advice| advice.cluster == cluster_status.cluster)
            .for_each(|advice| summary.add_advice(advice));
        let (marker, body) = marked(cluster_status, &summary);
        let passes = !settings.fail_on.unwrap_or(FailOn::Fail).is_reached_in(cluster_status);
        Self { cluster_status, marker, body, passes }
    }

    /// Sets what the commit status says.
    pub fn with_verdict(self, passes: bool) -> Self {
        Self { passes, ..self }
    }
}

impl PullRequest {
    pub async fn find(pull: Option<u64>, commit: Option<String>, settings: &Settings) -> Result<Self> {
        let hints = Hints::from_ci().with_origin().await;
        let repo = hints.repo(settings)?;
        let pull = pull.or(hints.pull).context("name the pull request with --pr")?;
        // The CI's commit and pipeline belong to the CI's pull request.
        let is_the_cis = hints.pull.is_none_or(|own| own == pull);
        let pipeline = hints
            .pipeline
            .filter(|_| is_the_cis && commit.as_ref().is_none_or(|it| Some(it) == hints.commit.as_ref()));
        let forge = match hints.is_from_outside && !forge::has_credentials(settings) {
            true => None,
            false => Some(forge::connect(repo, settings, None).await?),
        };
        let commit = commit.or(hints.commit.filter(|_| is_the_cis));
        Ok(Self { forge, pull, commit, pipeline, is_from_outside: hints.is_from_outside })
    }

    /// Returns false if the pull request is from outside, and so its pipeline may not write.
    pub async fn publish(
        &self,
        comments: &[Comment<'_>],
        with_status: bool,
        settings: &Settings,
    ) -> Result<bool> {
        write_step_summary(comments);
        let is_refusal = |error: &anyhow::Error| {
            error.downcast_ref().is_some_and(|error: &keelwatch_http::Error| error.is_status(403))
        };
        if let Some(forge) = &self.forge {
            match self.post_all(forge, comments, with_status, settings).await {
                Err(error) if self.is_from_outside && is_refusal(&error) => {}
                posted => return posted.map(|()| true),
            }
        }
        tracing::warn!(
            "Nothing is posted: a pull request from a fork or Dependabot gets no token that may write"
        );
        Ok(false)
    }

    async fn post_all(
        &self,
        forge: &Forge,
        comments: &[Comment<'_>],
        with_status: bool,
        settings: &Settings,
    ) -> Result<()> {
        let author = match &settings.forge.user {
            Some(name) => name.clone(),
            None => forge
                .own_name()
                .await
                .context("cannot learn whose the forge token is (--forge-user would say)")?,
        };
        let place = format!("pull request {} of {}", self.pull, forge.repo().name);
        for comment @ Comment { cluster_status, marker, body, .. } in comments {
            let posted = keep_current(forge, self.pull, &author, marker, body).await;
            let posted = posted.with_context(|| format!("cannot comment on {place}"))?;
            let outcome = match posted {
                Posted::Created => "is posted",
                Posted::Updated => "is updated",
                Posted::Unchanged => "is current already",
                Posted::Superseded => "shows a newer run, and is left as it is",
            };
            tracing::info!("The comment for {} on {place} {outcome}", cluster_status.cluster);
            // An older run still sets the status of its own commit, if we know which that is.
            if with_status && (posted != Posted::Superseded || self.commit.is_some()) {
                self.set_status(forge, comment, settings).await.context("cannot set the commit status")?;
            }
        }
        Ok(())
    }

    async fn set_status(&self, forge: &Forge, comment: &Comment<'_>, settings: &Settings) -> Result<()> {
        let cluster_status = comment.cluster_status;
        let commit = match &self.commit {
            Some(commit) => commit.clone(),
            None => forge.head_of(self.pull).await?,
        };
        let status = CommitStatus {
            name: &format!("keelwatch/{}", cluster_status.cluster),
            passes: comment.passes,
            description: &cluster_status.tally(),
            url: settings.report.url.as_ref().map(|url| url.as_str()),
            pipeline: self.pipeline.as_ref(),
        };
        Ok(forge.set_status(&commit, &status).await?)
    }
}

/// GitHub Actions shows this file on the run's page, and writing it needs no token.
pub fn write_step_summary(comments: &[Comment]) {
    let Some(path) = variable("GITHUB_STEP_SUMMARY") else { return };
    let append = |comment: &Comment| {
        writeln!(File::options().append(true).create(true).open(&path)?, "{}", comment.body)
    };
    if let Err(error) = comments.iter().try_for_each(append) {
        tracing::warn!("Cannot write the step summary to {path}: {error}");
    }
}
