//! A record as a result, with what people must do at that point.

use jiff::Timestamp;
use keelwatch_results::{
    Finding, Outcome, Scope, Severity,
    rotation::{HostStatus, JOB, RotationData, Stage},
    text::count,
};

use crate::{Record, record::ABORTED};

pub const SUBJECT: &str = "cluster";
pub const BACKUP_ADVICE: &str =
    "Keep a backup of /etc/kubernetes from each control-plane host, and a snapshot of etcd, off the hosts.";
const NAMED: usize = 50;

const TAKE_THE_BUNDLE: &str = "Before hosts-update-certs, give the bundle to every client outside the cluster: people's kubeconfigs, \
    the pipeline, and whatever deploys from another cluster. One that trusts only the old CA fails from that stage on.";
const WHAT_WILL_STOP: &str = "At hosts-trust-new-ca, every client certificate from the old CA stops working: copies of admin.conf, \
    such as ~/.kube/config, and those issued to people and pipelines. Tokens, ServiceAccounts and OIDC go on working.";
const HOW_TO_REISSUE: &str = "To replace them in time, run `--until hosts-update-certs`. Then copy /etc/kubernetes/admin.conf from \
    a control-plane host, and issue the others with a CertificateSigningRequest for kubernetes.io/kube-apiserver-client.";
const AFTERWARDS: &str = "Client certificates from the old CA no longer work. Issue new ones with `kubeadm kubeconfig user`. \
    Saved join commands are stale: `kubeadm token create --print-join-command` gives a new one.";

/// `refusal` is why a rotation could not start, which no record holds.
pub fn outcome(record: Option<&Record>, refusal: Option<&str>, now: Timestamp) -> Outcome {
    let remedy = "Mend the cause and run the same command again. `--force` overrides these checks.";
    let preflight =
        refusal.map(|cause| Finding::new("rotation.preflight", Severity::Fail, SUBJECT, cause, remedy));
    let none = || RotationData { state: "none".to_owned(), ..RotationData::default() };
    envelope(
        &record.map_or_else(none, data),
        preflight.into_iter().chain(record.into_iter().flat_map(findings)).collect(),
        now,
    )
}

pub fn envelope(data: &RotationData, findings: Vec<Finding>, now: Timestamp) -> Outcome {
    Outcome {
        job: JOB,
        started: now,
        finished: now,
        scope: Scope { sources: vec!["record".to_owned()], ..Scope::default() },
        measured: vec![SUBJECT.to_owned()],
        findings,
        data: serde_json::json!(data),
        trouble: None,
    }
}

pub fn data(record: &Record) -> RotationData {
    let to = Some(&record.to).filter(|_| record.done >= Stage::NewCa);
    let hosts = record.hosts.iter().map(|(name, host)| HostStatus {
        name: name.clone(),
        role: host.role,
        state: host.state.clone(),
        effective_id: host.effective_id.clone(),
        target_id: to.map(|to| to.id()),
    });
    let advice: &[&str] = match record.done {
        Stage::Start | Stage::NewCa | Stage::HostsTrustBothCas => &[],
        Stage::PodsTrustBothCas => &[TAKE_THE_BUNDLE, WHAT_WILL_STOP, HOW_TO_REISSUE],
        Stage::HostsUpdateCerts => &[WHAT_WILL_STOP, HOW_TO_REISSUE],
        _ => &[AFTERWARDS],
    };
    let bundle = if record.done >= Stage::HostsTrustNewCa { record.to.to_pem() } else { record.cas.to_pem() };
    RotationData {
        id: Some(record.id.clone()),
        state: record.state.clone(),
        done: Some(record.done),
        rollback: record.rollback,
        from_id: Some(record.from.id()),
        to_id: to.map(|to| to.id()),
        from_sha256: Some(record.from.sha256.clone()),
        to_sha256: to.map(|to| to.sha256.clone()),
        hosts: hosts.collect(),
        steps: record.steps.clone(),
        bundle: to.map(|_| bundle),
        advice: advice.iter().map(|text| (*text).to_owned()).chain(record.notes.clone()).collect(),
        plan: None,
    }
}

fn findings(record: &Record) -> Vec<Finding> {
    let Record { id, state, done, .. } = record;
    let command = if record.rollback { "rollback".to_owned() } else { format!("run --id {id}") };
    let standing = match &record.failure {
        _ if record.is_complete() => None,
        _ if state == ABORTED => {
            let remedy =
                "Both keys are kept. Go on with it, start a new one, or run `keelwatch rotate rollback`.";
            Some(Finding::new(
                "rotation.aborted",
                Severity::Warn,
                SUBJECT,
                format!("The rotation {id} was aborted after {done}"),
                remedy,
            ))
        }
        Some(failure) => {
            let remedy =
                format!("Mend the cause, and run `keelwatch rotate {command}` again with the same flags.");
            Some(Finding::new("rotation.failed", Severity::Fail, SUBJECT, failure, remedy))
        }
        None => {
            let remedy =
                format!("If no runner is at work, `keelwatch rotate {command} --until STAGE` goes on.");
            Some(Finding::new(
                "rotation.unfinished",
                Severity::Info,
                SUBJECT,
                format!("The rotation {id} has finished {done}"),
                remedy,
            ))
        }
    };
    standing.into_iter().chain(blocked(&record.blockers)).collect()
}

pub fn blocked(blockers: &[String]) -> Option<Finding> {
    let message = format!(
        "These cannot be restarted, and block the stage after each stage of pods: {}",
        listed(blockers)
    );
    let remedy =
        "Replace those pods yourself, let them finish, or pass `--exclude-namespace` or `--exclude-label`.";
    (!blockers.is_empty()).then(|| Finding::new("rotation.blocked", Severity::Warn, SUBJECT, message, remedy))
}

pub fn bundle_holders(subjects: &[String]) -> Option<String> {
    let advice = "The rotation does not change a caBundle. Add the new CA to it, reissue that server's certificate, then remove the old CA";
    (!subjects.is_empty())
        .then(|| format!("The old CA is in the caBundle of {}. {advice}.", listed(subjects)))
}

pub fn listed(names: &[String]) -> String {
    let more = (names.len() > NAMED).then(|| format!(", and {}", count(names.len() - NAMED, "other")));
    names[..names.len().min(NAMED)].join(", ") + &more.unwrap_or_default()
}
