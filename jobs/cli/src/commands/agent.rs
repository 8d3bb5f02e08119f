//! `keelwatch agent`: answer peers, and probe on a coordinator's orders.

use std::{
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use keelwatch_agent::{Agent, AgentConfig, DEFAULT_PORT, Key};
use tokio::time::{Instant, sleep};

use crate::{gate::Gate, settings::Span, shutdown::Shutdown};

/// The agent of the run before may still be on the host's port.
const PORT_WAIT: Duration = Duration::from_secs(20);

#[derive(Args)]
pub struct AgentArgs {
    /// What this host is called in the peers file [default: its host name]
    #[arg(long)]
    name: Option<String>,

    /// The addresses to listen on [default: all]
    #[arg(long, value_delimiter = ',')]
    address: Vec<IpAddr>,

    /// The TCP and UDP port
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,

    /// The file that holds the token which all agents and the coordinator share [default: the variable KEELWATCH_AGENT_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// Exit after this long
    #[arg(long, value_name = "DURATION", default_value = "1h")]
    lifetime: Span,

    /// Read commands from stdin and exit when it closes, as in a pod
    #[arg(long)]
    stdin: bool,
}

pub async fn run(args: &AgentArgs) -> Result<Gate> {
    let mut shutdown = Shutdown::listen()?;
    let name = args.name.clone().unwrap_or_else(|| gethostname::gethostname().to_string_lossy().into_owned());
    ensure!((1..=300).contains(&name.len()), "--name must have 1 to 300 characters");
    let key = Key::read(args.token_file.as_deref())?;
    let mut agent = Agent::new(AgentConfig {
        name: name.clone(),
        key,
        accept_tasks_over_network: !args.stdin,
        etc: "/etc".into(),
    });

    let serve = async {
        for address in listen(&mut agent, args).await? {
            tracing::info!("{name} is listening on {address}");
        }
        match args.stdin {
            true => agent
                .execute(tokio::io::stdin(), tokio::io::stdout())
                .await
                .context("the coordinator's orders broke off"),
            false => std::future::pending().await,
        }
    };
    // For an agent, being told to stop is the normal end.
    tokio::select! {
        served = serve => served?,
        () = sleep(args.lifetime.0) => tracing::info!("Stopping: --lifetime has passed"),
        signal = shutdown.next() => tracing::info!("Stopping on {signal}"),
    }
    Ok(Gate::Open)
}

async fn listen(agent: &mut Agent, args: &AgentArgs) -> Result<Vec<SocketAddr>> {
    let everywhere = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    let give_up = Instant::now() + if args.stdin { PORT_WAIT } else { Duration::ZERO };
    let mut listening = Vec::new();
    for ip in if args.address.is_empty() { &everywhere[..] } else { &args.address } {
        let address = SocketAddr::new(*ip, listening.first().map_or(args.port, SocketAddr::port));
        loop {
            match agent.listen(address) {
                Ok(bound) => break listening.push(bound),
                // A new IPv6 address cannot be bound until duplicate detection has finished.
                Err(error)
                    if matches!(error.kind(), ErrorKind::AddrInUse | ErrorKind::AddrNotAvailable)
                        && Instant::now() < give_up =>
                {
                    sleep(Duration::from_millis(250)).await;
                }
                Err(error) if args.address.is_empty() && ip.is_ipv6() => {
                    break tracing::debug!("no IPv6: {error}");
                }
                Err(error) => return Err(error).with_context(|| format!("cannot listen on {address}")),
            }
        }
    }
    Ok(listening)
}
