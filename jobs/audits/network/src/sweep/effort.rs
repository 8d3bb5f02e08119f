//! Decides how many tries each edge gets: few where all is well, and more where something failed or was slow.
//! It does no I/O.

use std::collections::{HashMap, HashSet};

use keelwatch_results::network::Check;

use crate::{
    model::{EdgeRef, End, HostId, Job, Sweep},
    rate::{Measure, Pooled, Rate},
    tally::{Grade, OUTAGE_TRIES, Tally, Try, passes},
};

/// The passes of one edge: the first, and two to narrow down its rate.
const RATE_PASSES: usize = 3;
/// An edge that stops working during those gets more, to confirm the outage.
const MAX_PASSES: usize = RATE_PASSES + OUTAGE_TRIES;
const CONFIRMING_TRIES: usize = 3;
/// With this much evidence from this many tries, an edge's rate is known well enough.
const CLEAR_EVIDENCE: f64 = 12.0;
const ENOUGH_TRIES: u32 = 20;
/// With this much evidence of loss on its paths together, no single edge of a host needs more tries.
const CLEAR_EVIDENCE_FOR_HOST: f64 = 100.0;
/// The most further tries from or to one agent in one pass. More could cause the loss that they measure.
const AGENT_BUDGET: usize = 400;
const ENDPOINT_BUDGET: usize = 1_500;

/// What a probe puts load on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Loaded {
    Agent(End),
    /// A job's position, and the endpoint's within it.
    Endpoint(usize, u32),
}

/// Each source spends about the same on a job, so an edge gets fewer tries as the cluster grows.
pub fn first_tries(job: &Job) -> usize {
    let sources = job.edges.chunk_by(|a, b| a.src == b.src).count().max(1);
    let destinations = job.edges.len().div_ceil(sources).max(1);
    let is_to_service =
        job.edges.first().and_then(|edge| job.target(edge)).is_some_and(|to| to.is_cluster_ip);
    let (for_each_source, least, most) = match job.check {
        Check::Tcp if is_to_service => (48, 2, 24),
        Check::Tcp => (24, 2, 8),
        Check::Udp => (30, 1, 10),
        Check::Ping => (9, 1, 3),
        Check::Https => (12, 2, 4),
        Check::Dns => (12, 2, 6),
    };
    let for_the_destination = if job.mesh().is_some() { usize::MAX } else { ENDPOINT_BUDGET / sources };
    (for_each_source / destinations).min(for_the_destination).clamp(least, most)
}

/// Returns the hosts whose rate of loss is already known, from their edges together.
pub fn clearly_lossy_hosts<'a>(
    sweep: &Sweep,
    edges: impl Iterator<Item = (EdgeRef, &'a [Try])>,
) -> HashSet<HostId> {
    let mut pools = vec![Pooled::default(); sweep.hosts.len()];
    // An edge on which nothing works has no rate, and may be filtered on purpose.
    for (at, tries) in
        edges.filter(|(at, tries)| sweep.jobs[at.0].mesh().is_some() && !tries.iter().all(Try::has_failed))
    {
        let (job, edge) = sweep.edge(at);
        let lost = tries.iter().filter(|tried| tried.grade >= Grade::Retried).count();
        let rate = Rate { hits: lost as u32, tries: tries.len() as u32 };
        [edge.src, edge.dest].into_iter().for_each(|host| pools[host as usize].add(job.check, rate));
    }
    let lossy =
        pools.iter().zip(0..).filter(|(pool, _)| pool.evidence(Measure::Loss) >= CLEAR_EVIDENCE_FOR_HOST);
    lossy.map(|(_, host)| host).collect()
}

/// Returns how many more tries an edge needs, after these of the current round. `is_rate_known` is set if other
/// edges have shown it.
pub fn further_tries(check: Check, tries: &[Try], is_rate_known: bool) -> usize {
    if tries.iter().all(|tried| tried.grade < Grade::Slow) {
        return 0;
    }
    let made = passes(tries).count();
    match passes(tries).rev().take_while(|pass| pass.iter().all(Try::has_failed)).count() {
        0 if !is_rate_known && made < RATE_PASSES && is_rate_unclear(check, tries, made) => {
            rate_tries(check) * made * made
        }
        failed @ 1.. if failed < OUTAGE_TRIES && made < MAX_PASSES => CONFIRMING_TRIES,
        _ => 0,
    }
}

fn is_rate_unclear(check: Check, tries: &[Try], passes: usize) -> bool {
    let tally = Tally::of(tries);
    Measure::ALL.into_iter().any(|measure| {
        let rate = measure.of(&tally);
        let noise = measure.noise(check);
        let is_clearly_faulty = rate.tries >= ENOUGH_TRIES && rate.evidence(noise) >= CLEAR_EVIDENCE;
        let is_clearly_noise = rate.share() <= noise || passes > 1 && rate.hits < 2;
        !is_clearly_faulty && !is_clearly_noise
    })
}

/// TLS is costly for the server, and ICMP is often rate-limited.
pub fn rate_tries(check: Check) -> usize {
    match check {
        Check::Tcp => 40,
        Check::Udp | Check::Dns => 16,
        Check::Https | Check::Ping => 5,
    }
}

/// Cuts further tries down to the budget of the agents and endpoints that they load. Each edge keeps one.
pub fn share_out<'a>(sweep: &Sweep, wanted: impl Iterator<Item = (EdgeRef, &'a mut usize)>) {
    let loads = |at: EdgeRef| {
        let (job, edge) = sweep.edge(at);
        let far_end =
            job.mesh().map_or(Loaded::Endpoint(at.0, edge.dest), |to| Loaded::Agent((edge.dest, to.network)));
        [Loaded::Agent((edge.src, job.from)), far_end]
    };
    let wanted: Vec<_> = wanted.collect();
    let mut totals: HashMap<Loaded, usize> = HashMap::new();
    for (at, tries) in &wanted {
        loads(*at).into_iter().for_each(|loaded| *totals.entry(loaded).or_default() += **tries);
    }
    for (at, tries) in wanted {
        let allowed = loads(at).map(|loaded| {
            let budget = if matches!(loaded, Loaded::Agent(_)) { AGENT_BUDGET } else { ENDPOINT_BUDGET };
            *tries * budget / totals[&loaded]
        });
        *tries = allowed.into_iter().fold(*tries, usize::min).max(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tally::tests::tries;

    #[test]
    fn an_edge_gets_more_tries_until_its_rate_or_its_outage_is_known() {
        let half = "x.".repeat(20);
        let clean = ".".repeat(40);
        for (letters, expected) in [
            ("........".to_owned(), 0),
            ("??".to_owned(), 0),
            ("...r....".to_owned(), 40),
            ("..ss....".to_owned(), 40),
            (format!("...r.... {clean}"), 0),
            (format!("...r.... r{clean}"), 160),
            (format!("...r.... r{clean} r{clean}"), 0),
            (format!("x.x. {half}"), 0),
            ("xx".to_owned(), 3),
            ("xx xxx xxx".to_owned(), 0),
            (".x xxx xxx".to_owned(), 3),
        ] {
            assert_eq!(further_tries(Check::Tcp, &tries(&letters), false), expected, "{letters}");
        }
        assert_eq!(["...r", "xxxx"].map(|letters| further_tries(Check::Tcp, &tries(letters), true)), [0, 3]);
    }
}
