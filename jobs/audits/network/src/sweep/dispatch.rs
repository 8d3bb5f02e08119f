//! Sends tasks to all agents concurrently.

use std::{collections::BTreeMap, time::Duration};

use futures::{StreamExt, stream};
use keelwatch_agent::protocol::{ProbeResult, Task};

use crate::{model::End, site::Site};

/// Bounds the coordinator's memory in a cluster of thousands.
const AGENTS_AT_ONCE: usize = 600;

/// Runs `task(n)` on `agents[n]`. An agent that does not answer is marked unresponsive, and its outcomes are
/// `None`.
pub async fn run(
    site: &mut Site,
    agents: &[End],
    task: impl Fn(usize) -> Task,
    timeout: Duration,
) -> Vec<Option<ProbeResult>> {
    let mut shares: BTreeMap<End, Vec<usize>> = BTreeMap::new();
    for (index, agent) in agents.iter().enumerate() {
        shares.entry(*agent).or_default().push(index);
    }
    let task = &task;
    let running = site.links.iter_mut().filter_map(|(end, link)| {
        let share = shares.remove(end)?;
        Some(async move { (*end, link.run(share.iter().copied().map(task).collect(), timeout).await, share) })
    });
    let mut outcomes = vec![None; agents.len()];
    let mut lost = Vec::new();
    let mut answers = stream::iter(running).buffer_unordered(AGENTS_AT_ONCE);
    while let Some((end, answer, share)) = answers.next().await {
        match answer {
            Ok(answer) => {
                share.into_iter().zip(answer).for_each(|(index, outcome)| outcomes[index] = Some(outcome))
            }
            Err(error) => lost.push((end, error)),
        }
    }
    drop(answers);
    for (end, error) in lost {
        site.links.remove(&end);
        if let Some(member) = site.members.get_mut(&end) {
            member.unresponsive = Some(format!("its agent stopped responding to keelwatch: {error}"));
        }
    }
    outcomes
}
