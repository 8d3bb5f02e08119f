//! Findings that are alike, as one. The site and the comments group them in the same way.

use std::{cmp::Reverse, collections::BTreeMap};

use keelwatch_results::{ClusterStatus, Finding, Item, State, manual, text};

/// It has at least one item.
pub struct Group<'a> {
    pub items: Vec<&'a Item>,
    /// They have just appeared or got worse, or a baseline lacks them.
    pub is_new: bool,
}

/// What is new comes first, and then the worst. Notes come last, new or not.
pub fn alike<'a>(
    cluster_status: &ClusterStatus,
    items: impl IntoIterator<Item = &'a Item>,
) -> Vec<Group<'a>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for item in items {
        let Item { finding, state, .. } = item;
        let is_new =
            *state <= State::Worse || cluster_status.baseline.is_some() && cluster_status.is_new(item);
        let order = (!finding.counts(), !is_new, Reverse((item.status(), finding.severity)));
        groups.entry((order, &finding.code, *state > State::Ongoing)).or_default().push(item);
    }
    groups.into_iter().map(|(((_, is_old, _), ..), items)| Group { items, is_new: !is_old }).collect()
}

impl<'a> Group<'a> {
    pub fn first(&self) -> &'a Finding {
        &self.items[0].finding
    }

    pub fn title(&self) -> &'a str {
        manual::title(&self.first().code)
    }

    /// The one subject, or text such as "14 nodes".
    pub fn subjects(&self) -> String {
        subjects(&Vec::from_iter(self.items.iter().map(|item| item.finding.subject.as_str())))
    }

    /// Returns `None` if the remedies differ, as when each is a command that names its subject.
    pub fn shared_remedy(&self) -> Option<&'a str> {
        let remedy = &self.first().remedy;
        self.items.iter().all(|item| item.finding.remedy == *remedy).then_some(remedy)
    }
}

pub fn subjects(all: &[&str]) -> String {
    fn kind(subject: &str) -> &str {
        match subject.split('/').collect::<Vec<_>>()[..] {
            ["node", _, "file", ..] => "file",
            [kind, _, ..] if !kind.ends_with('s') => kind,
            _ => "subject",
        }
    }

    match all {
        [only] => (*only).to_owned(),
        [first, rest @ ..] if rest.iter().all(|other| kind(other) == kind(first)) => {
            text::count(all.len(), kind(first))
        }
        _ => text::count(all.len(), "subject"),
    }
}
