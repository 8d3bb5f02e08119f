//! What a run judged, and what it did not.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Location, Run, text};

/// How many things of one kind were judged.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Judged {
    /// A noun in the singular, such as `workload`.
    pub kind: String,
    pub count: usize,
}

/// Something in scope that was not judged. The verdict says nothing about it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Skipped {
    /// Its subject, such as `helmrelease/shop/bus`, or a description if it has no `kind`.
    pub what: String,
    pub why: String,
    /// A noun in the singular, such as `HelmRelease`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    /// How to have it judged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub location: Option<Location>,
}

impl Judged {
    pub fn new(kind: &str, count: usize) -> Self {
        Self { kind: kind.to_owned(), count }
    }
}

impl Skipped {
    pub fn one(kind: &str, subject: impl Into<String>, why: impl Into<String>) -> Self {
        Self { kind: Some(kind.to_owned()), ..Self::all(subject, why) }
    }

    /// A whole source, whose contents are not known.
    pub fn all(description: impl Into<String>, why: impl Into<String>) -> Self {
        Self { what: description.into(), why: why.into(), kind: None, remedy: None, location: None }
    }

    pub fn with_remedy(self, remedy: &str) -> Self {
        Self { remedy: Some(remedy.to_owned()), ..self }
    }

    pub fn at(self, location: Option<Location>) -> Self {
        Self { location, ..self }
    }

    /// Such as "3 HelmReleases (not rendered) and 2 Secrets (SOPS)", the largest group first.
    pub fn summary(all: &[Self]) -> String {
        const SHOWN: usize = 8;
        let mut groups = std::collections::BTreeMap::<_, usize>::new();
        for Self { what, why, kind, .. } in all {
            *groups.entry((kind.is_none(), kind.as_ref().unwrap_or(what), why)).or_default() += 1;
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        let others: usize = groups.iter().skip(SHOWN).map(|(_, count)| count).sum();
        let described = groups.iter().take(SHOWN).map(|((is_whole_source, name, why), count)| {
            let name = if *is_whole_source { (*name).clone() } else { text::count(*count, name) };
            format!("{name} ({})", text::clipped(why, 120))
        });
        joined_with_and(described.chain((others > 0).then(|| format!("{others} more"))).collect())
    }

    /// Each distinct remedy once.
    pub fn remedies(all: &[Self]) -> Vec<&str> {
        let mut seen = std::collections::BTreeSet::new();
        all.iter().filter_map(|it| it.remedy.as_deref()).filter(|remedy| seen.insert(*remedy)).collect()
    }
}

impl Run {
    /// Such as "Judged 14 workloads. Skipped 3 HelmReleases (not rendered)." Results of 0.1.0 do not say.
    pub fn coverage_summary(&self) -> Option<String> {
        let (first, others) = self.judged.split_first()?;
        let counts = [first].into_iter().chain(others.iter().filter(|it| it.count > 0));
        let judged = joined_with_and(counts.map(|it| text::count(it.count, &it.kind)).collect());
        Some(match self.skipped.is_empty() {
            true => format!("Judged {judged}."),
            false => format!("Judged {judged}. Skipped {}.", Skipped::summary(&self.skipped)),
        })
    }
}

fn joined_with_and(mut parts: Vec<String>) -> String {
    let last = parts.pop().unwrap_or_default();
    if parts.is_empty() { last } else { format!("{} and {last}", parts.join(", ")) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{coverage::Coverage, testing::run};

    #[test]
    fn things_are_counted_by_kind_and_cause() {
        let skipped = vec![
            Skipped::all("the hosts' files", "--hosts is off"),
            Skipped::one("Secret", "secret/a/x", "SOPS"),
            Skipped::one("HelmRelease", "helmrelease/a/x", "not rendered"),
            Skipped::one("HelmRelease", "helmrelease/a/y", "not rendered"),
        ];
        let judged = vec![Judged::new("workload", 0), Judged::new("Service", 0), Judged::new("Namespace", 1)];
        assert_eq!(
            Run { judged, skipped, ..run(0, &[]) }.coverage_summary().unwrap(),
            "Judged 0 workloads and 1 Namespace. Skipped 2 HelmReleases (not rendered), 1 Secret (SOPS) and \
             the hosts' files (--hosts is off)."
        );
    }

    #[test]
    fn a_skipped_subject_does_not_resolve_its_earlier_finding() {
        let skipped = vec![Skipped::one("keystore", "secret/a/x", "needs a password")];
        let run = Run { measured: vec!["secret/*".to_owned()], skipped, ..run(0, &[]) };
        let coverage = Coverage::of(&run, std::iter::empty());
        assert_eq!(["secret/a/x", "secret/a/y"].map(|subject| coverage.includes(subject)), [false, true]);
    }
}
