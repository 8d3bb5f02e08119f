//! Builds the task for an edge, and evaluates its result. It does no I/O.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use keelwatch_agent::protocol::{Mark, ProbeFailure, ProbeResult, Reading, Task};
use keelwatch_results::{
    network::{Check, ErrorClass},
    text,
};

use crate::{
    Options,
    model::{EdgeRef, End, HostId, Sweep},
    site::SiteAgent,
    tally::{Grade, Try},
};

pub const DATAGRAMS_PER_TRY: u8 = 5;

pub struct Probes<'a> {
    pub sweep: &'a Sweep,
    pub members: &'a BTreeMap<End, SiteAgent>,
    pub options: &'a Options,
}

pub fn mark(salt: u32, job: usize, src: HostId) -> Mark {
    u64::from(salt.wrapping_mul(1 << 10).wrapping_add(job as u32)) << 32 | u64::from(src)
}

impl Probes<'_> {
    pub fn task(&self, at: EdgeRef, salt: u32) -> Task {
        let (job, edge) = self.sweep.edge(at);
        let Some((peer, to)) = self.peer(at) else {
            return job
                .target(edge)
                .and_then(|target| target.task.clone())
                .expect("the plan gives every endpoint a task");
        };
        let mark = mark(salt, at.0, edge.src);
        match (job.check, job.mesh().and_then(|mesh| mesh.port)) {
            (Check::Udp, _) => Task::Udp { to, mark, count: DATAGRAMS_PER_TRY.into() },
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

    pub fn judge(&self, at: EdgeRef, ProbeResult { failure, latency_us, reading }: ProbeResult) -> Try {
        let (job, edge) = self.sweep.edge(at);
        let limit = self.latency_limit(job.check);
        let tried = match (failure, reading, latency_us) {
            (Some(ProbeFailure { class: ErrorClass::NoSuchName, detail }), ..)
                if job.target(edge).is_some_and(|target| target.discovered) =>
            {
                let detail = format!("{detail} here; give the API server's address with --api-server");
                Try::graded(Grade::CouldNotRun, ErrorClass::CouldNotRun, detail)
            }
            (Some(ProbeFailure { class, detail }), ..) => {
                let grade = if class == ErrorClass::CouldNotRun { Grade::CouldNotRun } else { Grade::Failed };
                let lost_datagrams = if job.check == Check::Udp { DATAGRAMS_PER_TRY } else { 0 };
                Try {
                    lost_datagrams,
                    ..Try::graded(grade, class, text::clipped(&text::printable(&detail), 200))
                }
            }
            (_, Some(Reading::Datagrams(echoed)), _) if echoed < DATAGRAMS_PER_TRY.into() => {
                let (grade, detail) = match echoed {
                    0 => (Grade::Failed, "no datagram was echoed"),
                    _ => (Grade::Lossy, "some datagrams were lost"),
                };
                Try {
                    lost_datagrams: DATAGRAMS_PER_TRY - echoed as u8,
                    ..Try::graded(grade, ErrorClass::Loss, detail)
                }
            }
            (_, Some(Reading::Attempts(2..)), _) => Try::graded(
                Grade::Retried,
                ErrorClass::Retried,
                "a query was answered only when it was sent again",
            ),
            (_, Some(Reading::SynRetried), _) => {
                Try::graded(Grade::Retried, ErrorClass::Retried, "the connection needed a retry of its SYN")
            }
            (.., Some(us)) if u128::from(us) > limit.as_micros() => {
                let limit = text::duration(limit.as_millis() as i64);
                Try::graded(Grade::Slow, ErrorClass::Slow, format!("it took longer than {limit}"))
            }
            _ => Try::clean(None),
        };
        Try { latency_us, ..tried }
    }

    pub fn latency_limit(&self, check: Check) -> Duration {
        self.options.max_latency * round_trips(check)
    }

    fn peer(&self, at: EdgeRef) -> Option<(&SiteAgent, SocketAddr)> {
        let (job, edge) = self.sweep.edge(at);
        let mesh = job.mesh()?;
        let member = self.members.get(&(edge.dest, mesh.network))?;
        Some((member, member.address(mesh.family)?))
    }
}

/// How many times the limit on latency a check may take.
fn round_trips(check: Check) -> u32 {
    match check {
        Check::Tcp | Check::Udp | Check::Ping => 1,
        // A search asks for several names, and one may go upstream.
        Check::Dns => 2,
        // The TCP and TLS handshakes, the request, and the server's own time.
        Check::Https => 4,
    }
}
