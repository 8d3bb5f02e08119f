//! `keelwatch review`: an open pull request in the results repo for each cluster that differs from its baseline.

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use keelwatch_forge::{Forge, Marker, Pull};
use keelwatch_report::{Filter, Section, markdown::Summary};
use keelwatch_results::{Baseline, ClusterStatus, text::count};
use keelwatch_store::Change;

use super::comment::marked;
use crate::{
    forge::{self, Hints},
    gate::Gate,
    output,
    reading::Stored,
    settings::{FailOn, Settings},
    shutdown::Shutdown,
    storage::Storage,
};

/// Forges stop rendering a file at around half a megabyte.
const MAX_REPORT_BYTES: usize = 400_000;
const CLOSING_WORDS: &str =
    "**Closed by keelwatch: the findings are back at the baseline.** What follows is out of date.";

#[derive(Args)]
pub struct ReviewArgs {
    /// Print what is up for review, and change nothing
    #[arg(long)]
    dry_run: bool,
}

struct Reviewer<'a> {
    forge: Forge,
    stored: &'a Stored,
    settings: &'a Settings,
    storage: &'a Storage,
}

pub async fn run(args: &ReviewArgs, settings: &Settings, storage: &Storage) -> Result<Gate> {
    ensure!(
        settings.baseline.is_none(),
        "a review is always against the accepted baseline: leave out --baseline"
    );
    let forge = (!args.dry_run).then(|| connect(settings, storage)).transpose()?;
    let work = async {
        let stored = Stored::read_even_if_empty(Filter::default(), settings, storage).await?;
        if stored.statuses.is_empty() {
            // After an install, this can come before the first audit.
            ensure!(stored.skipped.is_empty(), "{} has no readable results", storage.location());
            tracing::warn!("{} has no results to review yet", storage.location());
            return Ok(Gate::Open);
        }
        match forge {
            Some(forge) => Reviewer { forge, stored: &stored, settings, storage }.review_all().await?,
            None => {
                let differing = stored.statuses.iter().filter(|cluster_status| differs(cluster_status));
                let bodies: Vec<_> = differing
                    .map(|cluster_status| Summary::for_review(cluster_status, None).render(usize::MAX))
                    .collect();
                output::print(&if bodies.is_empty() {
                    "Nothing is up for review.\n".to_owned()
                } else {
                    bodies.join("\n")
                })?
            }
        }
        Ok(Gate::after(&stored.statuses, settings.fail_on.unwrap_or(FailOn::Never)))
    };
    Shutdown::listen()?.interrupt(work).await
}

fn connect(settings: &Settings, storage: &Storage) -> Result<Forge> {
    let page =
        storage.location().web_url().context("a review needs --results to be the repo's URL on its forge")?;
    let repo = Hints::from_page(&page, settings).repo(settings)?;
    let git_token = storage.token().filter(|_| repo.is_served_with(&page));
    forge::connect(repo, settings, git_token)
}

fn differs(cluster_status: &ClusterStatus) -> bool {
    cluster_status.proposed != cluster_status.baseline.clone().unwrap_or_default()
}

impl Reviewer<'_> {
    /// One cluster's trouble does not keep the others from their review.
    async fn review_all(&self) -> Result<()> {
        let mut troubles = Vec::new();
        for cluster_status in &self.stored.statuses {
            match self.review(cluster_status).await {
                Ok(outcome) => tracing::info!("{}: {outcome}", cluster_status.cluster),
                Err(error) => troubles
                    .push(format!("cannot keep the review of {} current: {error:#}", cluster_status.cluster)),
            }
        }
        if !troubles.is_empty() {
            bail!(troubles.join("; "));
        }
        Ok(())
    }

    async fn review(&self, cluster_status: &ClusterStatus) -> Result<String> {
        let path = Baseline::path(&cluster_status.cluster);
        ensure!(
            self.stored.skipped.iter().all(|file| file.path != path),
            "{path} cannot be read: mend it or delete it"
        );
        let branch = format!("keelwatch-review/{}", cluster_status.cluster);
        let (wanted, _) = marked(cluster_status, &Summary::for_review(cluster_status, None));
        let open = self
            .forge
            .find_pull(&branch)
            .await
            .with_context(|| format!("cannot list the pull requests of {}", self.forge.repo().name))?;
        match (&open, open.as_ref().and_then(|pull| Marker::of(&pull.body))) {
            (Some(pull), Some(shown))
                if differs(cluster_status) && shown.fingerprint == wanted.fingerprint =>
            {
                Ok(format!("{} is current", pull.url))
            }
            // Another review read the repo after this one did.
            (Some(pull), Some(shown)) if shown.as_of > wanted.as_of && differs(cluster_status) => {
                Ok(format!("{} shows a newer run", pull.url))
            }
            (None, _) if !differs(cluster_status) => Ok("the findings match the baseline".to_owned()),
            (Some(pull), _) if !differs(cluster_status) => self.close(pull, branch).await,
            _ => self.propose(cluster_status, branch, open).await,
        }
    }

    /// The branch is pushed first, so a body that is current means that the branch is too.
    async fn propose(
        &self,
        cluster_status: &ClusterStatus,
        branch: String,
        open: Option<Pull>,
    ) -> Result<String> {
        let sections = cluster_status
            .runs
            .iter()
            .map(|run| self.stored.archive.section(run))
            .collect::<Result<Vec<_>, _>>()?;
        let folder = format!("{}/report", cluster_status.cluster);
        let title = title(cluster_status);
        let change = proposal(cluster_status, &sections, &folder, &title);
        let pushed = branch.clone();
        let commit = self.storage.call(move |store| store.propose(&pushed, &change)).await?;

        let kind = self.forge.repo().kind();
        let web_url = self.forge.project().await?.web_url;
        let in_the_branch = kind.page_url(&web_url, &commit, &format!("{folder}/README.md"));
        let report_url = self.settings.report.url.as_ref().map_or(in_the_branch.as_str(), |url| url.as_str());
        let mut summary = Summary::for_review(cluster_status, Some(report_url));
        summary.add_charts(&sections, |file| kind.image_url(&web_url, &commit, &format!("{folder}/{file}")));
        let (_, body) = marked(cluster_status, &summary);
        match open {
            Some(pull) => {
                self.forge.edit_pull(&pull, &title, &body).await?;
                Ok(format!("updated {}", pull.url))
            }
            None => {
                let base = self.stored.branch.as_deref().context("the results branch is not known")?;
                Ok(format!("opened {}", self.forge.open_pull(&branch, base, &title, &body).await?.url))
            }
        }
    }

    async fn close(&self, pull: &Pull, branch: String) -> Result<String> {
        self.forge.close_pull(pull, &format!("{CLOSING_WORDS}\n\n{}", pull.body)).await?;
        if let Err(error) = self.storage.call(move |store| store.withdraw(&branch)).await {
            tracing::warn!("The branch of {} stays: {error:#}", pull.url);
        }
        Ok(format!("closed {}", pull.url))
    }
}

fn proposal(cluster_status: &ClusterStatus, sections: &[Section], folder: &str, title: &str) -> Change {
    let mut report = Summary::for_review(cluster_status, None);
    report.add_charts(sections, str::to_owned);
    report.add_tables(sections);
    let charts = sections.iter().flat_map(|section| &section.figures).flat_map(|figure| &figure.charts);
    let files = charts.map(|chart| (format!("{folder}/{}", chart.file), chart.standalone.clone())).chain([
        (format!("{folder}/README.md"), report.render(MAX_REPORT_BYTES)),
        (Baseline::path(&cluster_status.cluster), cluster_status.proposed.encode()),
    ]);
    Change { files: files.collect(), removed: [folder.to_owned()].into(), message: format!("{title}\n") }
}

/// Holds no text from the cluster.
fn title(cluster_status: &ClusterStatus) -> String {
    let accepted = cluster_status.baseline.clone().unwrap_or_default();
    let proposed = &cluster_status.proposed;
    let above = |a: &Baseline, b: &Baseline| {
        a.0.iter().filter(|(key, severity)| Some(**severity) > b.severity_of(key)).count()
    };
    let parts = [
        (above(proposed, &accepted), "new finding"),
        (above(&accepted, proposed), "resolved or eased finding"),
    ];
    let parts: Vec<_> =
        parts.iter().filter(|(number, _)| *number > 0).map(|(number, noun)| count(*number, noun)).collect();
    format!("{}: {}", cluster_status.cluster, parts.join(", "))
}
