//! Which findings a change makes new or worse. It does no I/O.
//!
//! Environments are compared one by one, so a fault that staging already has is still new when it reaches prod.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use keelwatch_manifests::{NOT_DEPLOYED, findings_of_all};
use keelwatch_results::{Baseline, Finding, Outcome, Part, Severity, Skipped, text::some_of};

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
    let known = BTreeMap::from_iter(base.iter().map(|it| (it.name.as_deref(), Known::of(it))));
    let nothing = Known::default();
    let new_parts = |environment: &Audited, finding: &Finding| {
        known.get(&environment.name.as_deref()).or(known.get(&None)).unwrap_or(&nothing).lacks(finding)
    };
    let is_new = |environment: &Audited, finding: &Finding| {
        // What could not be read before may now hide anything.
        let is_unread = finding.severity == Severity::Unknown
            && finding.subject.starts_with("file/")
            && finding.location.as_ref().is_some_and(|it| changed.contains(Path::new(&it.file)));
        finding.counts() && (is_unread || !new_parts(environment, finding).is_empty())
    };
    let earlier = Baseline::of(base.iter().flat_map(Audited::findings));
    let explained = |environment: &Audited, finding: &Finding| {
        let mut finding = finding.clone();
        if is_new(environment, &finding) && !earlier.lacks(&finding) {
            let parts = new_parts(environment, &finding);
            let places = BTreeSet::from_iter(
                parts.iter().map(|it| &it.environment).chain(&environment.name).filter(|it| !it.is_empty()),
            );
            finding.message += &match places.is_empty() {
                true => ". The base has such a finding too, but this change adds to it".to_owned(),
                false => format!(
                    ". The base has such a finding too, but it is new in {}",
                    some_of(&Vec::from_iter(places))
                ),
            };
        }
        finding
    };
    let mut baseline = Baseline::of(base.iter().chain(head).flat_map(Audited::findings));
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
            (environment.name.as_deref(), speaking.map(|it| explained(environment, it)).collect())
        });
        let findings = findings_of_all(findings.collect());
        outcomes
            .extend(merged(each.iter().map(|(_, outcome)| *outcome)).map(|it| Outcome { findings, ..it }));
    }
    Verdict { outcomes, baseline }
}

/// What no audit could judge, if the change has touched it or its folder, or is why it is skipped.
pub fn unjudged<'a>(
    skipped: impl Iterator<Item = &'a Skipped>,
    base: &[Audited],
    changed: &BTreeSet<PathBuf>,
) -> Vec<Finding> {
    let earlier = BTreeSet::from_iter(
        base.iter().flat_map(|it| &it.outcomes).flat_map(|it| &it.skipped).map(|it| &it.what),
    );
    let is_changed = |skipped: &&Skipped| {
        let Some(place) = skipped.location.as_ref().map(|it| Path::new(&it.file)) else { return false };
        // The values of a HelmRelease are often in a file beside it.
        let is_beside =
            |file: &Path| file.parent() == place.parent() && file.extension() == place.extension();
        changed.iter().any(|file| file.starts_with(place) || is_beside(file))
            || !earlier.contains(&skipped.what)
                && (skipped.why == NOT_DEPLOYED || !skipped.what.starts_with("file/"))
    };
    let finding = |skipped: &Skipped| {
        let message = format!("This change may affect it, and it was not judged: {}", skipped.why);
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
}

/// For each code and item, the environments that have it, with its severity there.
#[derive(Default)]
struct Known(BTreeMap<(String, String), Vec<(String, Severity)>>);

impl Known {
    fn of(side: &Audited) -> Self {
        let mut known = Self::default();
        for finding in side.findings() {
            for (Part { item, environment }, severity) in finding.all_parts() {
                known.0.entry((finding.code.clone(), item)).or_default().push((environment, severity));
            }
        }
        known
    }

    /// A tree of overlays has environments of its own, and one may be inside another.
    fn lacks(&self, finding: &Finding) -> Vec<Part> {
        let is_known = |(part, severity): &(Part, Severity)| {
            let is_the_same = |other: &str| {
                Path::new(&part.environment).starts_with(other)
                    || Path::new(other).starts_with(&part.environment)
            };
            let mut earlier = self.0.get(&(finding.code.clone(), part.item.clone())).into_iter().flatten();
            earlier.any(|(environment, was)| is_the_same(environment) && was >= severity)
        };
        finding.all_parts().into_iter().filter(|part| !is_known(part)).map(|(part, _)| part).collect()
    }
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
