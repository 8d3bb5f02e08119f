//! A record as a result, with the next command to run.

use jiff::{SignedDuration, Timestamp};
use keelwatch_results::{
    Finding, Outcome, Scope, Severity,
    rotation::{Activity, HostStatus, JOB, RotationData, RotationProgress, RotationState, StageLeft},
    text::{count, time},
};

use crate::{CLUSTER, Kind, Record, Targets, store::UNNAMED_KIND};

const MAX_NAMED: usize = 50;
/// Upgrades and renewals are unsafe during a rotation, so a long pause is a risk of its own.
const LONG_PAUSE: SignedDuration = SignedDuration::from_hours(7 * 24);

/// `runner_is_alive` is `None` if the Lease could not be read.
pub fn outcome<K: Kind>(
    record: Option<&Record<K>>,
    runner_is_alive: Option<bool>,
    now: Timestamp,
) -> Outcome {
    let Some(record) = record else { return envelope(&RotationData::default(), Vec::new(), now) };
    let progress = progress(record, runner_is_alive);
    let findings = unfinished(record, &progress, now).into_iter().chain(blocked(&record.blockers)).collect();
    envelope(&RotationData { progress: Some(progress), ..data(record) }, findings, now)
}

/// The result of a rotation that failed its first stage, which leaves no record.
pub(crate) fn not_started<K: Kind>(cause: &str, now: Timestamp) -> Outcome {
    let remedy =
        "Fix the error above, then run the same command again. `--force` overrides the health checks.";
    let finding = Finding::new("rotation.preflight", Severity::Fail, CLUSTER, cause, remedy);
    envelope(&RotationData { kind: Some(K::NAME.to_owned()), ..RotationData::default() }, vec![finding], now)
}

pub fn envelope(data: &RotationData, findings: Vec<Finding>, now: Timestamp) -> Outcome {
    Outcome {
        job: JOB,
        started: now,
        finished: now,
        scope: Scope { sources: vec!["record".to_owned()], ..Scope::default() },
        measured: vec![CLUSTER.to_owned()],
        findings,
        data: serde_json::json!(data),
        judged: Vec::new(),
        skipped: Vec::new(),
        trouble: None,
    }
}

pub fn data<K: Kind>(record: &Record<K>) -> RotationData {
    let hosts = record.hosts.iter().map(|(name, host)| HostStatus {
        name: name.clone(),
        role: host.role,
        state: host.state.clone(),
        effective_id: host.effective_id.clone(),
        target_id: None,
    });
    let stage_names: Vec<_> = K::STAGES.iter().map(|stage| stage.name.to_string()).collect();
    let mut steps = record.steps.clone();
    steps.sort_by_key(|step| stage_names.iter().position(|name| *name == step.stage));
    let mut data = RotationData {
        kind: Some(K::NAME.to_owned()),
        id: Some(record.id.clone()),
        state: record.state.clone(),
        done: Some(record.done.to_string()),
        rollback: record.rollback,
        hosts: hosts.collect(),
        steps,
        ..RotationData::default()
    };
    K::describe(record, &mut data);
    data.advice.extend(record.notes.clone());
    data
}

fn progress<K: Kind>(record: &Record<K>, runner_is_alive: Option<bool>) -> RotationProgress {
    let activity = match runner_is_alive {
        _ if record.state == RotationState::Aborted => Activity::Aborted,
        // A complete rotation can still have failed, if its keys could not be deleted.
        _ if record.failure.is_some() => Activity::Failed,
        _ if record.is_complete() => Activity::Completed,
        Some(true) => Activity::Running,
        Some(false) if record.is_running => Activity::Interrupted,
        None if record.is_running => Activity::Running,
        _ => Activity::Paused,
    };
    let needs_a_command = !matches!(activity, Activity::Running | Activity::Completed);
    let left = K::STAGES.iter().filter(|stage| stage.name > record.done);
    RotationProgress {
        activity,
        stages_done: K::STAGES.iter().filter(|stage| stage.name <= record.done).count(),
        stages: K::STAGES.len(),
        runner_is_alive,
        next_command: needs_a_command.then(|| next_command(record)),
        stages_left: left
            .map(|it| StageLeft { stage: it.name.to_string(), on_hosts: it.targets == Targets::Hosts })
            .collect(),
    }
}

/// It goes as far as the last runner was asked to or, if that was reached, one stage further.
fn next_command<K: Kind>(record: &Record<K>) -> String {
    let next = record.next_stage().map_or(record.done, |stage| stage.name);
    let until = record.until.map_or(next, |asked| asked.max(next)).to_string();
    let action = if record.rollback { "rollback" } else { "run" };
    let kind = Some(K::NAME).filter(|kind| *kind != UNNAMED_KIND);
    let words = ["keelwatch", "rotate", action].into_iter().chain(kind);
    let words =
        words.chain(["--id", &record.id, "--until", &until]).chain(record.flags.iter().map(String::as_str));
    Vec::from_iter(words.flat_map(shlex::try_quote)).join(" ")
}

fn unfinished<K: Kind>(record: &Record<K>, progress: &RotationProgress, now: Timestamp) -> Option<Finding> {
    let Record { id, done, .. } = record;
    let command = next_command(record);
    let after = format!("after stage {} of {}, {done}", progress.stages_done, progress.stages);
    let last_step = record.steps.iter().map(|step| step.finished.unwrap_or(step.started)).max();
    let (code, severity, message, remedy) = match progress.activity {
        Activity::Completed => return None,
        Activity::Aborted => (
            "rotation.aborted",
            Severity::Warn,
            format!("The rotation {id} was aborted {after}"),
            format!(
                "Both keys are kept. Continue with `{command}`, start a rotation with a new --id, or run `keelwatch rotate rollback`."
            ),
        ),
        Activity::Failed => (
            "rotation.failed",
            Severity::Fail,
            record.failure.clone().unwrap_or_default(),
            format!("Fix the error above, then run `{command}`"),
        ),
        Activity::Interrupted => (
            "rotation.unfinished",
            Severity::Warn,
            format!("The rotation {id} was interrupted {after}, and no runner is alive"),
            format!("Next: `{command}`"),
        ),
        Activity::Running if progress.runner_is_alive.is_none() => (
            "rotation.unfinished",
            Severity::Unknown,
            format!(
                "The rotation {id} was running {after}, but its Lease cannot be read to see whether it still is"
            ),
            format!("If its runner has stopped, run `{command}`"),
        ),
        Activity::Running => (
            "rotation.unfinished",
            Severity::Info,
            format!("The rotation {id} is running, {after}"),
            "Wait for it, or stop it with `keelwatch rotate abort`.".to_owned(),
        ),
        Activity::Paused => (
            "rotation.unfinished",
            if last_step.is_some_and(|at| now.duration_since(at) >= LONG_PAUSE) {
                Severity::Warn
            } else {
                Severity::Info
            },
            format!(
                "The rotation {id} is paused {after}{}",
                last_step.map_or(String::new(), |at| format!(", since {}", time(at)))
            ),
            format!("Next: `{command}`"),
        ),
    };
    Some(Finding::new(code, severity, CLUSTER, message, remedy))
}

pub fn blocked(blockers: &[String]) -> Option<Finding> {
    let message =
        format!("When it last looked, keelwatch could not restart or update these: {}", listed(blockers));
    let remedy = "Fix each one, or exclude it with `--exclude`, `--exclude-namespace` or `--exclude-label`. \
        Until then, the stage that would break it will not begin.";
    (!blockers.is_empty()).then(|| Finding::new("rotation.blocked", Severity::Warn, CLUSTER, message, remedy))
}

/// The first 50 names, and how many more there are.
pub fn listed(names: &[String]) -> String {
    let (named, others) = names.split_at(names.len().min(MAX_NAMED));
    match others.len() {
        0 => named.join(", "),
        more => format!("{}, and {}", named.join(", "), count(more, "other")),
    }
}
