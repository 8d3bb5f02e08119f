//! The incidents of a finding, from the times at which its edges failed. It does no I/O.

use jiff::{SignedDuration, Timestamp};
use keelwatch_results::{
    network::Incident,
    text::{self, count},
};

use crate::{
    blame::Explained,
    model::Sweep,
    tally::{OUTAGE_TRIES, Spell, State},
};

/// Edges are not probed at the same moment, so spells this close together are one outage.
const SAME_OUTAGE_SECONDS: i64 = 10;
const MAX_EVIDENCE_CHARS: usize = 600;
const MAX_LISTED: usize = 6;

/// A finding with several incidents also gets a list of them.
pub fn of_sweep(sweep: &Sweep, verdict: &mut [Explained]) -> Vec<Incident> {
    let mut all = Vec::new();
    for explained in verdict.iter_mut().filter(|it| sweep.began.is_some() && it.finding.counts()) {
        let own = of_finding(sweep, explained);
        if own.len() > 1 {
            explained.finding.message += &format!(". {}", listing(&own));
        }
        all.extend(own);
    }
    all.sort_by_key(|incident| incident.started);
    all
}

pub fn of_finding(sweep: &Sweep, Explained { finding, worst, edges, .. }: &Explained) -> Vec<Incident> {
    let tallies = || edges.iter().map(|at| sweep.tally(*at));
    let spells = tallies().filter_map(|tally| tally.problem.as_ref()).flat_map(|problem| &problem.spells);
    let is_outage = !is_a_rate(&finding.code) && tallies().any(|tally| tally.state == State::Failed);
    let mut spells =
        joined(spells.copied().collect(), if is_outage { SAME_OUTAGE_SECONDS } else { i64::MAX });
    // An edge of an outage can also lose a packet at another time.
    spells.retain(|spell| !is_outage || spell.tries as usize >= OUTAGE_TRIES);
    let last = spells.len().saturating_sub(1);
    let incident = |(index, spell): (usize, Spell)| {
        let [started, ended] = spell.between.map(|second| Timestamp::from_second(second).unwrap_or_default());
        Incident {
            code: finding.code.clone(),
            subject: finding.subject.clone(),
            severity: *worst,
            started,
            may_be_older: sweep.began.is_some_and(|began| started <= began + SignedDuration::from_secs(1)),
            ended: (index < last || finding.until.is_some()).then_some(ended),
            evidence: evidence(&finding.message),
        }
    };
    spells.into_iter().enumerate().map(incident).collect()
}

/// Whether a finding with this code is about a share of tries, so that a try which works does not end it.
pub fn is_a_rate(code: &str) -> bool {
    matches!(code, "network.loss" | "network.latency")
}

pub fn evidence(message: &str) -> String {
    text::clipped(message, MAX_EVIDENCE_CHARS)
}

/// Returns a sentence about the times of one finding's incidents, which must be in order.
pub fn listing(incidents: &[Incident]) -> String {
    match incidents {
        [one @ Incident { ended: Some(_), .. }] => {
            format!("It has ended, and lasted from {}, in UTC", one.times())
        }
        [one] => {
            let how = if one.may_be_older { "was under way when probing began, at" } else { "began at" };
            format!("It {how} {}", text::time_to_the_second(one.started))
        }
        all => {
            let latest = all[all.len().saturating_sub(MAX_LISTED)..].iter().map(Incident::times);
            let which = if all.len() > MAX_LISTED { ", most recently" } else { "" };
            format!(
                "It comes and goes: {}{which}, in UTC: {}",
                count(all.len(), "outage"),
                Vec::from_iter(latest).join(", ")
            )
        }
    }
}

fn joined(mut spells: Vec<Spell>, within_seconds: i64) -> Vec<Spell> {
    spells.sort_by_key(|spell| spell.between);
    spells.dedup_by(|next, kept| {
        let is_same = next.between[0] - kept.between[1] <= within_seconds;
        if is_same {
            kept.between[1] = kept.between[1].max(next.between[1]);
            kept.tries += next.tries;
        }
        is_same
    });
    spells
}
