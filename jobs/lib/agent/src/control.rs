//! Runs the tasks that the coordinator sends.

use std::{io, sync::Arc, time::Duration};

use futures::future::join_all;
use tokio::{
    io::{AsyncRead, AsyncWrite, BufReader},
    sync::Semaphore,
    time::timeout,
};

use crate::{
    AgentState,
    probe::{Prober, Resolver, prepare_tls},
    protocol::{
        Batch, Hello, MAX_TASKS, ProbeResult, REVISION, Request, Task, VERSION, read_message, write_message,
    },
};

/// Probes start a few at a time, so that the agent does not measure its own queue as latency.
const STARTING: usize = 16;
/// A probe that takes longer is waiting on the network, and lets the next one start.
const TURN: Duration = Duration::from_millis(50);
/// Bounds the sockets and memory of probes that are all waiting to time out.
const IN_FLIGHT: usize = 400;

pub async fn execute(
    from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    shared: &Arc<AgentState>,
) -> io::Result<()> {
    let mut from = BufReader::new(from);
    let resolver = || Resolver::read(&shared.config.etc);
    let mut is_watching = false;
    loop {
        let request = match read_message(&mut from).await {
            Ok(Some(request)) => request,
            Ok(None) => return Ok(()),
            // A watch's connection to stdin can break in the middle of a line, and is then made again.
            Err(error) if is_watching && error.kind() == io::ErrorKind::InvalidData => continue,
            Err(error) => return Err(error),
        };
        match request {
            Request::Hello => {
                let name = shared.config.name.clone();
                let search_domains = resolver().search_domains().to_vec();
                write_message(&mut to, &Hello { version: VERSION, revision: REVISION, name, search_domains })
                    .await?;
            }
            Request::Run(batch) if batch.tasks.len() > MAX_TASKS => {
                return Err(io::Error::other("too many tasks"));
            }
            Request::Run(batch) => write_message(&mut to, &run(batch, resolver(), shared).await).await?,
            Request::Watch(poll) => {
                is_watching = true;
                write_message(&mut to, &shared.patrols.poll(poll, shared)).await?
            }
            Request::EndWatch(watch) => shared.patrols.stop(watch),
        }
    }
}

async fn run(batch: Batch, resolver: Resolver, shared: &AgentState) -> Vec<ProbeResult> {
    if batch.tasks.iter().any(|task| matches!(task, Task::Https(_))) {
        prepare_tls();
    }
    let prober = Prober {
        shared,
        resolver,
        timeout: Duration::from_millis(batch.timeout_ms),
        reports_syn_retries: batch.revision >= 1,
    };
    let starting = Semaphore::new(STARTING);
    let in_flight = Semaphore::new(IN_FLIGHT);
    let run_in_turn = async |task: &Task| {
        let _in_flight = in_flight.acquire().await;
        let turn = starting.acquire().await;
        // Boxed, so that a task takes its memory only while it runs.
        let mut probe = Box::pin(prober.run(task));
        let quick = timeout(TURN, &mut probe).await;
        drop(turn);
        match quick {
            Ok(outcome) => outcome,
            Err(_) => probe.await,
        }
    };
    join_all(batch.tasks.iter().map(run_in_turn)).await
}
