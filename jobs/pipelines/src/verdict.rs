//! Which findings a change makes new or worse. It does no I/O.
//!
//! Environments are compared one by one, so a fault that staging already has is still new when it reaches prod.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use keelwatch_manifests::findings_of_all;
use keelwatch_results::{Baseline, Finding, Key, Outcome, Severity, Skipped};

/// The audits of one environment of one side.
pub struct Audited {
    pub name: Option<String>,
    pub outcomes: Vec<Outcome>,
}

pub struct Verdict {
    /// One for each audit, over all environments of the head.
    pub outcomes: Vec<Outcome>,
    /// It lacks exactly the findings that are new or worse.
    pub baseline: Baseline,
}

pub fn compare(base: &[Audited], head: &[Audited], changed: &BTreeSet<PathBuf>) -> Verdict {
    let known = BTreeMap::from_iter(base.iter().map(|it| (it.name.as_deref(), it.by_key())));
    let is_new = |environment: &Audited, finding: &Finding| {
        let earlier = known.get(&environment.name.as_deref()).or(known.get(&None));
        let is_known = earlier.and_then(|it| it.get(&finding.key())).is_some_and(|was| covers(was, finding));
        // What could not be read before may now hide anything.
        let is_unread = finding.severity == Severity::Unknown
            && finding.subject.starts_with("file/")
            && finding.location.as_ref().is_some_and(|it| changed.contains(Path::new(&it.file)));
        finding.counts() && (!is_known || is_unread)
    };
    let mut baseline = Baseline::of(base.iter().flat_map(Audited::findings));
    // Findings with one key become one, so only those that matter most may speak for it.
    let rank = |environment, finding: &Finding| (is_new(environment, finding), finding.counts());
    let mut top_ranks = BTreeMap::new();
    for environment in head {
        for finding in environment.findings() {
            let top = top_ranks.entry(finding.key()).or_default();
            *top = rank(environment, finding).max(*top);
        }
    }
    baseline.0.retain(|key, _| !top_ranks.get(key).is_some_and(|(is_new, _)| *is_new));
    let mut outcomes = Vec::new();
    for job in BTreeSet::from_iter(head.iter().flat_map(|it| &it.outcomes).map(|outcome| outcome.job)) {
        let each = Vec::from_iter(
            head.iter().filter_map(|it| Some((it, it.outcomes.iter().find(|own| own.job == job)?))),
        );
        let findings = each.iter().map(|(environment, outcome)| {
            let speaking = outcome.findings.iter().filter(|it| rank(environment, it) == top_ranks[&it.key()]);
            (environment.name.as_deref(), speaking.cloned().collect())
        });
        let findings = findings_of_all(findings.collect());
        outcomes
            .extend(merged(each.iter().map(|(_, outcome)| *outcome)).map(|it| Outcome { findings, ..it }));
    }
    Verdict { outcomes, baseline }
}

/// What the change touches, and no audit could judge.
pub fn unjudged<'a>(skipped: impl Iterator<Item = &'a Skipped>, changed: &BTreeSet<PathBuf>) -> Vec<Finding> {
    let is_changed = |skipped: &&Skipped| {
        let place = skipped.location.as_ref().map(|it| Path::new(&it.file));
        place.is_some_and(|place| {
            changed.range(place.to_owned()..).next().is_some_and(|file| file.starts_with(place))
        })
    };
    let finding = |skipped: &Skipped| {
        let message = format!("This change touches it, and it was not judged: {}", skipped.why);
        let remedy = skipped.remedy.clone().unwrap_or_default();
        let finding = Finding::new("pipeline.not-judged", Severity::Unknown, &skipped.what, message, remedy);
        Finding { location: skipped.location.clone(), ..finding }
    };
    Finding::one_for_each_key(skipped.filter(is_changed).map(finding).collect())
}

impl Audited {
    fn findings(&self) -> impl Iterator<Item = &Finding> {
        self.outcomes.iter().flat_map(|outcome| &outcome.findings)
    }

    fn by_key(&self) -> BTreeMap<Key, &Finding> {
        self.findings().map(|finding| (finding.key(), finding)).collect()
    }
}

/// A tree of overlays has environments of its own. Their names grow and shrink as the tree does.
fn covers(was: &Finding, now: &Finding) -> bool {
    if was.environments.is_empty() || now.environments.is_empty() {
        return was.severity >= now.severity;
    }
    now.environments.iter().all(|(name, severity)| {
        let is_the_same =
            |other: &String| Path::new(name).starts_with(other) || Path::new(other).starts_with(name);
        was.environments.iter().any(|(other, earlier)| is_the_same(other) && earlier >= severity)
    })
}

/// Environments share most of their objects, so a count is that of the largest.
fn merged<'a>(mut outcomes: impl Iterator<Item = &'a Outcome>) -> Option<Outcome> {
    let mut all = outcomes.next()?.clone();
    for outcome in outcomes {
        all.measured.extend(outcome.measured.iter().cloned());
        all.skipped.extend(outcome.skipped.iter().cloned());
        for judged in &outcome.judged {
            match all.judged.iter_mut().find(|own| own.kind == judged.kind) {
                Some(own) => own.count = own.count.max(judged.count),
                None => all.judged.push(judged.clone()),
            }
        }
    }
    all.measured = Vec::from_iter(BTreeSet::from_iter(all.measured));
    all.skipped = Vec::from_iter(BTreeSet::from_iter(all.skipped));
    Some(all)
}
