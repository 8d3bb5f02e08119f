//! Builds the task for an edge, and evaluates its result. It does no I/O.

use std::{collections::BTreeMap, net::SocketAddr};

use keelwatch_agent::protocol::{Mark, ProbeFailure, ProbeResult, Reading, Task};
use keelwatch_results::{
    network::{Check, ErrorClass},
    text,
};

use crate::{
    Options,
    model::{EdgeRef, End, HostId, Sweep},
    site::SiteAgent,
    tally::TryResult,
};

/// The first try is cheap, because every pair gets one. A retry sends enough datagrams to distinguish loss
/// from chance.
const FIRST_DATAGRAMS: u16 = 5;
const FIRST_DATAGRAMS_IF_SMALL: u16 = 50;
const SMALL_SWEEP_HOSTS: usize = 30;
const RETRY_DATAGRAMS: u16 = 100;
const MAX_LOSS_PERCENT: u32 = 4;

pub struct Probes<'a> {
    pub sweep: &'a Sweep,
    pub members: &'a BTreeMap<End, SiteAgent>,
    pub options: &'a Options,
}

pub fn mark(salt: u32, job: usize, src: HostId) -> Mark {
    u64::from(salt.wrapping_mul(1 << 10).wrapping_add(job as u32)) << 32 | u64::from(src)
}

impl Probes<'_> {
    pub fn task(&self, at: EdgeRef, salt: u32, is_retry: bool) -> Task {
        let (job, edge) = self.sweep.edge(at);
        let Some((peer, to)) = self.peer(at) else {
            return job
                .target(edge)
                .and_then(|target| target.task.clone())
                .expect("the plan gives every endpoint a task");
        };
        let mark = mark(salt, at.0, edge.src);
        match (job.check, job.mesh().and_then(|mesh| mesh.port)) {
            (Check::Udp, _) => Task::Udp { to, mark, count: self.datagrams(is_retry) },
            (Check::Ping, _) => Task::Ping { to: to.ip() },
            (_, Some(port)) => Task::Connect { host: to.ip().to_string(), port },
            (_, None) => Task::Peer { to, name: Some(peer.name.clone()), mark },
        }
    }

    pub fn bracket(&self, at: EdgeRef, class: ErrorClass) -> Option<Task> {
        let is_stall = matches!(class, ErrorClass::UploadStalled | ErrorClass::DownloadStalled);
        let (_, to) = self.peer(at).filter(|_| is_stall)?;
        Some(Task::Bracket {
            to,
            mark: mark(0, at.0, self.sweep.edge(at).1.src),
            upload: class == ErrorClass::UploadStalled,
        })
    }

    pub fn judge(&self, at: EdgeRef, outcome: ProbeResult, is_retry: bool) -> TryResult {
        let (job, edge) = self.sweep.edge(at);
        let sent = u32::from(self.datagrams(is_retry));
        let limit_us = self.options.max_latency.as_micros();
        match outcome {
            ProbeResult { failure: Some(ProbeFailure { class: ErrorClass::NoSuchName, detail }), .. }
                if job.target(edge).is_some_and(|target| target.discovered) =>
            {
                Err(ProbeFailure::new(
                    ErrorClass::CouldNotRun,
                    format!("{detail} here; give the API server's address with --api-server"),
                ))
            }
            ProbeResult { failure: Some(failure), .. } => Err(ProbeFailure::new(
                failure.class,
                text::printable(&failure.detail).chars().take(200).collect::<String>(),
            )),
            ProbeResult { reading: Some(Reading::Datagrams(echoed)), .. }
                if sent.saturating_sub(echoed.into()) * 100 > sent * MAX_LOSS_PERCENT =>
            {
                Err(ProbeFailure::new(
                    ErrorClass::Loss,
                    format!("{} of {sent} datagrams were lost", sent - u32::from(echoed)),
                ))
            }
            ProbeResult { reading: Some(Reading::Attempts(attempts @ 2..)), .. } => {
                Err(ProbeFailure::new(ErrorClass::Retried, format!("a query needed {attempts} attempts")))
            }
            ProbeResult { latency_us: Some(us), .. }
                if job.check == Check::Tcp && job.mesh().is_some() && u128::from(us) > limit_us =>
            {
                Err(ProbeFailure::new(ErrorClass::Slow, format!("connecting took {}", text::latency(us))))
            }
            ProbeResult { latency_us, .. } => Ok(latency_us),
        }
    }

    fn peer(&self, at: EdgeRef) -> Option<(&SiteAgent, SocketAddr)> {
        let (job, edge) = self.sweep.edge(at);
        let mesh = job.mesh()?;
        let member = self.members.get(&(edge.dest, mesh.network))?;
        Some((member, member.address(mesh.family)?))
    }

    fn datagrams(&self, is_retry: bool) -> u16 {
        match is_retry {
            true => RETRY_DATAGRAMS,
            false if self.sweep.hosts.len() <= SMALL_SWEEP_HOSTS => FIRST_DATAGRAMS_IF_SMALL,
            false => FIRST_DATAGRAMS,
        }
    }
}
