//! `keelwatch review`: an open pull request in the results repo for each cluster that differs from its baseline.

use anyhow::{Context, Result, ensure};
use clap::Args;
use keelwatch_forge::Forge;
use keelwatch_report::{Filter, markdown::Summary};
use keelwatch_review::{Reviewer, differs};

use crate::{
    forge::{self, Hints},
    gate::Gate,
    output,
    reading::Stored,
    settings::{FailOn, Settings},
    shutdown::Shutdown,
    storage::Storage,
};

#[derive(Args)]
pub struct ReviewArgs {
    /// Print what is up for review, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(args: &ReviewArgs, settings: &Settings, storage: &Storage) -> Result<Gate> {
    ensure!(
        settings.baseline.is_none(),
        "a review is always against the accepted baseline: leave out --baseline"
    );
    let work = async {
        let forge = if args.dry_run { None } else { Some(connect(settings, storage).await?) };
        let stored = Stored::read_even_if_empty(Filter::default(), settings, storage).await?;
        if stored.statuses.is_empty() {
            // After an install, this can come before the first audit.
            ensure!(stored.skipped.is_empty(), "{} has no readable results", storage.location());
            tracing::warn!("{} has no results to review yet", storage.location());
            return Ok(Gate::Open);
        }
        match forge {
            Some(forge) => {
                let reviewer = Reviewer {
                    forge,
                    store: storage.store(),
                    archive: &stored.archive,
                    skipped: &stored.skipped,
                    results_branch: stored.branch.as_deref(),
                    report_url: settings.report.url.as_ref().map(|url| url.as_str()),
                };
                reviewer.review_all(&stored.statuses).await?
            }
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

async fn connect(settings: &Settings, storage: &Storage) -> Result<Forge> {
    let page =
        storage.location().web_url().context("a review needs --results to be the repo's URL on its forge")?;
    let repo = Hints::from_page(&page, settings).repo(settings)?;
    let git_token = storage.token().filter(|_| repo.is_served_with(&page));
    forge::connect(repo, settings, git_token).await
}
