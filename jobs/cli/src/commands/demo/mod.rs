//! `keelwatch demo`: the ordinary audits, store and report, on real agents, certificates and manifests with real faults.

mod clocks;
mod pki;

use std::{net::SocketAddr, path::Path, time::Duration};

use anyhow::Result;
use keelwatch_agent::{
    Agent, AgentConfig, Key,
    faults::{Faults, Relay},
};
use keelwatch_audit::{Audit, Input};
use keelwatch_input::{Source, files::read_source};
use keelwatch_network::Peer;
use keelwatch_results::{Name, Outcome, Run};

use super::{batch::Batch, report};
use crate::{
    files, gate::Gate, logging::progress, output, settings::Settings, shutdown::Shutdown, storage::Storage,
};

const FOLDER: &str = "keelwatch-demo";
const HOSTS: u32 = 8;
const OUTAGE_SWEEP_TIME: Duration = Duration::from_secs(8);
const PLANTED: &str = "Started 8 agents on loopback, with these faults planted in front of them:
  node-3 hears from no other node
  node-7 does not hear from node-2
  node-5 loses whatever it is sent in pieces of over 1372 bytes
  node-8 is cut off for three seconds, in an earlier sweep";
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
    settings.network.period = "500ms".parse().ok();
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

fn outage(number: u32) -> Faults {
    Faults {
        outage: (number == 8).then_some((Duration::from_secs(3), Duration::from_secs(6))),
        ..Faults::default()
    }
}

pub async fn run(settings: &Settings, storage: &Storage) -> Result<Gate> {
    let mut shutdown = Shutdown::listen()?;
    let key = Key::new(&Key::random_secret());
    let pki = Path::new(FOLDER).join("pki");
    pki::write(&pki)?;
    let shop = Path::new(FOLDER).join("shop.yaml");
    files::replace(&shop, include_str!("shop.yaml"))?;
    output::tell(
        &format!("{PLANTED}\n{}\n{PLANTED_IN_MESH}\n{}\n\n", pki::PLANTED, clocks::PLANTED),
        settings.output.unwrap_or_default(),
    )?;

    let mut clock_audits = clocks::week(settings)?;
    let latest_clock_audit = clock_audits.pop();
    let mut earlier = clock_audits;
    earlier.push(shutdown.interrupt(sweep(outage, OUTAGE_SWEEP_TIME, &key, settings)).await?);
    let earlier = Vec::from_iter(
        earlier.into_iter().map(|outcome| Run::new(Name::resembling("demo"), None, outcome, 0)),
    );
    shutdown.interrupt(storage.call(move |store| store.save(&earlier))).await?;

    let outcome = shutdown.interrupt(sweep(faults, Duration::ZERO, &key, settings)).await?;
    let mut batch = Batch::new(settings, storage);
    batch.add(Name::resembling("demo"), None, outcome);
    let context = settings.audit_context();
    let certs =
        settings.certs.audit_files(&Input::load(vec![Source::Folder(pki)]).await, true, &context).await?;
    let mesh =
        settings.mesh.audit_files(&Input::load(vec![read_source(&shop)?]).await, true, &context).await?;
    for outcome in certs.into_iter().chain(mesh).chain(latest_clock_audit) {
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

async fn sweep(
    faults: fn(u32) -> Faults,
    duration: Duration,
    key: &Key,
    settings: &Settings,
) -> Result<Outcome> {
    let hosts =
        (1..=HOSTS).map(|number| start_host(number, faults(number), key)).collect::<Result<Vec<_>>>()?;
    let peers: Vec<_> = hosts.iter().map(|(peer, _, _)| peer.clone()).collect();
    let options = keelwatch_network::Options { duration, ..settings.network.options(&settings.shared())? };
    Ok(keelwatch_network::audit_peers(&peers, key, &options, &progress).await)
}

/// Peers reach the agent through its relay. Orders go straight to it, as they would through the API server.
fn start_host(number: u32, faults: Faults, key: &Key) -> Result<(Peer, Agent, Relay)> {
    let name = format!("node-{number}");
    let mut agent = Agent::new(AgentConfig {
        name: name.clone(),
        key: key.clone(),
        accept_tasks_over_network: true,
        etc: "/etc".into(),
    });
    let address = agent.listen(([127, 0, 0, 1], 0).into())?;
    let relay = Relay::start(address, faults)?;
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
