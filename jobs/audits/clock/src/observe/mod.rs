//! Reading the clocks. This is the audit's only I/O, and it decides nothing.

mod agents;
mod dates;
mod leases;
mod linkerd;
mod objects;
pub mod sntp;

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use keelwatch_kube::{Cluster, Error as ApiError};
use keelwatch_node_jobs::Fleet;
use keelwatch_results::text;
use tokio::time::Instant;

use self::{dates::Prober, leases::LeaseLog};
use crate::{
    Options,
    bounds::{MILLISECOND, Micros, micros},
    estimate::apiserver,
    observation::{Node, NtpAnswer, Observation},
};

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} at {address}: {cause}{hint}")]
pub struct Error {
    action: &'static str,
    address: String,
    cause: ApiError,
    hint: String,
}

/// The auditor's wall clock at the start, advanced by the monotonic clock so that it never steps.
struct Timeline {
    start: Instant,
    start_time: Micros,
}

impl Timeline {
    fn start() -> Self {
        Self { start: Instant::now(), start_time: Timestamp::now().as_microsecond() }
    }

    fn at(&self, instant: Instant) -> Micros {
        self.start_time + micros(instant - self.start)
    }

    fn now(&self) -> Micros {
        self.at(Instant::now())
    }
}

pub async fn observe(
    cluster: &Cluster,
    fleet: Option<&Fleet>,
    options: &Options,
    progress: &dyn Fn(&str),
) -> Result<Observation, Error> {
    let timeline = Timeline::start();
    let (observed, ntp) = tokio::join!(
        observe_cluster(cluster, fleet, options, &timeline, progress),
        ask_ntp(options, &timeline)
    );
    let finished = timeline.now();
    let auditor_step = Timestamp::now().as_microsecond() - finished;
    Ok(Observation { started: timeline.start_time, finished, auditor_step, ntp, ..observed? })
}

async fn observe_cluster(
    cluster: &Cluster,
    fleet: Option<&Fleet>,
    options: &Options,
    timeline: &Timeline,
    progress: &dyn Fn(&str),
) -> Result<Observation, Error> {
    progress("Listing nodes");
    let objects = match cluster.nodes(options.node_selector.as_deref()).await {
        Ok(nodes) => nodes,
        Err(ApiError::CertificateDates(_)) => return observe_from_outside(cluster, timeline).await,
        Err(cause) => return Err(explain_refusal(cluster, options, timeline, cause).await),
    };
    let by_agents = async {
        match fleet {
            Some(fleet) => agents::measure(fleet, &objects, progress).await,
            None => Ok(HashMap::new()),
        }
    };
    let nodes = objects.iter().map(Node::from).collect();
    let (seen, by_agents) =
        tokio::join!(observe_leases(cluster, nodes, options, timeline, progress), by_agents);
    let mut seen = seen?;
    match by_agents {
        Ok(offsets) => {
            seen.nodes.iter_mut().for_each(|node| node.by_agent = offsets.get(&node.name).copied())
        }
        Err(reason) => seen.notes.push(format!("Agents could not be used: {reason}")),
    }
    Ok(seen)
}

async fn observe_leases(
    cluster: &Cluster,
    nodes: Vec<Node>,
    options: &Options,
    timeline: &Timeline,
    progress: &dyn Fn(&str),
) -> Result<Observation, Error> {
    let mut seen = Observation { nodes_listed: timeline.now(), ..Default::default() };

    let mut prober = Prober::new(cluster, timeline);
    let (leases, allowance, ()) = tokio::join!(
        LeaseLog::list(cluster, timeline),
        linkerd::allowance(cluster, &options.linkerd_namespace),
        prober.probe_briefly(),
    );
    match allowance {
        Ok(allowance) => seen.linkerd_allowance = allowance,
        Err(reason) => seen.notes.push(format!("Linkerd's clock skew allowance was not checked: {reason}")),
    }
    seen.nodes = match leases {
        Ok(mut leases) => {
            if let Some(time) = options.watch_time {
                progress(&format!(
                    "Watching the Lease renewals of {} for {} s",
                    text::count(nodes.len(), "node"),
                    time.as_secs()
                ));
                watch(&mut leases, &mut prober, time, &mut seen).await;
            }
            leases.attach_to(nodes, options.node_selector.is_none())
        }
        Err(cause) if matches!(cause, ApiError::Forbidden(_)) || cause.is_status(404) => {
            seen.notes.push(format!("Leases could not be read, so heartbeats were used: {cause}"));
            nodes
        }
        Err(cause) => return Err(Error::new("list Leases", cluster, cause)),
    };
    seen.nodes.sort_by(|a, b| a.name.cmp(&b.name));
    seen.probes = prober.into_probes();
    Ok(seen)
}

async fn watch(leases: &mut LeaseLog<'_>, prober: &mut Prober<'_>, time: Duration, seen: &mut Observation) {
    let until = Instant::now() + time;
    let (watched, ()) = tokio::join!(leases.watch_until(until), prober.bisect_until(until));
    match watched {
        // No node can renew while the API server is down, so missing renewals count only if it always
        // answered.
        Ok(()) if prober.was_always_answered() => seen.watched_for = micros(time),
        Ok(()) => seen.notes.push("The API server did not answer for part of the audit.".to_owned()),
        Err(cause) => seen.notes.push(format!("Leases could not be watched to the end: {cause}")),
    }
}

/// When TLS fails, only the certificate and the `Date` header can be read, because they need no credentials.
async fn observe_from_outside(cluster: &Cluster, timeline: &Timeline) -> Result<Observation, Error> {
    let failed = |cause| {
        Error::new(
            "check the API server's certificate, which this machine's clock says is expired or not yet \
             valid,",
            cluster,
            cause,
        )
    };
    let certificate = cluster.served_certificate().await.map_err(failed)?;
    let anonymous = cluster.anonymous().await.map_err(failed)?;
    let mut prober = Prober::new(&anonymous, timeline);
    prober.probe_briefly().await;
    Ok(Observation { certificate: Some(certificate), probes: prober.into_probes(), ..Default::default() })
}

/// An API server with a wrong clock refuses valid credentials, so after a 401 this checks its `Date` header.
async fn explain_refusal(
    cluster: &Cluster,
    options: &Options,
    timeline: &Timeline,
    cause: ApiError,
) -> Error {
    let mut error = Error::new("list nodes", cluster, cause);
    if matches!(error.cause, ApiError::Unauthorized) {
        let mut prober = Prober::new(cluster, timeline);
        prober.probe_briefly().await;
        let api = apiserver::estimate(&Observation { probes: prober.into_probes(), ..Default::default() });
        if let Some(api) = api.filter(|api| api.offset.at_least() > micros(options.max_skew)) {
            let offset = text::offset(api.offset.middle() / MILLISECOND);
            error.hint = format!(". Its clock is {offset} from this machine's, which may be the cause");
        }
    }
    error
}

async fn ask_ntp(options: &Options, timeline: &Timeline) -> Option<NtpAnswer> {
    let server = options.ntp.as_ref()?;
    Some(NtpAnswer { server: server.to_string(), offset: sntp::query(server, || timeline.now()).await })
}

impl Error {
    fn new(action: &'static str, cluster: &Cluster, cause: ApiError) -> Self {
        Self { action, address: cluster.address(), cause, hint: String::new() }
    }
}
