use std::time::Duration;

use serde_json::json;

use super::*;
use crate::{
    ClusterStatus, Policy, Severity, Status, Waived, Waivers, network,
    testing::{hour, run},
};

const RETENTION: Retention =
    Retention { all: Duration::from_secs(2 * 86_400), daily: Duration::from_secs(16 * 86_400) };
const SKEW: &str = "fail clock.node-skew node/w1";

/// A job's folder in the results repo.
#[derive(Default, Clone)]
struct Folder {
    runs: Vec<Run>,
    file: HistoryFile,
}

impl Folder {
    fn of(runs: impl IntoIterator<Item = Run>) -> Self {
        Self { runs: runs.into_iter().collect(), ..Self::default() }
    }

    fn read(&self, until: Option<Timestamp>) -> History {
        let mut history = History::default();
        history.add_thinned(self.runs[0].cluster.clone(), self.runs[0].job.clone(), self.file.clone(), until);
        let wanted = self.runs.iter().filter(|run| until.is_none_or(|until| run.started <= until));
        wanted.for_each(|run| history.add(run.clone()));
        history
    }

    fn prune(&mut self, at_hour: i64) {
        let thinning = RETENTION.thin(self.read(None).jobs().next().unwrap(), hour(at_hour));
        self.runs.retain(|run| !thinning.expendable.contains(&run.run));
        self.file = HistoryFile::decode(thinning.history.encode().as_bytes()).unwrap();
    }

    fn past(&self) -> Past {
        self.read(None).jobs().next().unwrap().past()
    }

    fn status(&self, at_hour: i64) -> ClusterStatus {
        let history = self.read(Some(hour(at_hour)));
        let (name, jobs) = history.clusters.first_key_value().unwrap();
        let policy = Policy { now: hour(at_hour), waivers: Waivers(None), max_age: None, confirm_runs: 2 };
        ClusterStatus::of(name, jobs, None, &policy)
    }

    fn hours(&self) -> Vec<i64> {
        self.runs.iter().map(|run| run.started.duration_since(hour(0)).as_hours()).collect()
    }
}

fn faulty_in(hours: std::ops::Range<i64>) -> Folder {
    Folder::of((0..720).map(|at| run(at, if hours.contains(&at) { &[SKEW] } else { &[] })))
}

fn watch(at: i64, incidents: serde_json::Value) -> Run {
    let found = run(at, &["warn network.link link/a/b"]);
    let data = json!({"incidents": incidents}).into();
    Run { job: Name::resembling(network::JOB), finished: hour(at + 1), data, ..found }
}

#[test]
fn the_worst_run_of_each_day_or_week_stays_and_a_second_pruning_changes_nothing() {
    let mut folder = faulty_in(100..110);
    folder.prune(720);
    let expected = [0, 100, 168].into_iter().chain((336..672).step_by(24)).chain(672..720);
    assert_eq!(folder.hours(), Vec::from_iter(expected));
    let once = folder.clone();
    folder.prune(720);
    assert_eq!((folder.hours(), &folder.file), (once.hours(), &once.file));
}

#[test]
fn the_newest_runs_stay_however_old_they_are() {
    let mut folder = Folder::of((0..20).map(|at| run(at, &[])));
    folder.prune(9_000);
    assert_eq!(folder.hours(), Vec::from_iter([0].into_iter().chain(8..20)));
}

#[test]
fn whatever_flaps_pruning_loses_no_incident_and_changes_no_open_finding() {
    for seed in 0..30 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut whole, mut pruned) = (Folder::default(), Folder::default());
        let (mut severities, mut is_blind) = ([None; 3], false);
        for at in 0..400 {
            for severity in &mut severities {
                if random.u64(0..=seed) == 0 {
                    *severity =
                        random.choice([None, None, Some("info"), Some("warn"), Some("fail")]).unwrap();
                }
            }
            is_blind ^= random.u8(..60) == 0;
            let lines = severities
                .iter()
                .zip(0..)
                .filter_map(|(it, n)| Some(format!("{} clock.step node/n{n}", (*it)?)));
            let lines = Vec::from_iter(lines.filter(|_| !is_blind));
            let mut next = run(at, &Vec::from_iter(lines.iter().map(String::as_str)));
            next.measured.retain(|_| !is_blind);
            whole.runs.push(next.clone());
            pruned.runs.push(next);
            if at % 37 == 0 {
                pruned.prune(at);
            }
        }
        pruned.prune(400);
        assert!(pruned.runs.len() < 48 + 18, "{seed}");
        assert_eq!(pruned.past(), whole.past(), "{seed}");
        let open = |folder: &Folder| json!(Vec::from_iter(folder.status(400).open()));
        assert_eq!(open(&pruned), open(&whole), "{seed}");
    }
}

#[test]
fn an_incident_has_its_start_its_end_and_its_worst_severity() {
    let severity = |at| match at {
        100 | 102..105 => vec!["warn clock.node-skew node/w1"],
        101 => vec![SKEW],
        _ => vec![],
    };
    let mut folder = Folder::of((0..720).map(|at| run(at, &severity(at))));
    folder.prune(720);
    let [spell] = &folder.past().incidents[..] else { panic!("not one incident") };
    assert_eq!((spell.started, spell.ended, spell.severity), (hour(100), Some(hour(105)), Severity::Fail));
}

#[test]
fn a_failure_that_nothing_has_measured_since_outlives_the_runs_that_had_it() {
    let blind = |at| Run { measured: vec![], ..run(at, &[]) };
    let mut folder = Folder::of([run(0, &[]), run(1, &[SKEW])].into_iter().chain((2..100).map(blind)));
    folder.prune(100);
    folder.runs.retain(|run| run.findings.is_empty());
    assert_eq!(folder.status(100).status(), Status::Unknown);
}

#[test]
fn a_time_among_pruned_runs_has_the_findings_of_that_time() {
    let mut folder = faulty_in(100..110);
    folder.runs[130] = run(130, &[SKEW]);
    folder.prune(720);
    let statuses = [99, 105, 110, 130, 160].map(|at| folder.status(at).status());
    assert_eq!(statuses, [Status::Pass, Status::Fail, Status::Pass, Status::Fail, Status::Pass]);
}

#[test]
fn a_run_that_is_stored_late_adds_its_incident_and_resolves_nothing() {
    let mut folder = faulty_in(100..720);
    let early = folder.runs.remove(50);
    folder.runs.remove(199);
    folder.prune(720);
    folder.runs.extend([early.with_findings(run(50, &[SKEW]).findings), run(200, &[])]);
    for _ in 0..2 {
        assert_eq!(
            Vec::from_iter(folder.past().incidents.iter().map(|it| it.started)),
            [hour(50), hour(100)]
        );
        assert_eq!(folder.status(720).items[0].since, hour(100));
        folder.prune(720);
    }
}

#[test]
fn an_incident_that_three_watches_list_is_one_with_their_times() {
    let incident = |ended: Option<Timestamp>| json!([{"code": "network.link", "subject": "link/a/b", "severity": "fail", "started": hour(0), "ended": ended, "evidence": ""}]);
    let folder =
        Folder::of([watch(1, incident(None)), watch(2, incident(Some(hour(2)))), watch(0, incident(None))]);
    let [spell] = &folder.past().incidents[..] else { panic!("not one incident") };
    assert_eq!((spell.span(), spell.severity, spell.exact_end), ([hour(0), hour(2)], Severity::Fail, true));
}

#[test]
fn a_cluster_that_moved_to_another_branch_has_one_history() {
    for hours in [100..110, 200..295, 200..400, 200..720] {
        let whole = faulty_in(hours.clone());
        let [mut before, mut after] =
            [&whole.runs[..300], &whole.runs[300..]].map(|runs| Folder::of(runs.to_vec()));
        before.prune(720);
        after.prune(720);
        after.runs.append(&mut before.runs);
        after.file.merge(before.file);
        assert_eq!(after.past(), whole.past(), "{hours:?}");
    }
}

#[test]
fn a_time_among_pruned_runs_still_knows_what_was_unmeasured_silent_or_waived() {
    let waiver = Waived { reason: String::new(), expires: "2030-01-01".parse().unwrap() };
    let mut folder = faulty_in(100..101);
    folder.runs[101..130].iter_mut().for_each(|run| run.measured.clear());
    folder.runs[200] = run(200, &[SKEW]);
    folder.runs[200].findings[0].waiver = Some(waiver);
    folder.runs.drain(300..340);
    let statuses = |folder: &Folder| [120, 200, 330, 345].map(|at| folder.status(at).status());
    let before = statuses(&folder);
    folder.prune(720);
    assert_eq!([before, statuses(&folder)], [[Status::Unknown, Status::Pass, Status::Warn, Status::Pass]; 2]);
}

#[test]
fn late_runs_with_others_between_them_are_not_one_incident() {
    let mut folder = faulty_in(0..0);
    folder.prune(720);
    let late = |at| Run { run: Name::resembling(&format!("late-{at}")), ..run(at, &[SKEW]) };
    folder.runs.extend([late(50), late(150)]);
    let spans = Vec::from_iter(folder.past().incidents.iter().map(Spell::span));
    assert_eq!(spans, [[hour(50), hour(71)], [hour(150), hour(167)]]);
}
