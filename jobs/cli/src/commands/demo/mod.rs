//! `keelwatch demo`: the ordinary audits, store and report, on real agents, certificates and manifests with real faults.

mod pki;

use std::{net::SocketAddr, path::Path};

use anyhow::Result;
use keelwatch_agent::{
    Agent, AgentConfig, Key,
    faults::{Faults, Relay},
};
use keelwatch_audit::{Audit, Input};
use keelwatch_input::{Source, files::read_source};
use keelwatch_network::Peer;
use keelwatch_results::Name;

use super::{batch::Batch, report};
use crate::{
    files, gate::Gate, logging::progress, output, settings::Settings, shutdown::Shutdown, storage::Storage,
};

const FOLDER: &str = "keelwatch-demo";
const HOSTS: u32 = 8;
const PLANTED: &str = "Started 8 agents on loopback, with these faults planted in front of them:
  node-3 hears from no other node
  node-7 does not hear from node-2
  node-5 loses whatever it is sent in pieces of over 1372 bytes";
const PLANTED_IN_MESH: &str = "Wrote manifests for Linkerd 2.19, with these mistakes in them:
  orders-db has MySQL on a port that is not opaque
  nightly-export is meshed, and so never finishes
  billing has its annotation on the Deployment, and not on the pod";

/// Only how things are printed is taken from the user's settings, so that the demo can reach nothing of theirs.
pub fn settings(given: &Settings) -> Settings {
    let results = Path::new(FOLDER).join("results").display().to_string();
    let mut settings = Settings { results: Some(results), output: given.output, ..Default::default() };
    settings.mesh.linkerd_version = "2.19".parse().ok();
    settings.network.ping = Some(false);
    settings.network.probe_timeout = "1s".parse().ok();
    settings.network.warm_up = "0s".parse().ok();
    settings
}

fn faults(number: u32) -> Faults {
    // Senders are counted from 0.
    match number {
        3 => Faults { drop_from: (0..HOSTS).collect(), ..Default::default() },
        5 => Faults { max_bytes_in: Some(1372), ..Default::default() },
        7 => Faults { drop_from: vec![1], ..Default::default() },
        _ => Faults::default(),
    }
}

pub async fn run(settings: &Settings, storage: &Storage) -> Result<Gate> {
    let mut shutdown = Shutdown::listen()?;
    let key = Key::new(&Key::random_secret());
    let hosts = (1..=HOSTS).map(|number| start_host(number, &key)).collect::<Result<Vec<_>>>()?;
    let pki = Path::new(FOLDER).join("pki");
    pki::write(&pki)?;
    let shop = Path::new(FOLDER).join("shop.yaml");
    files::replace(&shop, include_str!("shop.yaml"))?;
    output::tell(
        &format!("{PLANTED}\n{}\n{PLANTED_IN_MESH}\n\n", pki::PLANTED),
        settings.output.unwrap_or_default(),
    )?;

    let peers: Vec<_> = hosts.iter().map(|(peer, _, _)| peer.clone()).collect();
    let options = settings.network.options(&settings.shared())?;
    let outcome = shutdown
        .interrupt(async { Ok(keelwatch_network::audit_peers(&peers, &key, &options, &progress).await) })
        .await?;
    let mut batch = Batch::new(settings, storage);
    batch.add(Name::resembling("demo"), None, outcome);
    let context = settings.audit_context();
    let certs =
        settings.certs.audit_files(&Input::load(vec![Source::Folder(pki)]).await, true, &context).await?;
    let mesh =
        settings.mesh.audit_files(&Input::load(vec![read_source(&shop)?]).await, true, &context).await?;
    for outcome in certs.into_iter().chain(mesh) {
        batch.add(Name::resembling("demo"), None, outcome);
    }
    batch.print_and_store(output::print_runs, &mut shutdown).await?;

    let site = Path::new(FOLDER).join("report");
    shutdown.interrupt(report::write(&site, Default::default(), settings, storage)).await?;
    output::tell(
        &format!("\nOpen the report: {}\n", site.join("index.html").display()),
        settings.output.unwrap_or_default(),
    )?;
    Ok(Gate::Open)
}

/// Peers reach the agent through its relay. Orders go straight to it, as they would through the API server.
fn start_host(number: u32, key: &Key) -> Result<(Peer, Agent, Relay)> {
    let name = format!("node-{number}");
    let mut agent = Agent::new(AgentConfig {
        name: name.clone(),
        key: key.clone(),
        accept_tasks_over_network: true,
        etc: "/etc".into(),
    });
    let address = agent.listen(([127, 0, 0, 1], 0).into())?;
    let relay = Relay::start(address, faults(number))?;
    let parts = |address: SocketAddr| (address.ip().to_string(), address.port());
    Ok((
        Peer {
            name,
            addresses: vec![parts(relay.address)],
            control: Some(parts(address)),
            ..Default::default()
        },
        agent,
        relay,
    ))
}
