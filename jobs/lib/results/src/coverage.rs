//! Decides whether a run with no finding for a subject shows that the subject is healthy or deleted.

use std::collections::BTreeSet;

use crate::{
    Run, Severity,
    formats::Format,
    network::{self, Check, EdgeStatus, NetworkData, Overview, cells},
};

const ALL_NODES: &str = "node/*";
const EVERYTHING: &str = "*";

#[derive(Debug, Default, PartialEq)]
pub struct Coverage {
    measured: BTreeSet<String>,
    /// These are exceptions to the wildcards in `measured`.
    skipped: BTreeSet<String>,
    /// The nodes that existed but were not measured, if the run says.
    unmeasured_nodes: Option<BTreeSet<String>>,
    /// A broken node hides the state of its links.
    failing_nodes: BTreeSet<String>,
    /// A sweep saw failures for these subjects, even if it blamed something else.
    failing_subjects: BTreeSet<String>,
    /// For a sweep that sampled its peers, these are the requested links that it probed.
    sampled_links: Option<BTreeSet<String>>,
}

impl Coverage {
    /// `links` are the subjects to look for in a sampled sweep, whose pairs are too many to keep.
    pub fn of<'a>(run: &Run, links: impl Iterator<Item = &'a str>) -> Self {
        let is_sweep = run.job.as_str() == network::JOB;
        let least_failing = if is_sweep { Severity::Warn } else { Severity::Fail };
        let failing = run.findings.iter().filter(|finding| finding.severity >= least_failing);
        let measured: BTreeSet<_> = run.measured.iter().cloned().collect();
        let sweep = if is_sweep { Overview::of(&run.data) } else { Overview::default() };
        let is_sampled = sweep.coverage.sampled_peers.is_some();
        let sample = is_sampled.then(|| run.data_of::<NetworkData>()).flatten();
        Self {
            unmeasured_nodes: (!measured.contains(ALL_NODES))
                .then(|| unmeasured_nodes(run, &measured))
                .flatten(),
            failing_nodes: failing
                .filter_map(|f| Some(f.subject.strip_prefix("node/")?.to_owned()))
                .collect(),
            sampled_links: sample
                .map(|data| links.filter(|link| was_probed(&data, link)).map(str::to_owned).collect()),
            failing_subjects: sweep.failing_subjects.into_iter().collect(),
            skipped: run.skipped.iter().map(|it| it.what.clone()).collect(),
            measured,
        }
    }

    pub fn saw_failures(&self, subject: &str) -> bool {
        let has = |subject: &str| self.failing_subjects.contains(subject);
        match subject.split('/').collect::<Vec<_>>()[..] {
            _ if self.failing_subjects.is_empty() => false,
            ["node", _] => has(subject) || has(ALL_NODES),
            ["link", src, dest] => [src, dest].iter().all(|end| self.saw_failures(&format!("node/{end}"))),
            _ => has(subject),
        }
    }

    /// Whether the subject was measured, or seen to have been deleted.
    pub fn includes(&self, subject: &str) -> bool {
        match subject.split('/').collect::<Vec<_>>()[..] {
            _ if self.saw_failures(subject) => false,
            ["link", src, dest] => self.includes_link(subject, [src, dest]),
            // These are faults of many nodes at once, so only a run that measured all nodes can rule them
            // out.
            ["cluster"] | ["zones", _, _] | ["link", "*"] if self.measured.contains(ALL_NODES) => true,
            ["node", name] if self.saw_deleted(name) => true,
            _ => self.lists(subject),
        }
    }

    fn includes_link(&self, subject: &str, ends: [&str; 2]) -> bool {
        if ends.iter().any(|end| self.failing_nodes.contains(*end)) {
            return false;
        }
        ends.iter().any(|end| self.saw_deleted(end))
            || match &self.sampled_links {
                Some(probed) => probed.contains(subject),
                None => self.lists(subject) || ends.iter().all(|end| self.lists(&format!("node/{end}"))),
            }
    }

    /// `node/*` stands for every node, but not for what is on one, such as `node/w1/file/…`. That is `node/*/*`.
    fn lists(&self, subject: &str) -> bool {
        let is_on_a_node = subject.starts_with("node/") && subject.contains("/file/");
        let mut wildcards = subject.match_indices('/').skip(is_on_a_node.into());
        self.measured.contains(subject)
            || is_on_a_node && self.measured.contains("node/*/*")
            || !self.skipped.contains(subject)
                && (self.measured.contains(EVERYTHING)
                    || wildcards.any(|(at, _)| self.measured.contains(&format!("{}/*", &subject[..at]))))
    }

    fn saw_deleted(&self, node: &str) -> bool {
        self.unmeasured_nodes.as_ref().is_some_and(|unmeasured| !unmeasured.contains(node))
            && !self.measured.contains(&format!("node/{node}"))
    }
}

/// Returns `None` if the run listed no nodes, as when it could not reach the API server.
fn unmeasured_nodes(run: &Run, measured: &BTreeSet<String>) -> Option<BTreeSet<String>> {
    let names = (Format::of_job(run.job.as_str())?.listed_nodes)(&run.data);
    let unmeasured = names.iter().filter(|name| !measured.contains(&format!("node/{name}")));
    (!run.scope.is_partial() && !names.is_empty())
        .then(|| unmeasured.map(|name| (*name).to_owned()).collect())
}

/// A link whose end has left the cluster needs no probe.
fn was_probed(data: &NetworkData, link: &str) -> bool {
    let mut ends = link.split('/').skip(1).map(|name| data.nodes.iter().position(|node| node.name == name));
    let Some(src) = ends.next().flatten() else { return true };
    let Some(dest) = ends.next().flatten() else { return true };
    let rows = data.jobs.iter().filter(|job| job.to.is_some() && job.check == Check::Tcp);
    let mut cells =
        rows.filter_map(|job| job.rows.get(src)).flat_map(|row| cells::decode(row, data.nodes.len()));
    cells.any(|(column, cell)| column == dest && cell.status != EdgeStatus::NotRun)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Name, testing::run};

    fn included<'a>(run: &Run, subjects: &[&'a str]) -> Vec<&'a str> {
        let coverage = Coverage::of(run, subjects.iter().copied());
        subjects.iter().copied().filter(|subject| coverage.includes(subject)).collect()
    }

    #[test]
    fn a_node_is_covered_if_it_was_measured_or_is_gone() {
        let run = Run {
            measured: vec!["node/a".to_owned()],
            data: json!({"nodes": [{"name": "a"}], "unmeasured": [{"name": "b"}]}).into(),
            ..run(0, &[])
        };
        let subjects = ["node/a", "node/b", "node/gone", "link/a/b", "link/b/gone", "cluster", "apiserver"];
        assert_eq!(included(&run, &subjects), ["node/a", "node/gone", "link/b/gone"]);
    }

    #[test]
    fn a_run_that_listed_no_nodes_saw_no_deletion() {
        assert_eq!(included(&Run { measured: vec![], ..run(0, &[]) }, &["node/a"]), [""; 0]);
    }

    #[test]
    fn all_nodes_is_not_all_of_their_files_and_a_broken_node_hides_its_links() {
        let subjects = ["node/b", "cluster", "zones/x/y", "link/b/c", "link/a/b", "node/b/file/etc/ca.crt"];
        assert_eq!(included(&run(0, &["fail clock.node-skew node/a"]), &subjects), subjects[..4]);
    }

    #[test]
    fn a_sweep_does_not_cover_a_subject_for_which_it_saw_failures() {
        let subjects = ["node/a", "link/b/a", "endpoint/cluster-dns", "node/c", "link/a/c", "endpoint/db"];
        let data = json!({"failing_subjects": ["node/a", "node/b", "endpoint/cluster-dns"]});
        let measured = ["node/*", "endpoint/cluster-dns", "endpoint/db"].map(str::to_owned).to_vec();
        let run = Run { job: Name::resembling(network::JOB), data: data.into(), measured, ..run(0, &[]) };
        assert_eq!(included(&run, &subjects), subjects[3..]);
    }

    #[test]
    fn a_node_that_loses_packets_hides_the_state_of_its_links() {
        let run = Run { job: Name::resembling(network::JOB), ..run(0, &["warn network.loss node/a"]) };
        assert_eq!(included(&run, &["link/a/b", "link/b/c"]), ["link/b/c"]);
    }

    #[test]
    fn a_sampled_sweep_covers_only_the_links_that_it_probed() {
        let job = json!({"id": "tcp-p2p", "check": "tcp", "from": "pod", "to": "pod", "observations": 1,
            "failed": 0, "observations_per_edge": 1, "rows": ["-.", "--.", "."]});
        let nodes = json!([{"name": "a"}, {"name": "b"}, {"name": "c"}]);
        let data = json!({"coverage": {"sampled_peers": 1}, "nodes": nodes, "jobs": [job]});
        let run = Run { job: Name::resembling(network::JOB), data: data.into(), ..run(0, &[]) };
        assert_eq!(included(&run, &["link/a/b", "link/a/c", "link/a/gone"]), ["link/a/b", "link/a/gone"]);
    }
}
