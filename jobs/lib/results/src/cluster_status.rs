//! A cluster's current status: its latest runs, combined with its history, waivers and baseline.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use serde::Serialize;

use crate::{
    Baseline, Finding, JobHistory, Name, Run, Series, Severity, State, Status, Waivers,
    doubts::{self, SILENT},
    formats::Format,
    history::findings::{LAPSE, TrackedFinding, follow},
    network::NODE_DOWN,
    stages::StagesData,
    text,
};

#[derive(Debug, Clone)]
pub struct Policy {
    pub now: Timestamp,
    pub waivers: Waivers,
    /// How long a job may go without a run. By default, this is learnt from the job's schedule.
    pub max_age: Option<Duration>,
    /// How many runs must agree before a clock or network finding is up for review.
    pub confirm_runs: usize,
}

pub struct ClusterStatus {
    pub cluster: Name,
    /// The latest run of each job, with today's waivers applied, and a finding added if it is too old.
    pub runs: Vec<Run>,
    /// The newest run of each other stage plan, and of each node selector since the whole cluster was last audited.
    pub other_runs: Vec<Run>,
    /// Plans that are over, and that nobody has run for a long time.
    pub old_plans: Vec<Run>,
    /// The worst findings come first, then waived findings, then resolved ones.
    pub items: Vec<Item>,
    /// `None` if no findings have been accepted, or none were looked for.
    pub baseline: Option<Baseline>,
    /// What the baseline would be if the confirmed findings were accepted.
    pub proposed: Baseline,
}

#[derive(Debug, Clone, Serialize)]
pub struct Item {
    pub finding: Finding,
    pub state: State,
    /// The worst severity that it has had while it was open.
    #[serde(skip)]
    pub worst: Severity,
    pub since: Timestamp,
    pub last_seen: Timestamp,
    /// When the finding was resolved, or stopped being measured.
    pub missing_since: Option<Timestamp>,
    /// It is another audit's finding about a node that is down, and is shown as part of that finding.
    #[serde(skip)]
    is_folded: bool,
    /// The stage plan or node selector of the runs that had it.
    #[serde(skip)]
    part: Option<String>,
}

impl ClusterStatus {
    pub fn of(
        cluster: &Name,
        jobs: &BTreeMap<Name, JobHistory>,
        baseline: Option<Baseline>,
        policy: &Policy,
    ) -> Self {
        let accepted = baseline.clone().unwrap_or_default();
        let mut cluster_status = Self {
            cluster: cluster.clone(),
            runs: vec![],
            other_runs: vec![],
            old_plans: vec![],
            items: vec![],
            baseline,
            proposed: accepted.clone(),
        };
        cluster_status.proposed.0.retain(|key, _| ![SILENT, doubts::FUTURE].contains(&key.code.as_str()));
        jobs.values().for_each(|job| cluster_status.add_job(job, &accepted, policy));
        cluster_status.put_in_order();
        cluster_status
    }

    fn add_job(&mut self, job: &JobHistory, accepted: &Baseline, policy: &Policy) {
        for series in job.other_series() {
            let own = series.latest;
            let is_superseded =
                own.is_audit() && !job.latest.scope.is_partial() && own.order() < job.latest.order();
            // What nobody runs again would otherwise count for ever. An unfinished plan does, until it is dismissed.
            let is_old = job.latest.started.duration_since(own.finished) >= LAPSE
                && own.data_of::<StagesData>().is_none_or(|journal| journal.is_over());
            if !is_superseded && !is_old {
                let run = self.add_findings(series, false, accepted, policy);
                self.other_runs.push(run);
            } else if !own.is_audit() {
                self.old_plans.push(own.clone());
            }
        }
        let run = self.add_findings(job.series(), true, accepted, policy);
        self.runs.push(run);
    }

    /// For a file that may be newer than the job's latest run, or may hold an open finding.
    pub fn add_unreadable(&mut self, job: &Name, path: &str, reason: &str, now: Timestamp) {
        let finding = doubts::unreadable(job, path, reason);
        let run = self.runs.iter_mut().find(|run| run.job == *job);
        if let Some(run) = run.filter(|run| run.findings.iter().all(|it| it.key() != finding.key())) {
            run.findings.push(finding.clone());
            run.tidy();
        }
        self.items.push(Item::derived(&finding, now));
        self.put_in_order();
    }

    /// Of a finding that several series have, the worst stays.
    fn put_in_order(&mut self) {
        self.items.sort_by_cached_key(|Item { finding, state, missing_since, .. }| match state.is_open() {
            true => (
                finding.waiver.is_some().into(),
                Reverse(None),
                Reverse(finding.severity),
                *state,
                finding.key(),
            ),
            false => (2u8, Reverse(*missing_since), Reverse(finding.severity), *state, finding.key()),
        });
        let mut worst = BTreeMap::new();
        for item in &self.items {
            let own = worst.entry(item.finding.key()).or_insert(item.status());
            *own = item.status().max(*own);
        }
        let mut listed = BTreeSet::new();
        self.items
            .retain(|item| worst[&item.finding.key()] == item.status() && listed.insert(item.finding.key()));
        self.fold_into_nodes_that_are_down();
    }

    /// Folding changes only how findings are listed. They still count towards the status.
    fn fold_into_nodes_that_are_down(&mut self) {
        let down = self.open().filter(|item| item.is_node_down());
        let is_down_and_new: BTreeMap<_, _> =
            down.map(|item| (item.finding.subject.as_str(), self.is_new(item))).collect();
        let should_fold = |item: &Item| {
            // A new finding must not be hidden inside one that was accepted.
            let is_new = item.node().and_then(|node| is_down_and_new.get(node));
            is_new.is_some_and(|is_new| *is_new || !self.is_new(item))
                && item.state.is_open()
                && item.finding.counts()
                && !item.is_node_down()
        };
        let folded: Vec<_> = self.items.iter().map(should_fold).collect();
        self.items.iter_mut().zip(folded).for_each(|(item, is_folded)| item.is_folded = is_folded);
    }

    /// Returns the series' latest run as it is judged today.
    fn add_findings(&mut self, series: Series, is_main: bool, accepted: &Baseline, policy: &Policy) -> Run {
        let mut run = series.latest.clone();
        run.findings.extend(doubts::from_the_future(series, policy));
        run.findings.extend(match run.is_audit() {
            true => doubts::silence(series, is_main, policy),
            false => doubts::abandonment(&run, policy.now),
        });
        policy.waivers.apply(&mut run, policy.now);

        let is_flaky = Format::of_job(run.job.as_str()).is_some_and(|format| format.is_flaky);
        let confirm_runs = if is_flaky { policy.confirm_runs.max(1) } else { 1 };
        let open_before = series.thinned().map_or(&[][..], |thinned| &thinned.open);
        let mut entries = follow(open_before, series.recent(), confirm_runs, accepted).findings;
        // A run of part of the cluster does not represent all of it, and a failed procedure should not be
        // accepted into the baseline.
        let is_reviewed = !run.scope.is_partial() && run.is_audit();
        if is_reviewed && series.recent().nth(confirm_runs - 1).is_some() {
            self.proposed.0.retain(|key, _| key.job() != run.job.as_str());
        }
        let mut add = |item: Item, settled: Option<Severity>| {
            let key = item.finding.key();
            let is_waived = item.state.is_open() && item.finding.waiver.is_some();
            match if is_waived || !is_reviewed { accepted.severity_of(&key) } else { settled } {
                Some(severity) => self.proposed.0.insert(key, severity),
                None => self.proposed.0.remove(&key),
            };
            let part = run.part().map(str::to_owned);
            self.items.extend((item.state != State::Lapsed).then_some(Item { part, ..item }));
        };
        for finding in &run.findings {
            match entries.remove(&finding.key()) {
                Some(entry) => add(Item::of(&entry, finding.clone()), entry.settled),
                None => {
                    add(Item::derived(finding, run.finished), finding.counts().then_some(finding.severity))
                }
            }
        }
        // The remaining findings of the latest run are notes that today's config no longer produces.
        for entry in entries.values().filter(|entry| entry.state > State::Ongoing) {
            let mut finding = entry.finding.clone();
            policy.waivers.mark(&mut finding, &run.cluster, policy.now);
            add(Item::of(entry, finding), entry.settled);
        }
        run
    }

    /// Every run that counts towards the status.
    pub fn all_runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.iter().chain(&self.other_runs)
    }

    /// Each job's latest run, with the findings of its other plans and node selectors too.
    pub fn one_run_for_each_job(&self) -> impl Iterator<Item = Run> {
        self.runs.iter().map(|run| {
            let findings = self.all_runs().filter(|it| it.job == run.job).flat_map(|it| it.findings.clone());
            match self.other_runs.iter().any(|other| other.job == run.job) {
                true => run.with_findings(Finding::one_for_each_key(findings.collect())),
                false => run.clone(),
            }
        })
    }

    pub fn open(&self) -> impl Iterator<Item = &Item> + Clone {
        self.items.iter().filter(|item| item.state.is_open())
    }

    /// The open findings, without those that are folded into another.
    pub fn listed(&self) -> impl Iterator<Item = &Item> + Clone {
        self.open().filter(|item| !item.is_folded)
    }

    /// Returns what else is known about a node that is down.
    pub fn folded_into<'a>(&'a self, down: &'a Item) -> impl Iterator<Item = &'a Item> {
        let candidates = if down.is_node_down() { &self.items[..] } else { &[] };
        candidates.iter().filter(|item| item.is_folded && item.node() == down.node())
    }

    /// Whether the finding is missing from the baseline.
    pub fn is_new(&self, item: &Item) -> bool {
        item.state.is_open()
            && self.baseline.as_ref().map_or(item.finding.counts(), |b| b.lacks(&item.finding))
    }

    pub fn status(&self) -> Status {
        self.open().map(Item::status).max().unwrap_or(Status::Pass)
    }

    /// Includes findings from earlier runs of the same job that this run did not measure.
    pub fn status_of(&self, run: &Run) -> Status {
        let own = self.open().filter(|item| item.finding.code.split('.').next() == Some(run.job.as_str()));
        let own = own.filter(|item| item.part.as_deref() == run.part());
        own.map(Item::status).fold(run.status, Status::max)
    }

    /// Returns text such as "1 failure, 2 waived".
    pub fn tally(&self) -> String {
        text::tally(self.listed().map(|item| &item.finding))
    }
}

impl Item {
    fn of(entry: &TrackedFinding, finding: Finding) -> Self {
        let [since, last_seen] = entry.seen;
        let missing_since = entry.missing_since;
        Self {
            finding,
            state: entry.state,
            worst: entry.worst,
            since,
            last_seen,
            missing_since,
            is_folded: false,
            part: None,
        }
    }

    /// Creates an item for a finding that no run stored.
    fn derived(finding: &Finding, at: Timestamp) -> Self {
        Self {
            finding: finding.clone(),
            state: State::Ongoing,
            worst: finding.severity,
            since: at,
            last_seen: at,
            missing_since: None,
            is_folded: false,
            part: None,
        }
    }

    fn is_node_down(&self) -> bool {
        self.finding.code == NODE_DOWN && self.status() == Status::Fail
    }

    /// Returns `node/NAME`, if the subject is that node or something on it.
    fn node(&self) -> Option<&str> {
        let subject = &self.finding.subject;
        let name = subject.strip_prefix("node/")?.split('/').next()?;
        Some(&subject[.."node/".len() + name.len()])
    }

    /// Describes the finding's state in words, such as "ongoing since …".
    pub fn describe_state(&self) -> String {
        let [since, missing] = [self.since, self.missing_since.unwrap_or(self.last_seen)].map(text::time);
        match (self.state, &self.finding.waiver) {
            (State::Resolved | State::Lapsed, _) => format!("resolved {missing}, first seen {since}"),
            (_, Some(waiver)) => format!("waived until {}: {}", waiver.expires, waiver.reason),
            (State::New, _) => "new".to_owned(),
            (State::Worse, _) => format!("worse, open since {since}"),
            (State::Ongoing, _) => format!("ongoing since {since}"),
            (State::Unmeasured, _) => format!("not measured since {}", text::time(self.last_seen)),
        }
    }

    /// A finding that was not measured again is unknown: it may or may not be fixed.
    pub fn status(&self) -> Status {
        match self.state {
            State::Unmeasured => self.finding.status().min(Status::Unknown),
            State::Resolved | State::Lapsed => Status::Pass,
            _ => self.finding.status(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        History, Waived, Waiver,
        doubts::abandonment,
        testing::{finding, hour, run},
    };

    const SKEW: &str = "fail clock.node-skew node/w1";

    fn policy(at_hour: i64) -> Policy {
        Policy { now: hour(at_hour), waivers: Waivers(None), max_age: None, confirm_runs: 2 }
    }

    fn cluster_status(
        runs: impl IntoIterator<Item = Run>,
        accepted: &[&str],
        policy: &Policy,
    ) -> ClusterStatus {
        let history: History = runs.into_iter().collect();
        let (name, jobs) = history.clusters.first_key_value().unwrap();
        ClusterStatus::of(name, jobs, Some(baseline(accepted)), policy)
    }

    fn baseline(lines: &[&str]) -> Baseline {
        Baseline::of(&Vec::from_iter(lines.iter().copied().map(finding)))
    }

    #[test]
    fn what_other_audits_say_of_a_dead_node_is_folded_into_it_unless_that_would_hide_something_new() {
        const DOWN: &str = "fail network.node-down node/w1";
        let others = [SKEW, "warn clock.step node/w1/file/a", "warn clock.step node/w10"];
        let runs = || [run(0, &others), Run { job: Name::resembling("network"), ..run(0, &[DOWN]) }];
        let new = cluster_status(runs(), &[], &policy(0));
        assert_eq!(Vec::from_iter(new.listed().map(|item| &item.finding.subject)), ["node/w1", "node/w10"]);
        assert_eq!(Vec::from_iter(new.listed().map(|item| new.folded_into(item).count())), [2, 0]);
        assert_eq!(new.tally(), "1 failure, 1 warning");
        assert_eq!(cluster_status(runs(), &[DOWN, SKEW], &policy(0)).listed().count(), 3);
    }

    #[test]
    fn a_pool_that_fails_counts_until_the_whole_cluster_is_audited_or_a_week_has_passed() {
        let of_pool = |at, pool: &str, findings: &[&str]| {
            let mut run = run(at, findings);
            run.scope.node_selector = Some(format!("pool={pool}"));
            run
        };
        for (later, expected) in [
            (of_pool(2, "b", &[]), Status::Fail),
            (run(0, &[]), Status::Fail),
            (of_pool(2, "a", &[]), Status::Pass),
            (run(2, &[]), Status::Pass),
            (of_pool(170, "b", &[]), Status::Pass),
        ] {
            let policy = Policy { now: later.started.max(hour(1)), ..policy(0) };
            assert_eq!(cluster_status([of_pool(1, "a", &[SKEW]), later], &[], &policy).status(), expected);
        }
    }

    #[test]
    fn a_pass_from_the_future_is_not_health() {
        assert_eq!(
            cluster_status([run(0, &[SKEW]), run(999, &[])], &[], &policy(1)).status(),
            Status::Unknown
        );
    }

    #[test]
    fn an_old_pass_is_not_health() {
        let status = |hours: &[i64], policy| {
            cluster_status(hours.iter().map(|at| run(*at, &[])), &[], &policy).status()
        };
        assert_eq!(status(&[0, 1, 2], policy(5)), Status::Pass);
        assert_eq!(status(&[0, 1, 2], policy(6)), Status::Warn);
        assert_eq!(status(&[0, 24, 48, 49], policy(100)), Status::Pass);
        assert_eq!(status(&[0], policy(48)), Status::Pass);
        assert_eq!(status(&[0], policy(49)), Status::Warn);
        assert_eq!(
            status(&[0], Policy { max_age: Some(Duration::from_secs(3_600)), ..policy(2) }),
            Status::Warn
        );
    }

    #[test]
    fn a_plan_is_silent_only_if_its_runner_is_overdue() {
        for (state, now, is_silent) in [
            ("running", 0, false),
            ("running", 1, true),
            ("undoing", 1, true),
            ("waiting", 1, false),
            ("succeeded", 1, false),
        ] {
            let data = serde_json::json!({
                "plan": "p", "state": state, "executor": "local", "parallelism": 1, "runner": "r",
                "due": hour(0), "stages": [], "steps": [],
            });
            let journal = Run { job: Name::resembling(crate::stages::JOB), data: data.into(), ..run(0, &[]) };
            assert_eq!(abandonment(&journal, hour(now)).is_some_and(|it| it.counts()), is_silent, "{state}");
        }
    }

    #[test]
    fn a_failure_that_was_not_measured_again_leaves_the_cluster_unknown() {
        let cluster_status =
            cluster_status([run(0, &[SKEW]), Run { measured: vec![], ..run(1, &[]) }], &[], &policy(1));
        assert_eq!(
            (cluster_status.status(), cluster_status.items[0].state),
            (Status::Unknown, State::Unmeasured)
        );
    }

    #[test]
    fn what_is_proposed_has_lasted_and_is_never_a_note() {
        let note = "info clock.step auditor";
        let proposed = |runs: &[&[&str]], accepted: &[&str]| {
            let runs = runs.iter().zip(0..).map(|(findings, at)| run(at, findings));
            cluster_status(runs, accepted, &policy(3)).proposed
        };
        assert_eq!(proposed(&[&[], &[SKEW]], &[]), baseline(&[]));
        assert_eq!(proposed(&[&[SKEW, note], &[SKEW, note]], &[]), baseline(&[SKEW]));
        assert_eq!(proposed(&[&[SKEW]], &[SKEW]), baseline(&[SKEW]));
        assert_eq!(proposed(&[&[SKEW], &[SKEW], &[]], &[SKEW]), baseline(&[SKEW]));
        assert_eq!(proposed(&[&[SKEW], &[], &[]], &[SKEW]), baseline(&[]));
        let of_another_job = "warn network.loss node/w1";
        assert_eq!(proposed(&[&[], &[]], &[SKEW, of_another_job]), baseline(&[of_another_job]));
    }

    #[test]
    fn a_silent_job_is_proposed_at_once_and_withdrawn_when_it_reports() {
        let silent = "warn report.silent job/clock";
        assert_eq!(cluster_status([run(0, &[])], &[], &policy(99)).proposed, baseline(&[silent]));
        assert_eq!(cluster_status([run(99, &[])], &[silent], &policy(99)).proposed, baseline(&[]));
    }

    #[test]
    fn a_waived_finding_is_shown_and_changes_no_baseline() {
        let terms = Waived { reason: "known".to_owned(), expires: "2026-01-01".parse().unwrap() };
        let waiver = Waiver { code: "*".to_owned(), subject: "*".to_owned(), cluster: None, terms };
        let policy = Policy { waivers: Waivers(Some(vec![waiver])), ..policy(1) };
        for accepted in [&[][..], &[SKEW]] {
            let cluster_status = cluster_status([run(0, &[SKEW]), run(1, &[SKEW])], accepted, &policy);
            assert_eq!(
                (cluster_status.status(), cluster_status.tally().as_str()),
                (Status::Pass, "1 waived")
            );
            assert_eq!(cluster_status.proposed, baseline(accepted));
        }
    }
}
