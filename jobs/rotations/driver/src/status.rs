//! A record as a result, with the next command to run.

use jiff::Timestamp;
use keelwatch_results::{
    Finding, Outcome, Scope, Severity,
    rotation::{HostStatus, JOB, RotationData, RotationState},
    text::count,
};

use crate::{CLUSTER, Kind, Record};

const MAX_NAMED: usize = 50;

pub fn outcome<K: Kind>(record: Option<&Record<K>>, now: Timestamp) -> Outcome {
    let Some(record) = record else { return envelope(&RotationData::default(), Vec::new(), now) };
    envelope(&data(record), progress(record).into_iter().chain(blocked(&record.blockers)).collect(), now)
}

/// The result of a rotation that failed its first stage, which leaves no record.
pub(crate) fn not_started(cause: &str, now: Timestamp) -> Outcome {
    let remedy =
        "Fix the error above, then run the same command again. `--force` overrides the health checks.";
    let finding = Finding::new("rotation.preflight", Severity::Fail, CLUSTER, cause, remedy);
    envelope(&RotationData::default(), vec![finding], now)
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

fn progress<K: Kind>(record: &Record<K>) -> Option<Finding> {
    let Record { id, done, .. } = record;
    // A complete rotation can still have failed, if its keys could not be deleted.
    let next = record.next_stage().map(|stage| stage.name).or(record.failure.as_ref().map(|_| *done))?;
    let command = match record.rollback {
        true => "keelwatch rotate rollback".to_owned(),
        false => format!("keelwatch rotate run --id {id}"),
    };
    let (code, severity, message, remedy) = if record.state == RotationState::Aborted {
        (
            "rotation.aborted",
            Severity::Warn,
            format!("The rotation {id} was aborted after {done}"),
            format!(
                "Both keys are kept. Continue with `{command} --until {next}`, start a rotation with a new --id, or run `keelwatch rotate rollback`."
            ),
        )
    } else if let Some(failure) = &record.failure {
        (
            "rotation.failed",
            Severity::Fail,
            failure.clone(),
            format!("Fix the error above, then run `{command}` again with the same flags."),
        )
    } else {
        let number = K::STAGES.iter().filter(|stage| stage.name <= *done).count();
        (
            "rotation.unfinished",
            Severity::Info,
            format!("The rotation {id} has finished stage {number} of {}, {done}", K::STAGES.len()),
            format!("Next, unless it is still running: `{command} --until {next}`"),
        )
    };
    Some(Finding::new(code, severity, CLUSTER, message, remedy))
}

pub fn blocked(blockers: &[String]) -> Option<Finding> {
    let message = format!("keelwatch cannot restart these pods: {}", listed(blockers));
    let remedy = "Delete them, wait for them to finish, or exclude them with `--exclude-namespace` or `--exclude-label`. \
        Until then, the stage after the restarts will not begin.";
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
