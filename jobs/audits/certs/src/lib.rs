//! The certificate audit: reads the certificates in each place, then checks that they are valid and
//! consistent.
//!
//! Only `sources` does I/O. docs/certs.md explains the rules.

mod audit;
mod observation;
mod settings;
mod sources;
mod verdict;

use std::time::Duration;

use jiff::Timestamp;
use keelwatch_kube::{Cluster, Error as ApiError};
use keelwatch_manifests::Input;
use keelwatch_node_files::Distribution;
use keelwatch_node_jobs::Fleet;
use keelwatch_results::{Finding, Judged, Outcome, Scope, Severity, Skipped, certs::JOB};
pub use settings::CertsSettings;
pub use sources::{endpoints::Endpoint, hosts::answer_on_node};

use crate::observation::{CertLocation, Observation, Rank};

#[derive(Debug, Clone)]
pub struct Options {
    pub fail_within: Duration,
    pub warn_within: Duration,
    pub warn_ca_within: Duration,
    /// The time at which to check the certificates. The default is now.
    pub at: Option<Timestamp>,
    pub secrets: bool,
    /// By default it is taken from the kubelet's version.
    pub host_layout: Option<Distribution>,
    pub endpoints: Vec<Endpoint>,
    pub node_selector: Option<String>,
}

/// With a fleet, each node's files are read too. The caller must remove the fleet afterwards.
async fn audit_cluster(
    cluster: &Cluster,
    fleet: Option<&Fleet>,
    options: &Options,
    passwords: &[String],
    progress: &dyn Fn(&str),
) -> Result<Outcome, String> {
    let mut seen = Observation::default();
    progress("Reading the API server's certificates");
    let refusal = sources::access::read(cluster, &mut seen).await?;
    let reached = refusal.is_none();
    let clock =
        if reached { cluster.clone() } else { cluster.anonymous().await.map_err(|e| e.to_string())? };
    let correction = clock.clock_correction().await;
    let started = Timestamp::now() + correction;
    if reached {
        sources::api::read(cluster, options.secrets, passwords, &mut seen).await;
        sources::left_behind::read(cluster, options.secrets, &mut seen).await;
    }
    if let Some(fleet) = fleet.filter(|_| reached) {
        progress("Reading each node's certificates");
        sources::hosts::read(
            cluster,
            fleet,
            options.node_selector.as_deref(),
            options.host_layout,
            &mut seen,
        )
        .await?;
    }
    sources::endpoints::read(&options.endpoints, &mut seen).await;
    seen.skipped.extend(sources_left_out(reached, options.secrets, fleet.is_some()));
    let asked = [("api", true), ("secrets", options.secrets), ("hosts", fleet.is_some())];
    let mut outcome = conclude(seen, &asked, options, [started, Timestamp::now() + correction]);
    outcome.scope.node_selector = options.node_selector.clone().filter(|_| fleet.is_some());
    // With a server that works, a kubeconfig's expired certificate is only its owner's problem.
    let has_expired_ca =
        cluster.trusted().iter().map(|ca| ca.not_after).max().is_some_and(|end| end < started);
    let is_locked_out = |error: &ApiError| match error {
        ApiError::CertificateDates(_) => true,
        // The server's own certificate may outlast its CA, but it accepts no client from that CA.
        ApiError::Unauthorized => has_expired_ca,
        other => other.is_transient(),
    };
    if refusal.as_ref().is_some_and(is_locked_out) {
        outcome.findings = verdict::locked_out::as_one_finding(outcome.findings);
    }
    let is_explained = outcome.findings.iter().any(|finding| finding.severity == Severity::Fail);
    outcome.trouble = refusal
        .filter(|_| !is_explained)
        .map(|error| format!("the API server could not be used, and no certificate explains why: {error}"));
    Ok(outcome.unknown_if_in_trouble(
        "certs.unreadable",
        "Fix the credentials in the kubeconfig, then run the audit again.",
    ))
}

fn sources_left_out(has_reached_api: bool, with_secrets: bool, with_hosts: bool) -> Vec<Skipped> {
    if !has_reached_api {
        return vec![Skipped::all("everything in the cluster", "the API server could not be used")];
    }
    let hosts = Skipped::all("the hosts' certificate files", "--hosts is off").with_remedy(
        "The control plane's and the kubelets' own certificates are on the hosts. To read them, add `--hosts --image REF`.",
    );
    let secrets =
        Skipped::all("Secrets", "--secrets is off").with_remedy("To read Secrets, add `--secrets`.");
    [(hosts, with_hosts), (secrets, with_secrets)]
        .into_iter()
        .filter(|(_, is_on)| !is_on)
        .map(|(it, _)| it)
        .collect()
}

/// Audits files, endpoints or both, without a cluster. Also returns whether there was any sign of a certificate.
async fn audit_offline(
    files: &Input,
    options: &Options,
    passwords: &[String],
) -> Result<(Outcome, bool), String> {
    let started = Timestamp::now();
    let mut seen = sources::files::read(files, passwords)?;
    sources::endpoints::read(&options.endpoints, &mut seen).await;
    let is_empty = seen.cert_sources.is_empty();
    let is_about_an_object = |finding: &Finding| !finding.subject.starts_with("file/");
    let has_certificates =
        !is_empty || !seen.skipped.is_empty() || seen.findings.iter().any(is_about_an_object);
    seen.skipped.append(&mut seen.unrendered);
    let is_known_input = seen.objects > 0 || !seen.skipped.is_empty();
    let has_unreadable = seen.findings.iter().any(|finding| finding.code == "certs.unreadable");
    match (is_empty && seen.findings.is_empty(), is_known_input) {
        (true, false) => seen.unreadable(
            &CertLocation::new(Rank::File, "source/files"),
            "the given files contain no certificate",
        ),
        (true, true) if seen.skipped.is_empty() => {
            seen.notes.push("The manifests hold no certificate".to_owned())
        }
        _ => {}
    }
    seen.findings.extend(files.failed_build_findings("certs.unreadable"));
    let asked = [(Scope::FILES, !files.sources.is_empty())];
    let mut outcome = conclude(seen, &asked, options, [started, Timestamp::now()]);
    let cause = outcome.findings.first().map_or("", |finding| finding.message.as_str());
    outcome.trouble = (is_empty && (has_unreadable || !is_known_input))
        .then(|| format!("no certificate could be read. {cause}"));
    if is_empty && !outcome.skipped.is_empty() {
        outcome.add_nothing_judged("certs.not-covered");
    }
    Ok((outcome, has_certificates))
}

fn conclude(
    seen: Observation,
    asked: &[(&str, bool)],
    options: &Options,
    [started, finished]: [Timestamp; 2],
) -> Outcome {
    let endpoints = [("endpoints", !options.endpoints.is_empty())];
    let sources =
        asked.iter().chain(&endpoints).filter(|(_, is_on)| *is_on).map(|(name, _)| (*name).to_owned());
    let (findings, data) = verdict::decide(&seen, options, started);
    let Observation { mut measured, mut skipped, cert_sources, .. } = seen;
    skipped.extend(verdict::without_a_ca(&cert_sources));
    // This frees their memory before the JSON below is built.
    drop(cert_sources);
    measured.sort();
    measured.dedup();
    skipped.sort();
    skipped.dedup();
    Outcome {
        job: JOB,
        started,
        finished,
        scope: Scope { sources: sources.collect(), at: options.at, ..Scope::default() },
        measured,
        judged: vec![Judged::new("certificate", data.certificates.len())],
        skipped,
        findings,
        data: serde_json::json!(data),
        trouble: None,
    }
}
