//! Reads the certificates of any TLS server.

use std::{fmt, str::FromStr, time::Duration};

use futures::{StreamExt, stream};
use keelwatch_input::host_and_port;
use keelwatch_node_files::{Entry, tls};
use tokio::{task::spawn_blocking, time::timeout};

use crate::observation::{CertLocation, CertSource, Observation, Rank, Role};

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

pub async fn read(endpoints: &[Endpoint], seen: &mut Observation) {
    let chain_of = async |Endpoint { host, port }| {
        let handshake = timeout(TIMEOUT, spawn_blocking(move || tls::served_chain(&host, port))).await;
        handshake.ok().and_then(Result::ok).unwrap_or(Err("the DNS lookup timed out".to_owned()))
    };
    let chains: Vec<_> =
        stream::iter(endpoints.iter().cloned().map(chain_of)).buffered(AT_ONCE).collect().await;
    for (endpoint, chain) in endpoints.iter().zip(chains) {
        let place = CertLocation::new(Rank::Served, format!("endpoint/{endpoint}"));
        match chain {
            Ok(certificates) => {
                seen.measured.push(place.subject.clone());
                seen.add(
                    Entry { certificates, ..Entry::default() },
                    CertSource::new(place, Role::Identity, None),
                );
            }
            Err(cause) => seen.unreadable(&place, &cause),
        }
    }
}
