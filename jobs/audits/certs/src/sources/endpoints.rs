//! Reads the certificates of any TLS server.

use std::{
    collections::BTreeSet,
    fmt,
    net::SocketAddr,
    str::FromStr,
    thread,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use keelwatch_input::host_and_port;
use keelwatch_node_files::{Entry, tls};
use keelwatch_results::Skipped;
use keelwatch_x509::{AcceptedKeys, Certificate};
use tokio::{task::spawn_blocking, time::timeout};

use crate::observation::{CertLocation, CertSource, Observation, Rank, Role, TlsSide};

/// A load balancer that picks one of three servers at random hides one from fewer than 1% of audits.
pub const HANDSHAKES: usize = 12;
const SAMPLING_TIME: Duration = Duration::from_secs(10);
const AT_ONCE: usize = 16;
/// Only a DNS lookup can take this long.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Clone)]
pub struct Endpoint {
    host: String,
    port: u16,
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = host_and_port(text, None).map(|(host, port)| Self { host, port });
        parsed.ok_or_else(|| format!("{text:?} is not HOST:PORT, such as example.com:443 or [fd00::1]:443"))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// What several handshakes with one endpoint showed.
#[derive(Default)]
struct Sample {
    chains: BTreeSet<Vec<Certificate>>,
    /// Handshakes that failed at an address which has accepted a connection.
    failures: Vec<String>,
    /// Why each of the other addresses could not be reached. This machine may have no route for their family.
    unreachable: Vec<String>,
}

pub async fn read(endpoints: &[Endpoint], seen: &mut Observation) {
    let sample_of = async |endpoint: Endpoint| {
        let sample = timeout(TIMEOUT, spawn_blocking(move || endpoint.sample())).await;
        sample.ok().and_then(Result::ok).unwrap_or(Err("the DNS lookup timed out".to_owned()))
    };
    let samples: Vec<_> =
        stream::iter(endpoints.iter().cloned().map(sample_of)).buffered(AT_ONCE).collect().await;
    for (endpoint, sample) in endpoints.iter().zip(samples) {
        let place = CertLocation::new(Rank::Served, format!("endpoint/{endpoint}"));
        match sample {
            Ok(sample) => sample.add_to(seen, place),
            Err(cause) => seen.unreadable(&place, &cause),
        }
    }
}

impl Endpoint {
    /// A name may have several addresses, an address several servers, and a server a certificate for each type of key.
    fn sample(&self) -> Result<Sample, String> {
        let addresses = tls::addresses_of(&self.host, self.port)?;
        let deadline = Instant::now() + SAMPLING_TIME;
        let sample_at = |address| move || self.sample_at(address, deadline);
        let mut all = Sample::default();
        thread::scope(|scope| {
            let threads =
                Vec::from_iter(addresses.into_iter().map(|address| scope.spawn(sample_at(address))));
            for one in threads.into_iter().flat_map(|thread| thread.join()) {
                all.chains.extend(one.chains);
                all.failures.extend(one.failures);
                all.unreachable.extend(one.unreachable);
            }
        });
        match all.failures.iter().chain(&all.unreachable).next() {
            _ if !all.chains.is_empty() => Ok(all),
            Some(cause) => Err(cause.clone()),
            None => Err(format!("{} has no address", self.host)),
        }
    }

    fn sample_at(&self, address: SocketAddr, deadline: Instant) -> Sample {
        let mut sample = Sample::default();
        let by_type = [AcceptedKeys::Rsa, AcceptedKeys::NotRsa].into_iter().flat_map(|keys| [keys; 3]);
        for (index, keys) in [AcceptedKeys::Any; HANDSHAKES].into_iter().chain(by_type).enumerate() {
            let chain = match tls::connect_to(address) {
                Err(cause) if index == 0 => return Sample { unreachable: vec![cause], ..sample },
                stream => stream.and_then(|stream| tls::chain_on(stream, &self.host, self.port, keys)),
            };
            match chain {
                Ok(chain) => _ = sample.chains.insert(chain),
                Err(cause) if keys == AcceptedKeys::Any => sample.failures.push(cause),
                // Most servers have only one type of key.
                Err(_) => {}
            }
            if Instant::now() > deadline {
                break;
            }
        }
        sample
    }
}

impl Sample {
    fn add_to(self, seen: &mut Observation, place: CertLocation) {
        match self.failures.first() {
            Some(cause) => {
                seen.unreadable(&place, &format!("{} of its handshakes failed: {cause}", self.failures.len()))
            }
            None => seen.measured.push(place.subject.clone()),
        }
        let what = format!("an address of {}", place.subject);
        seen.skipped.extend(self.unreachable.iter().map(|cause| Skipped::one("address", &what, cause)));
        for certificates in self.chains {
            let cert_source =
                CertSource::new(place.clone(), Role::Identity, None).used_as(&[TlsSide::Server]);
            seen.add(Entry { certificates, ..Entry::default() }, cert_source);
        }
    }
}
