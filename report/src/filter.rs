//! The time window and the name patterns that narrow a report or a query.

use jiff::Timestamp;
use keelwatch_results::{network::NetworkData, text};
use wildmatch::WildMatch;

use crate::chart::host_name;

/// Narrows the charts and the aggregate of probes. Of these, only `until` can change a verdict.
#[derive(Debug, Clone, Default)]
pub struct Filter {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub src: Option<WildMatch>,
    pub dest: Option<WildMatch>,
    pub job: Option<WildMatch>,
}

impl Filter {
    pub fn overlaps(&self, [from, to]: [Timestamp; 2]) -> bool {
        self.since.is_none_or(|since| to >= since) && self.until.is_none_or(|until| from <= until)
    }

    pub fn takes_edge(&self, job: &str, src: &str, dest: &str) -> bool {
        takes(&self.job, job) && takes_node(&self.src, src) && takes_node(&self.dest, dest)
    }

    pub(crate) fn names_nodes(&self) -> bool {
        self.src.is_some() || self.dest.is_some()
    }

    /// Describes the filter, so that a filtered page is not mistaken for the full report.
    pub(crate) fn description(&self) -> String {
        let times = [("since", self.since), ("until", self.until)]
            .map(|(word, time)| Some(format!("{word} {}", text::time(time?))));
        let names = [("source", &self.src), ("destination", &self.dest), ("job", &self.job)]
            .map(|(word, pattern)| Some(format!("{word} {}", pattern.as_ref()?)));
        times.into_iter().chain(names).flatten().collect::<Vec<_>>().join(", ")
    }
}

pub(crate) fn takes(pattern: &Option<WildMatch>, name: &str) -> bool {
    pattern.as_ref().is_none_or(|pattern| pattern.matches(name))
}

/// Charts print a node's name without its domain, so that matches too.
fn takes_node(pattern: &Option<WildMatch>, name: &str) -> bool {
    takes(pattern, name) || takes(pattern, host_name(name))
}

/// Whether a sweep had a source, a destination and a job that the filter takes. Without that, an empty list of
/// failures would read as health.
#[derive(Default)]
pub(crate) struct Matches([bool; 3]);

impl Matches {
    pub fn add(&mut self, data: &NetworkData, filter: &Filter) {
        let mut nodes = data.nodes.iter().map(|node| &node.name);
        let endpoints = data.jobs.iter().flat_map(|job| &job.endpoints);
        self.0[1] |= nodes.clone().chain(endpoints).any(|name| takes_node(&filter.dest, name));
        self.0[0] |= nodes.any(|name| takes_node(&filter.src, name));
        self.0[2] |= data.jobs.iter().any(|job| takes(&filter.job, &job.id));
    }

    pub fn complaints(&self, filter: &Filter) -> Vec<String> {
        let flags = [
            ("--src", &filter.src, "node"),
            ("--dest", &filter.dest, "node or endpoint"),
            ("--job", &filter.job, "job"),
        ];
        let unmatched = flags.into_iter().zip(self.0).filter(|(_, is_matched)| !is_matched);
        let sentence = |((flag, pattern, noun), _): ((_, &Option<WildMatch>, _), _)| {
            let pattern = text::printable(&pattern.as_ref()?.to_string());
            Some(format!(
                "{flag} {pattern} matches no {noun} of any sweep in this time, so no probe is shown"
            ))
        };
        unmatched.filter_map(sentence).collect()
    }
}
