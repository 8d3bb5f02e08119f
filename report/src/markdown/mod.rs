//! A cluster's status as Markdown: the verdict, then new findings, then the rest in collapsed sections.

mod rows;
#[cfg(test)]
mod tests;
mod text;

use std::{cmp::Reverse, collections::BTreeMap};

use keelwatch_results::{
    Baseline, ClusterStatus, Item, Severity, Skipped, Status,
    compare::{self, Change, ChangeKind, Side},
    rotation::RotationData,
    stages::StagesData,
    text::{count, some_of, time},
};
use sha2::{Digest, Sha256};

pub use self::{rows::render_changes, text::plain};
use self::{
    rows::{change_row, group_heading, heading, place, sign, story, table},
    text::{code, link_target, with_code},
};
use crate::{Figure, Section, groups, section::Chart, stages};

const MAX_ADVICE: usize = 10;
const MAX_GRAPH_BYTES: usize = 10_000;

/// Whether a finding counts towards the verdict.
type Decides<'a> = &'a dyn Fn(&Item) -> bool;

pub struct Summary {
    head: String,
    /// How much of `head` is the verdict.
    verdict_bytes: usize,
    groups: Vec<Group>,
    tail: String,
    /// Everything that matters to a reader, without the times and measurements that differ in every run.
    fingerprint_input: String,
}

struct Group {
    title: &'static str,
    folded: bool,
    rows: Vec<FindingRow>,
}

struct FindingRow {
    /// Rows with the lowest priority are dropped first.
    priority: (Option<Severity>, bool),
    text: String,
}

impl Summary {
    pub fn of(cluster_status: &ClusterStatus, report_url: Option<&str>) -> Self {
        Self::judged(cluster_status, report_url, &|_| true)
    }

    /// Summarises a pull request. Findings that are already in the baseline do not count against it.
    pub fn of_what_is_new(cluster_status: &ClusterStatus, report_url: Option<&str>) -> Self {
        Self::judged(cluster_status, report_url, &|item| cluster_status.is_new(item))
    }

    /// Adds findings that are shown but do not affect the verdict.
    pub fn add_advice(&mut self, advice: &ClusterStatus) {
        let jobs = advice.runs.iter().filter(|run| run.is_audit());
        let jobs = Vec::from_iter(
            jobs.map(|run| format!("{} {}", sign(advice.status_of(run)), plain(run.job.as_str()))),
        );
        if !jobs.is_empty() {
            let line = format!("Live cluster (does not block this PR): {}\n\n", jobs.join(" · "));
            self.fingerprint_input += &line;
            self.head += &line;
        }
        self.add_items("Advice", false, advice, advice.listed().filter(|item| item.finding.counts()));
        self.add_procedures(advice);
    }

    fn judged(cluster_status: &ClusterStatus, report_url: Option<&str>, decides: Decides) -> Self {
        let gone = cluster_status.baseline.iter().flat_map(|baseline| {
            compare::changes(
                &cluster_status.cluster,
                &Side::Accepted(baseline.clone()),
                &Side::Runs(cluster_status.runs.clone()),
            )
        });
        let gone: Vec<_> = gone.filter(|change| change.change == ChangeKind::Resolved).collect();
        let mut summary = Self::headed(cluster_status, report_url, decides);
        let title = if cluster_status.baseline.is_some() { "New" } else { "Findings" };
        let new = cluster_status.listed().filter(|item| cluster_status.is_new(item));
        summary.add_items(title, false, cluster_status, new);
        summary.add_changes("Resolved", true, &gone);
        summary.add_rest(cluster_status, "Accepted", |item| !cluster_status.is_new(item));
        summary.add_procedures(cluster_status);
        summary
    }

    /// Summarises what merging `cluster_status.proposed` would accept.
    pub fn for_review(cluster_status: &ClusterStatus, report_url: Option<&str>) -> Self {
        let accepted = cluster_status.baseline.clone().unwrap_or_default();
        let proposed = &cluster_status.proposed;
        let changes = compare::changes(
            &cluster_status.cluster,
            &Side::Accepted(accepted.clone()),
            &Side::Accepted(proposed.clone()),
        );
        let eased: Vec<_> = changes
            .into_iter()
            .filter(|change| matches!(change.change, ChangeKind::Better | ChangeKind::Resolved))
            .collect();
        let is_proposed = |item: &Item| {
            proposed.severity_of(&item.finding.key()) > accepted.severity_of(&item.finding.key())
        };

        let mut summary = Self::headed(cluster_status, report_url, &|_| true);
        summary.add_items(
            "New",
            false,
            cluster_status,
            cluster_status.items.iter().filter(|item| is_proposed(item)),
        );
        summary.add_changes("Resolved or better", false, &eased);
        summary.add_rest(cluster_status, "Accepted, or not yet confirmed", |item| !is_proposed(item));
        summary.tail = format!(
            "Merge this pull request to accept these findings into {}. It closes automatically if the \
             findings match the baseline again.\n\n",
            code(&Baseline::path(&cluster_status.cluster))
        );
        summary.fingerprint_input = accepted.encode() + &proposed.encode();
        summary
    }

    /// The charts of what changed go right under the verdict, and the others into a fold at the end. `url_of` makes a
    /// chart's address from its file name.
    pub fn add_charts(
        &mut self,
        of_changes: &[&Figure],
        others: &[&Figure],
        url_of: impl Fn(&str) -> String,
    ) {
        let text = |figure: &&Figure| {
            let image = |chart: &Chart| {
                format!("![{}]({})\n", plain(&chart.label), link_target(&url_of(&chart.file)))
            };
            let images = String::from_iter(figure.charts.iter().map(image));
            format!("#### {}\n\n{}\n\n{images}\n", figure.title, plain(&figure.caption))
        };
        self.head.insert_str(self.verdict_bytes, &String::from_iter(of_changes.iter().map(text)));
        if !others.is_empty() {
            let others = String::from_iter(others.iter().map(text));
            self.tail += &format!("<details><summary>Other charts</summary>\n\n{others}</details>\n\n");
        }
    }

    pub fn add_tables(&mut self, sections: &[Section]) {
        let tables = sections.iter().flat_map(|section| section.tables.iter().chain(&section.aggregates));
        self.tail.extend(tables.filter(|table| !table.rows.is_empty()).map(table));
    }

    /// It changes only when the findings do.
    pub fn fingerprint(&self) -> String {
        Sha256::digest(&self.fingerprint_input)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// Drops whole rows, the least severe first, until it fits.
    pub fn render(&self, max_bytes: usize) -> String {
        let mut rows: Vec<_> = self
            .groups
            .iter()
            .enumerate()
            .flat_map(|(at, group)| group.rows.iter().map(move |row| (at, row)))
            .collect();
        rows.sort_by_key(|(_, row)| Reverse(row.priority));
        let whole = self.with_rows(&rows, 0);
        if whole.len() <= max_bytes {
            return whole;
        }
        let numbers: Vec<_> = (0..rows.len()).collect();
        let too_many = numbers
            .partition_point(|kept| self.with_rows(&rows[..*kept], rows.len() - kept).len() <= max_bytes);
        let kept = too_many.saturating_sub(1);
        self.with_rows(&rows[..kept], rows.len() - kept)
    }

    fn with_rows(&self, rows: &[(usize, &FindingRow)], dropped: usize) -> String {
        let mut by_group: BTreeMap<usize, String> = BTreeMap::new();
        rows.iter().for_each(|(group, row)| *by_group.entry(*group).or_default() += &row.text);
        let mut out = self.head.clone();
        for (at, rows) in by_group {
            let Group { title, folded, rows: all } = &self.groups[at];
            out += &match folded {
                true => {
                    format!("<details><summary>{title} ({})</summary>\n\n{rows}\n</details>\n\n", all.len())
                }
                false => format!("#### {title} ({})\n\n{rows}\n", all.len()),
            };
        }
        out.extend((dropped > 0).then(|| {
            format!("**{} left out** to fit here, the least severe first.\n\n", count(dropped, "finding"))
        }));
        (out + &self.tail).trim_end().to_owned() + "\n"
    }

    fn headed(cluster_status: &ClusterStatus, report_url: Option<&str>, decides: Decides) -> Self {
        let status_of = |job: Option<&str>| {
            let own =
                cluster_status.open().filter(|item| job.is_none_or(|job| item.finding.key().job() == job));
            own.filter(|item| decides(item)).map(Item::status).max().unwrap_or(Status::Pass)
        };
        let is_whole = cluster_status.open().all(decides);
        let status = status_of(None);
        let mut facts = vec![cluster_status.tally()];
        facts[0][..1].make_ascii_uppercase();
        if cluster_status.baseline.is_some() && cluster_status.open().any(|item| item.finding.counts()) {
            facts.push(match cluster_status.listed().filter(|item| cluster_status.is_new(item)).count() {
                0 => "nothing new".to_owned(),
                new => format!("**{new} new**"),
            });
        }
        facts.extend(report_url.map(|url| format!("[Full report]({})", link_target(url))));
        let word = match &cluster_status.runs[..] {
            [only] => only.verdict(status),
            _ => status.as_str(),
        };
        let mut head = format!(
            "### {} {}: {}\n\n{}\n\n",
            sign(status),
            code(cluster_status.cluster.as_str()),
            word,
            facts.join(" · ")
        );
        let (mut fingerprint_input, verdict_bytes) = (head.clone(), head.len());
        head += "| Job | Status | As of |\n|---|---|---|\n";
        for run in cluster_status.all_runs() {
            let part = run.part().filter(|_| run.is_audit() || !cluster_status.other_runs.is_empty());
            let label = part.map_or(run.job.to_string(), |part| format!("{} ({part})", run.job));
            let status =
                if is_whole { cluster_status.status_of(run) } else { status_of(Some(run.job.as_str())) };
            let row = format!("| {} | {} {} |", plain(&label), sign(status), run.verdict(status));
            head += &format!("{row} {} |\n", time(run.finished));
            fingerprint_input += &row;
            // A new cause for skipping is news. Counts are not, because they follow the size of the cluster.
            fingerprint_input.extend(Skipped::remedies(&run.skipped));
        }
        head += "\n";
        for (job, coverage) in
            cluster_status.runs.iter().filter_map(|run| Some((&run.job, run.coverage_summary()?)))
        {
            head += &format!("- {}: {}\n", plain(job.as_str()), plain(&coverage));
        }
        if !head.ends_with("\n\n") {
            head += "\n";
        }
        Self { head, verdict_bytes, groups: Vec::new(), tail: String::new(), fingerprint_input }
    }

    fn add_procedures(&mut self, cluster_status: &ClusterStatus) {
        cluster_status
            .runs
            .iter()
            .filter_map(|run| run.data_of())
            .for_each(|journal| self.add_graph(&journal));
        cluster_status.runs.iter().filter_map(|run| run.data_of()).for_each(|data| self.add_rotation(&data));
    }

    fn add_graph(&mut self, journal: &StagesData) {
        let graph = format!(
            "#### Plan {}: {}\n\n```mermaid\n{}```\n\n",
            code(journal.plan.as_str()),
            journal.state.as_str(),
            stages::mermaid(journal)
        );
        if journal.stages.len() <= stages::MAX_DRAWN_STAGES && graph.len() <= MAX_GRAPH_BYTES {
            self.fingerprint_input += &graph;
            self.tail += &graph;
        }
    }

    fn add_rotation(&mut self, data: &RotationData) {
        let mut text = format!(
            "#### {}\n\n{}.\n\n",
            plain(crate::rotation::title(data)),
            plain(&crate::rotation::summary(data))
        );
        for blocker in data.plan.iter().flat_map(|plan| &plan.blockers).take(MAX_ADVICE) {
            text += &format!(
                "- {} blocks {}: {}\n",
                code(&blocker.subject),
                code(&blocker.blocks),
                plain(&blocker.reason)
            );
        }
        let alone = data.plan.iter().flat_map(|plan| &plan.workloads).filter(|workload| workload.one_replica);
        let alone: Vec<_> = alone.map(|workload| code(&workload.subject)).collect();
        text.extend((!alone.is_empty()).then(|| {
            format!("- These have one replica, so they may be down while they restart: {}\n", some_of(&alone))
        }));
        text.extend(data.advice.iter().take(MAX_ADVICE).map(|advice| format!("- {}\n", with_code(advice))));
        let blockers = data.plan.as_ref().map_or(0, |plan| plan.blockers.len());
        let more = data.advice.len().saturating_sub(MAX_ADVICE) + blockers.saturating_sub(MAX_ADVICE);
        text.extend((more > 0).then(|| format!("- And {more} more, which `-o json` lists.\n")));
        text += "\n";
        text.extend(crate::rotation::tables(data).iter().map(table));
        self.fingerprint_input += &text;
        self.tail += &text;
    }

    fn add_rest(
        &mut self,
        cluster_status: &ClusterStatus,
        title: &'static str,
        is_left: impl Fn(&Item) -> bool,
    ) {
        let rest = || cluster_status.listed().filter(|item| is_left(item));
        self.add_items(title, true, cluster_status, rest().filter(|item| item.finding.counts()));
        self.add_items("Waived", true, cluster_status, rest().filter(|item| item.finding.waiver.is_some()));
        self.add_items(
            "Notes",
            true,
            cluster_status,
            rest().filter(|item| !item.finding.counts() && item.finding.waiver.is_none()),
        );
    }

    fn add_items<'a>(
        &mut self,
        title: &'static str,
        folded: bool,
        cluster_status: &ClusterStatus,
        items: impl Iterator<Item = &'a Item>,
    ) {
        let mut rows = Vec::new();
        for group in groups::alike(cluster_status, items) {
            let shared_remedy = group.shared_remedy().filter(|_| group.items.len() > 1);
            let remedy = |text: &str| {
                if text.is_empty() || folded {
                    String::new()
                } else {
                    format!("<br>**Remedy:** {}", with_code(text))
                }
            };
            // The group's own line goes with its first row, which is the last to be dropped.
            let mut lead = match group.items.len() {
                1 => String::new(),
                _ => format!("- {}{}\n", group_heading(&group), remedy(shared_remedy.unwrap_or_default())),
            };
            for item in &group.items {
                let finding = &item.finding;
                self.fingerprint_input += &format!("{title}{}{:?}", heading(finding), finding.waiver);
                cluster_status
                    .folded_into(item)
                    .for_each(|other| self.fingerprint_input += &heading(&other.finding));
                // Each line starts with our own words or a code span, so that no text from the cluster can start a block.
                let start = match group.items.len() {
                    1 => format!("- {}<br>", heading(finding)),
                    _ => format!("  - {}{}: ", code(&finding.subject), place(finding)),
                };
                let own_remedy =
                    if shared_remedy.is_some() { String::new() } else { remedy(&finding.remedy) };
                rows.push(FindingRow {
                    priority: (finding.counts().then_some(finding.severity), !folded),
                    text: format!(
                        "{}{start}{}{own_remedy}\n",
                        std::mem::take(&mut lead),
                        story(cluster_status, item)
                    ),
                });
            }
        }
        self.groups.push(Group { title, folded, rows });
    }

    fn add_changes(&mut self, title: &'static str, folded: bool, changes: &[Change]) {
        let rows: Vec<_> = changes
            .iter()
            .map(|change| FindingRow { priority: (None, !folded), text: change_row(change) })
            .collect();
        self.fingerprint_input.extend(rows.iter().map(|row| row.text.as_str()));
        self.groups.push(Group { title, folded, rows });
    }
}
