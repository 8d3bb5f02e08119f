//! The time window and the name patterns that narrow a report or a query.

use jiff::Timestamp;
use keelwatch_results::text;
use wildmatch::WildMatch;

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
        takes(&self.job, job) && takes(&self.src, src) && takes(&self.dest, dest)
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
