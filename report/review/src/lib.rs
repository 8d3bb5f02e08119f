//! Keeps one pull request open in the results repo for each cluster whose findings differ from its baseline.

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use keelwatch_forge::{Forge, MAX_BODY_BYTES, Marker, Pull};
use keelwatch_report::{Archive, Figure, Section, markdown::Summary};
use keelwatch_results::{Baseline, ClusterStatus, Name, UNREADABLE, text::count};
use keelwatch_store::{AsyncStore, Change, REVIEW_BRANCHES, Skipped};

/// Forges stop rendering a file at around half a megabyte.
const MAX_REPORT_BYTES: usize = 400_000;
const CLOSING_WORDS: &str =
    "**Closed by keelwatch: the findings match the baseline again.** The text below is out of date.";

pub struct Reviewer<'a> {
    pub forge: Forge,
    pub store: &'a AsyncStore,
    pub archive: &'a Archive,
    /// The files of the repo that could not be read.
    pub skipped: &'a [Skipped],
    pub results_branch: Option<&'a str>,
    pub report_url: Option<&'a str>,
}

/// What to do about one cluster's pull request.
#[derive(Debug, PartialEq)]
enum Action {
    Nothing,
    Open,
    /// It already shows these findings.
    Keep,
    /// Another review read the repo after this one did.
    KeepNewer,
    Update,
    Close,
}

/// `shown` is `None` with no open pull request, and `Some(None)` for one whose marker was edited away.
fn decide(differs: bool, wanted: &Marker, shown: Option<Option<&Marker>>) -> Action {
    match shown {
        None if differs => Action::Open,
        None => Action::Nothing,
        Some(_) if !differs => Action::Close,
        Some(Some(shown)) if shown.fingerprint == wanted.fingerprint => Action::Keep,
        Some(Some(shown)) if shown.as_of > wanted.as_of => Action::KeepNewer,
        Some(_) => Action::Update,
    }
}

/// The summary as the body of a comment or pull request, under the marker by which a later run recognises it.
pub fn marked(cluster_status: &ClusterStatus, summary: &Summary) -> (Marker, String) {
    let newest = cluster_status.runs.iter().map(|run| (run.started, run.run.clone())).max();
    let as_of = newest.unwrap_or((Timestamp::UNIX_EPOCH, Name::resembling("")));
    let marker =
        Marker { cluster: cluster_status.cluster.clone(), as_of, fingerprint: summary.fingerprint() };
    let first_line = marker.to_string();
    let rest = summary.render(MAX_BODY_BYTES - first_line.len());
    (marker, first_line + &rest)
}

pub fn differs(cluster_status: &ClusterStatus) -> bool {
    cluster_status.proposed != cluster_status.baseline.clone().unwrap_or_default()
}

impl Reviewer<'_> {
    /// An error for one cluster does not stop the review of the others.
    pub async fn review_all(&self, statuses: &[ClusterStatus]) -> Result<()> {
        let mut troubles = Vec::new();
        for cluster_status in statuses {
            match self.review(cluster_status).await {
                Ok(outcome) => tracing::info!("{}: {outcome}", cluster_status.cluster),
                Err(error) => troubles.push(format!(
                    "cannot update the review pull request of {}: {error:#}",
                    cluster_status.cluster
                )),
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
            self.skipped.iter().all(|file| file.path != path),
            "{path} cannot be read: fix it or delete it"
        );
        let branch = format!("{REVIEW_BRANCHES}{}", cluster_status.cluster);
        let (wanted, _) = marked(cluster_status, &Summary::for_review(cluster_status, None));
        let open = self
            .forge
            .find_pull(&branch)
            .await
            .with_context(|| format!("cannot list the pull requests of {}", self.forge.repo().name))?;
        let shown = open.as_ref().map(|pull| Marker::of(&pull.body));
        match (decide(differs(cluster_status), &wanted, shown.as_ref().map(Option::as_ref)), &open) {
            (Action::Keep, Some(pull)) => Ok(format!("{} is current", pull.url)),
            (Action::KeepNewer, Some(pull)) => Ok(format!("{} shows a newer run", pull.url)),
            (Action::Close, Some(pull)) if cluster_status.open().any(|it| it.finding.code == UNREADABLE) => {
                bail!("{} stays open, because a recent result cannot be read", pull.url)
            }
            (Action::Close, Some(pull)) => self.close(pull, branch).await,
            (Action::Open | Action::Update, _) => self.propose(cluster_status, branch, open).await,
            _ => Ok(why_nothing_is_open(cluster_status)),
        }
    }

    /// The branch is pushed first, so a body that is current means that the branch is too.
    async fn propose(
        &self,
        cluster_status: &ClusterStatus,
        branch: String,
        open: Option<Pull>,
    ) -> Result<String> {
        let drawings = Drawings::of(self.archive, cluster_status)?;
        let folder = format!("{}/report", cluster_status.cluster);
        let title = title(cluster_status);
        let change = proposal(cluster_status, &drawings, &folder, &title);
        let pushed = branch.clone();
        let commit = self.store.call(move |store| store.propose(&pushed, &change)).await?;

        let kind = self.forge.repo().kind();
        let web_url = self.forge.project().await?.web_url;
        let in_the_branch = kind.page_url(&web_url, &commit, &format!("{folder}/README.md"));
        let report_url = self.report_url.unwrap_or(&in_the_branch);
        let mut summary = Summary::for_review(cluster_status, Some(report_url));
        drawings.add_to(&mut summary, |file| kind.image_url(&web_url, &commit, &format!("{folder}/{file}")));
        let (_, body) = marked(cluster_status, &summary);
        match open {
            Some(pull) => {
                self.forge.edit_pull(&pull, &title, &body).await?;
                Ok(format!("updated {}", pull.url))
            }
            None => {
                let base = self.results_branch.context("the results branch is not known")?;
                Ok(format!("opened {}", self.forge.open_pull(&branch, base, &title, &body).await?.url))
            }
        }
    }

    async fn close(&self, pull: &Pull, branch: String) -> Result<String> {
        self.forge.close_pull(pull, &format!("{CLOSING_WORDS}\n\n{}", pull.body)).await?;
        if let Err(error) = self.store.call(move |store| store.withdraw(&branch)).await {
            tracing::warn!("Could not delete the branch of {}: {error:#}", pull.url);
        }
        Ok(format!("closed {}", pull.url))
    }
}

fn why_nothing_is_open(cluster_status: &ClusterStatus) -> String {
    match cluster_status.open().filter(|item| cluster_status.is_new(item)).count() {
        0 => "the findings match the baseline".to_owned(),
        new => format!("no review yet: waiting for more runs to confirm {}", count(new, "new finding")),
    }
}

/// A cluster's charts and tables, by whether the review is about their job.
struct Drawings {
    timeline: Option<Figure>,
    changed: Vec<Section>,
    unchanged: Vec<Section>,
}

impl Drawings {
    fn of(archive: &Archive, cluster_status: &ClusterStatus) -> Result<Self> {
        let (accepted, proposed) =
            (cluster_status.baseline.clone().unwrap_or_default(), &cluster_status.proposed);
        let changes = accepted.0.keys().chain(proposed.0.keys());
        let changes =
            Vec::from_iter(changes.filter(|key| accepted.severity_of(key) != proposed.severity_of(key)));
        let mut drawings =
            Self { timeline: archive.timeline(cluster_status)?, changed: Vec::new(), unchanged: Vec::new() };
        for run in &cluster_status.runs {
            let has_changed = changes.iter().any(|key| key.job() == run.job.as_str());
            if has_changed { &mut drawings.changed } else { &mut drawings.unchanged }
                .push(archive.section(run)?);
        }
        Ok(drawings)
    }

    /// First those that lead: the main chart of each job that changed, and the timeline.
    fn figures(&self) -> [Vec<&Figure>; 2] {
        let leading = self.changed.iter().filter_map(|section| section.figures.first()).chain(&self.timeline);
        let details = self.changed.iter().flat_map(|section| section.figures.iter().skip(1));
        [
            leading.collect(),
            details.chain(self.unchanged.iter().flat_map(|section| &section.figures)).collect(),
        ]
    }

    fn add_to(&self, summary: &mut Summary, url_of: impl Fn(&str) -> String) {
        let [leading, others] = self.figures();
        summary.add_charts(&leading, &others, url_of);
    }
}

fn proposal(cluster_status: &ClusterStatus, drawings: &Drawings, folder: &str, title: &str) -> Change {
    let mut report = Summary::for_review(cluster_status, None);
    drawings.add_to(&mut report, str::to_owned);
    report.add_tables(&drawings.changed);
    report.add_tables(&drawings.unchanged);
    let charts = drawings.figures().into_iter().flatten().flat_map(|figure| &figure.charts);
    let files = charts.map(|chart| (format!("{folder}/{}", chart.file), chart.standalone.clone())).chain([
        (format!("{folder}/README.md"), report.render(MAX_REPORT_BYTES)),
        (Baseline::path(&cluster_status.cluster), cluster_status.proposed.encode()),
    ]);
    Change {
        files: files.map(|(path, content)| (path, content.into())).collect(),
        removed: [folder.to_owned()].into(),
        message: format!("{title}\n"),
    }
}

/// The title contains no text from the cluster.
fn title(cluster_status: &ClusterStatus) -> String {
    let accepted = cluster_status.baseline.clone().unwrap_or_default();
    let proposed = &cluster_status.proposed;
    let above = |a: &Baseline, b: &Baseline| {
        a.0.iter().filter(|(key, severity)| Some(**severity) > b.severity_of(key)).count()
    };
    let parts = [
        (above(proposed, &accepted), "new finding"),
        (above(&accepted, proposed), "resolved or less severe finding"),
    ];
    let parts: Vec<_> =
        parts.iter().filter(|(number, _)| *number > 0).map(|(number, noun)| count(*number, noun)).collect();
    format!("{}: {}", cluster_status.cluster, parts.join(", "))
}

#[cfg(test)]
mod tests {
    use keelwatch_results::testing::hour;

    use super::*;

    #[test]
    fn a_pull_request_follows_the_findings_and_never_goes_back_to_an_older_run() {
        let marker = |at, fingerprint: &str| Marker {
            cluster: Name::resembling("prod"),
            as_of: (hour(at), Name::resembling("run")),
            fingerprint: fingerprint.to_owned(),
        };
        let wanted = marker(2, "a");
        for (differs, shown, expected) in [
            (false, None, Action::Nothing),
            (true, None, Action::Open),
            (true, Some(Some(marker(1, "a"))), Action::Keep),
            (true, Some(Some(marker(1, "b"))), Action::Update),
            (true, Some(Some(marker(3, "b"))), Action::KeepNewer),
            (true, Some(None), Action::Update),
            (false, Some(Some(marker(1, "b"))), Action::Close),
        ] {
            assert_eq!(decide(differs, &wanted, shown.as_ref().map(Option::as_ref)), expected);
        }
    }
}
