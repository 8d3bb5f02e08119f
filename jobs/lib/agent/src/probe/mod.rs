//! One function for each kind of probe. No probe uses a proxy, and only DNS retries.

mod dns;
mod handshake;
mod https;
mod peer;
mod ping;
mod udp;

use std::{net::SocketAddr, time::Duration};

pub use dns::Resolver;
pub use https::prepare_tls;
use keelwatch_results::network::ErrorClass;
use tokio::{
    net::{TcpSocket, TcpStream},
    time::{Instant, timeout},
};

use self::handshake::Handshake;
use crate::{
    AgentState, any_address_like,
    protocol::{ProbeFailure, ProbeResult, Reading, Task},
    starvation::time_in_run_queue,
};

pub struct Prober<'a> {
    pub shared: &'a AgentState,
    pub resolver: Resolver,
    /// The timeout for each step.
    pub timeout: Duration,
    pub reports_syn_retries: bool,
}

impl Prober<'_> {
    pub async fn run(&self, task: &Task) -> ProbeResult {
        let outcome = match task {
            Task::Peer { to, name, mark } => self.peer(*to, name.as_deref(), *mark).await,
            Task::Bracket { to, mark, upload } => Ok(self.bracket(*to, *mark, *upload).await),
            Task::Udp { to, mark, count } => self.udp(*to, *mark, *count).await,
            Task::Heard { mark } => Ok(ProbeResult::of(Reading::Datagrams(self.shared.heard.count(*mark)))),
            Task::Waited => Ok(ProbeResult {
                reading: time_in_run_queue().map(|wait| Reading::WaitedMs(wait.as_millis() as u64)),
                ..Default::default()
            }),
            Task::Time { to } => self.time(*to).await,
            Task::Ping { to } => self.ping(*to).await,
            Task::Connect { host, port } => {
                self.connect_to_host(host, *port).await.map(|(_, handshake)| self.result_of(handshake))
            }
            Task::Lookup { name, must_not_exist: true, .. } => self.lookup_missing_name(name).await,
            Task::Lookup { name, expect, server, .. } => self.lookup(name, *expect, *server).await,
            // Boxed, since TLS state would make every other probe as large.
            Task::Https(server) => Box::pin(self.https(server)).await,
            Task::Date { server, at_us } => Box::pin(self.date(server, *at_us)).await,
        };
        outcome.unwrap_or_else(|failure| ProbeResult { failure: Some(failure), ..Default::default() })
    }

    async fn connect(&self, to: SocketAddr) -> Result<(TcpStream, Handshake), ProbeFailure> {
        let socket = if to.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // Linux gives even source ports to `connect` and odd ones to `bind`. ECMP and bonds may send them along
        // different paths.
        if fastrand::bool() {
            socket.bind(any_address_like(to.ip()))?;
        }
        let started = Instant::now();
        let stream =
            self.step(ErrorClass::Timeout, "no answer to the connection", socket.connect(to)).await?;
        let handshake = Handshake::of(&stream, started.elapsed());
        stream.set_nodelay(true)?;
        Ok((stream, handshake))
    }

    fn result_of(&self, Handshake { took, was_retried }: Handshake) -> ProbeResult {
        let reading = (was_retried && self.reports_syn_retries).then_some(Reading::SynRetried);
        ProbeResult { reading, ..ProbeResult::after(took) }
    }

    /// Succeeds if any of the host's addresses works, as a normal client would.
    async fn connect_to_host(&self, host: &str, port: u16) -> Result<(TcpStream, Handshake), ProbeFailure> {
        const MAX_ADDRESSES: usize = 3;
        let addresses = match host.parse() {
            Ok(address) => vec![address],
            Err(_) => self.resolver.resolve(host, None, self.timeout).await?.addresses,
        };
        let mut first_failure = None;
        for address in addresses.into_iter().take(MAX_ADDRESSES) {
            match self.connect(SocketAddr::new(address, port)).await {
                Ok(connected) => return Ok(connected),
                Err(failure) => first_failure = first_failure.or(Some(failure)),
            }
        }
        Err(first_failure
            .unwrap_or_else(|| ProbeFailure::new(ErrorClass::NoSuchName, "the name has no address")))
    }

    /// If the step times out, it fails as `class`, with `what` as the detail.
    async fn step<T, E: Into<ProbeFailure>>(
        &self,
        class: ErrorClass,
        what: &str,
        step: impl Future<Output = Result<T, E>>,
    ) -> Result<T, ProbeFailure> {
        timeout(self.timeout, step).await.map_err(|_| ProbeFailure::new(class, what))?.map_err(Into::into)
    }
}

impl ProbeResult {
    fn after(latency: Duration) -> Self {
        Self { latency_us: Some(latency.as_micros().try_into().unwrap_or(u32::MAX)), ..Default::default() }
    }

    fn of(reading: Reading) -> Self {
        Self { reading: Some(reading), ..Default::default() }
    }
}
