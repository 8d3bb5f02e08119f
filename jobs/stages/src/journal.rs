//! The journal: a run's progress as a result.

use std::collections::{BTreeSet, HashMap};

use jiff::Timestamp;
use keelwatch_results::{
    Finding, Name, Outcome, Scope, Severity,
    stages::{JOB, RunState, StageKind, StageRecord, StageState, StagesData},
    text::some_of,
};
use sha2::{Digest, Sha256};

use crate::{
    Action, Plan, Stage,
    schedule::{Past, Progress},
};

/// Returns the journal of a run that has not started.
pub fn blank<A>(plan: &Plan<A>, executor: &str) -> StagesData {
    let record = |(stage, needs): (&Stage<A>, &Vec<usize>)| StageRecord {
        name: stage.name.clone(),
        kind: match stage.action {
            Action::Barrier => StageKind::Barrier,
            Action::Run(_) => StageKind::Run,
            Action::Until(..) => StageKind::Until,
        },
        state: StageState::Pending,
        depends: needs.iter().map(|need| plan.stages[*need].name.clone()).collect(),
        approval: stage.approval,
        always: stage.always,
        lacks_undo: false,
        fingerprint: stage.fingerprint.clone(),
        problem: None,
    };
    StagesData {
        plan: plan.name.clone(),
        state: RunState::Running,
        executor: executor.to_owned(),
        parallelism: plan.parallelism.get(),
        runner: format!("{:08x}", fastrand::u32(..)),
        due: None,
        dismissed: None,
        stages: plan.stages.iter().zip(&plan.needs).map(record).collect(),
        steps: Vec::new(),
    }
}

/// How the plan differs from the one that `earlier` ran, in words.
pub fn changes(earlier: &StagesData, now: &StagesData) -> Vec<String> {
    let essence = |stage: &StageRecord| {
        (stage.fingerprint.clone(), BTreeSet::from_iter(stage.depends.clone()), stage.approval, stage.always)
    };
    let mut before: HashMap<_, _> =
        earlier.stages.iter().map(|stage| (&stage.name, essence(stage))).collect();
    let mut changes = Vec::new();
    for stage in &now.stages {
        match before.remove(&stage.name) {
            None => changes.push(format!("`{}` is new", stage.name)),
            Some(was) if was != essence(stage) => changes.push(format!("`{}` has changed", stage.name)),
            Some(_) => {}
        }
    }
    changes.extend(
        earlier
            .stages
            .iter()
            .filter(|stage| before.contains_key(&stage.name))
            .map(|stage| format!("`{}` was removed", stage.name)),
    );
    changes.extend(
        (earlier.executor != now.executor).then(|| format!("it ran with --executor {}", earlier.executor)),
    );
    changes
}

/// Copies the progress of an earlier journal into a blank one. A changed stage keeps its finished steps, but
/// is evaluated again.
pub fn continued(mut blank: StagesData, earlier: StagesData) -> StagesData {
    let was: HashMap<_, _> =
        earlier.stages.iter().map(|stage| ((&stage.name, &stage.fingerprint), stage.state)).collect();
    for stage in &mut blank.stages {
        stage.state = was.get(&(&stage.name, &stage.fingerprint)).copied().unwrap_or(StageState::Pending);
    }
    for (stage, was) in blank.stages.iter_mut().zip(&earlier.stages) {
        stage.lacks_undo = was.lacks_undo && was.name == stage.name;
    }
    StagesData { steps: earlier.steps, ..blank }
}

/// A runner that is still running stops at its next commit, because it no longer owns the journal.
pub fn dismissed(journal: StagesData, reason: &str) -> StagesData {
    let state = if journal.due.is_some() { RunState::Stopped } else { journal.state };
    StagesData { state, due: None, runner: String::new(), dismissed: Some(reason.to_owned()), ..journal }
}

/// The stages of a run whose runner was killed, in which steps may have finished without being recorded.
pub fn uncertain_stages(journal: &StagesData) -> Vec<&str> {
    let is_open = |stage: &&StageRecord| [StageState::Pending, StageState::Running].contains(&stage.state);
    let open = journal.stages.iter().filter(is_open).filter(|stage| stage.kind == StageKind::Run);
    open.filter(|_| journal.state == RunState::Running).map(|stage| stage.name.as_str()).collect()
}

pub(crate) fn past(journal: &StagesData) -> Vec<Past> {
    let mut steps: HashMap<_, Vec<_>> = HashMap::new();
    journal.steps.iter().for_each(|step| steps.entry(&step.stage).or_default().push(step.clone()));
    let past = |stage: &StageRecord| Past {
        succeeded: stage.state == StageState::Succeeded,
        steps: steps.remove(&stage.name).unwrap_or_default(),
    };
    journal.stages.iter().map(past).collect()
}

pub(crate) fn write_into(journal: &mut StagesData, progress: &[Progress]) {
    for (record, progress) in journal.stages.iter_mut().zip(progress) {
        record.state = progress.state;
        record.problem = progress.problem.clone();
        record.lacks_undo = false;
    }
    journal.steps = progress.iter().flat_map(|stage| stage.steps.clone()).collect();
}

pub fn outcome(journal: &StagesData, run: &Name, [started, finished]: [Timestamp; 2]) -> Outcome {
    let subject = |stage: &StageRecord| format!("stage/{}/{}", journal.plan, stage.name);
    let again = format!("run the same command again with `--run-id {run}`");
    let skipped: Vec<_> = journal
        .stages
        .iter()
        .filter(|stage| stage.state == StageState::Skipped)
        .map(|stage| stage.name.as_str())
        .collect();
    let held_back =
        if skipped.is_empty() { String::new() } else { format!(". Not started: {}", some_of(&skipped)) };
    let of_stage = |stage: &StageRecord| match &stage.problem {
        Some(problem) => {
            let code = if problem.past_deadline { "stages.deadline" } else { "stages.failed" };
            let remedy =
                format!("Fix the error in the runner's log, then {again}. Finished steps are not repeated.");
            Some(Finding::new(
                code,
                Severity::Fail,
                subject(stage),
                format!("{}{held_back}", problem.message),
                remedy,
            ))
        }
        None if stage.lacks_undo => {
            let message = format!("{} has no `undo`, so what it did was not undone", stage.name);
            let remedy = "Undo it by hand, if it changed anything.";
            Some(Finding::new("stages.no-undo", Severity::Warn, subject(stage), message, remedy))
        }
        None => (stage.state == StageState::Waiting).then(|| {
            let remedy = format!("To continue, {again} and `--approve {}`.", stage.name);
            Finding::new(
                "stages.approval",
                Severity::Info,
                subject(stage),
                format!("{} is waiting for approval", stage.name),
                remedy,
            )
        }),
    };
    let whole = format!("plan/{}", journal.plan);
    let mut findings: Vec<_> = journal.stages.iter().filter_map(of_stage).collect();
    findings.extend(
        match journal.state {
            RunState::Running | RunState::Undoing => Some((Severity::Info, "is in progress")),
            RunState::Stopped => Some((Severity::Unknown, "was stopped before it finished")),
            _ => None,
        }
        .map(|(severity, how)| {
            Finding::new(
                "stages.unfinished",
                severity,
                &whole,
                format!("The run {run} {how}"),
                format!("If the runner is no longer running, {again}."),
            )
        }),
    );
    if let Some(reason) = &journal.dismissed {
        let message = format!("The run {run} was dismissed: {reason}");
        findings = vec![Finding::new("stages.dismissed", Severity::Info, &whole, message, "")];
    }

    let ended = journal
        .stages
        .iter()
        .filter(|stage| [StageState::Succeeded, StageState::Undone].contains(&stage.state));
    let measured = match journal.is_over() {
        true => vec![format!("stage/{}/*", journal.plan)],
        false => ended.map(subject).collect(),
    };
    Outcome {
        job: JOB,
        started,
        finished,
        scope: Scope { sources: vec!["plan".to_owned()], ..Scope::default() },
        measured: [vec![whole], measured].concat(),
        findings,
        data: serde_json::json!(journal),
        judged: Vec::new(),
        skipped: Vec::new(),
        trouble: None,
    }
}

pub fn short_hash(text: &str) -> String {
    Sha256::digest(text)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}
