//! Joins the verdicts of all environments into one result.

use std::collections::{BTreeSet, HashSet};

use jiff::Timestamp;
use keelwatch_manifests::{Environment, findings_of_all};
use keelwatch_results::{
    Judged, Outcome, Scope,
    mesh::{JOB, MeshData, MeshWorkload},
};

use crate::{
    Options,
    objects::{ObjectLocation, Objects},
    verdict,
};

const WORKLOAD: &str = "workload";
const IDENTITY: &str = "identity certificate";

pub fn of(environments: &[Environment<Objects>], options: &Options, now: Timestamp) -> Outcome {
    let mut data = MeshData::default();
    let mut findings = Vec::new();
    let mut skipped = BTreeSet::new();
    let mut certificates = BTreeSet::new();
    let mut listed = HashSet::new();
    for Environment { name, objects } in environments {
        let verdict = verdict::decide(objects, options, now);
        findings.push((name.as_deref(), verdict.findings));
        skipped.extend(verdict.skipped);
        certificates.extend(verdict.certificates);
        data.linkerd_version = data.linkerd_version.or(verdict.data.linkerd_version);
        data.notes.extend(
            verdict.data.notes.into_iter().filter(|note| !data.notes.contains(note)).collect::<Vec<_>>(),
        );
        for workload in verdict.data.workloads {
            // A file that environments share is listed once, unless they treat it differently.
            let mut is_new = || {
                listed
                    .insert((identity(&objects.workloads[&workload.subject].place), workload.reason.clone()))
            };
            if name.is_none() || is_new() {
                data.workloads.push(MeshWorkload { environment: name.clone(), ..workload });
            }
        }
    }
    let all = || environments.iter().map(|environment| &environment.objects);
    let is_live = all().any(|objects| objects.is_live);
    let subjects = data.workloads.iter().filter(|_| !is_live).map(|workload| workload.subject.clone());
    let judged = vec![
        Judged::new(WORKLOAD, data.workloads.len()),
        Judged::new(
            "Service",
            count(all().flat_map(|it| it.services.values().map(|service| &service.place))),
        ),
        Judged::new("Namespace", count(all().flat_map(|it| it.namespaces.values().map(|(_, place)| place)))),
        Judged::new(IDENTITY, certificates.len()),
    ];
    Outcome {
        job: JOB,
        started: now,
        finished: now,
        scope: scope(if is_live { "api" } else { Scope::FILES }, options),
        measured: all()
            .flat_map(|objects| objects.measured.clone())
            .chain(BTreeSet::from_iter(subjects))
            .collect(),
        judged,
        skipped: skipped.into_iter().collect(),
        findings: findings_of_all(findings),
        data: serde_json::json!(data),
        trouble: None,
    }
}

/// Namespaces and Services are only context.
pub fn has_judged_nothing(outcome: &Outcome) -> bool {
    outcome.judged.iter().all(|it| it.count == 0 || ![WORKLOAD, IDENTITY].contains(&it.kind.as_str()))
}

fn scope(source: &str, options: &Options) -> Scope {
    let policies = [
        ("monitoring-policy", options.keep_monitoring_out),
        ("outbound-443-policy", options.skip_outbound_443),
    ];
    let sources =
        [source].into_iter().chain(policies.into_iter().filter(|(_, is_on)| *is_on).map(|(name, _)| name));
    Scope { sources: sources.map(str::to_owned).collect(), at: options.at, ..Scope::default() }
}

fn identity(place: &ObjectLocation) -> (&str, usize) {
    (&place.subject, place.unit)
}

fn count<'a>(places: impl Iterator<Item = &'a ObjectLocation>) -> usize {
    places.map(identity).collect::<HashSet<_>>().len()
}
