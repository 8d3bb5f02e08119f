//! Agents that someone has started on plain hosts.

use std::{io::ErrorKind, net::SocketAddr, time::Duration};

use futures::{StreamExt, stream};
use keelwatch_agent::{Key, Link, LinkError};
use keelwatch_results::{network::Network, text::count};
use tokio::{net::lookup_host, time::timeout};

use super::{Site, SiteAgent};
use crate::{
    Options, Peer,
    model::{GapKind, Host},
};

const AT_ONCE: usize = 500;
const LOOKUP_TIME: Duration = Duration::from_secs(10);

pub async fn connect(peers: &[Peer], key: &Key, options: &Options, progress: &dyn Fn(&str)) -> Site {
    progress(&format!("Connecting to {}", count(peers.len(), "agent")));
    let mut site = site_without_agents(peers, options);
    let reached: Vec<_> =
        stream::iter(peers).map(|peer| reach(peer, key, options)).buffered(AT_ONCE).collect().await;
    for ((reached, peer), id) in reached.into_iter().zip(peers).zip(0..) {
        match reached {
            Ok((addresses, link)) => site.add_member((id, Network::Host), agent(peer, addresses), link),
            Err(reason) => site.add_gap((id, Network::Host), GapKind::Absent, reason),
        }
    }
    site
}

/// For a watch, which connects to each agent whenever it can.
pub async fn without_links(peers: &[Peer], options: &Options) -> Site {
    let mut site = site_without_agents(peers, options);
    let resolved: Vec<_> = stream::iter(peers).map(addresses_of).buffered(AT_ONCE).collect().await;
    for ((addresses, peer), id) in resolved.into_iter().zip(peers).zip(0..) {
        match addresses {
            Ok(addresses) => drop(site.members.insert((id, Network::Host), agent(peer, addresses))),
            Err(reason) => site.add_gap((id, Network::Host), GapKind::Absent, reason),
        }
    }
    site
}

fn site_without_agents(peers: &[Peer], options: &Options) -> Site {
    let host = |peer: &Peer| Host {
        name: peer.name.clone(),
        zone: peer.zone.clone(),
        pool: peer.pool.clone(),
        ..Default::default()
    };
    let mut site =
        Site { hosts: peers.iter().map(host).collect(), is_plain_hosts: true, ..Default::default() };
    site.services.api_external.extend(options.api_server.clone());
    site
}

fn agent(peer: &Peer, addresses: Vec<SocketAddr>) -> SiteAgent {
    SiteAgent { name: peer.name.clone(), addresses, ..Default::default() }
}

async fn addresses_of(peer: &Peer) -> Result<Vec<SocketAddr>, String> {
    let mut addresses = Vec::new();
    for address in &peer.addresses {
        addresses.extend(resolve(address).await?);
    }
    Ok(addresses)
}

/// The outer error means that there is no agent. After the inner error, the agent's peers still probe it.
pub async fn reach(
    peer: &Peer,
    key: &Key,
    options: &Options,
) -> Result<(Vec<SocketAddr>, Result<Link, String>), String> {
    // The timeout must be long enough for the first packet to be retransmitted.
    let time_limit = options.timeout.max(Duration::from_secs(2));
    let addresses = addresses_of(peer).await?;
    let control = match &peer.control {
        Some(control) => resolve(control).await?,
        None => addresses.clone(),
    };
    let control = *control.first().ok_or("it has no address")?;
    let link = match Link::connect(control, key, time_limit).await {
        Ok(link) if link.hello().name == peer.name => Ok(link),
        Ok(link) => Err(format!("the agent at {control} is {:?}", link.hello().name)),
        Err(LinkError::Io(error)) if error.kind() == ErrorKind::ConnectionRefused => {
            return Err(format!("no agent listens at {control}"));
        }
        Err(error @ (LinkError::Io(_) | LinkError::TimedOut)) => {
            Err(format!("keelwatch could not connect to its agent: {error}"))
        }
        Err(error) => return Err(format!("the server at {control} cannot be used: {error}")),
    };
    Ok((addresses, link))
}

async fn resolve((host, port): &(String, u16)) -> Result<Vec<SocketAddr>, String> {
    match timeout(LOOKUP_TIME, lookup_host((host.as_str(), *port))).await {
        Ok(Ok(addresses)) => Ok(addresses.collect()),
        Ok(Err(error)) => Err(format!("it has no address: {error}")),
        Err(_) => Err("it has no address: the lookup timed out".to_owned()),
    }
}
