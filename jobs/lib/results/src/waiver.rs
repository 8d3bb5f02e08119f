//! Findings that a team has accepted for a stated reason, until a stated date.

use jiff::{Timestamp, civil::Date, tz::TimeZone};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::{Finding, Name, Run, SILENT, Severity, manual};

const EXPIRED: &str = "waiver.expired";

/// `code`, `subject` and `cluster` may hold the wildcards `*` and `?`.
#[derive(Debug, Clone)]
pub struct Waiver {
    pub code: String,
    pub subject: String,
    pub cluster: Option<String>,
    pub terms: Waived,
}

/// Why a finding does not count.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Waived {
    pub reason: String,
    /// The last day on which it holds, in UTC.
    pub expires: Date,
}

/// With none configured, a stored finding keeps the waiver that it was stored with, until that expires.
#[derive(Debug, Clone, Default)]
pub struct Waivers(pub Option<Vec<Waiver>>);

impl Waivers {
    pub fn apply(&self, run: &mut Run, now: Timestamp) {
        if let Some(waivers) = &self.0 {
            run.findings.retain(|finding| finding.code != EXPIRED);
            let expired = waivers.iter().filter(|waiver| !waiver.terms.holds_at(now) && waiver.concerns(run));
            let notes: Vec<_> = expired.map(Waiver::expiry_note).collect();
            run.findings.extend(notes);
        }
        run.findings.iter_mut().for_each(|finding| self.mark(finding, &run.cluster, now));
        run.tidy();
    }

    pub fn mark(&self, finding: &mut Finding, cluster: &Name, now: Timestamp) {
        let terms = match &self.0 {
            None => finding.waiver.take(),
            Some(waivers) => {
                let fitting =
                    waivers.iter().filter(|waiver| waiver.fits(cluster, &finding.code, &finding.subject));
                fitting.map(|waiver| &waiver.terms).max_by_key(|terms| terms.expires).cloned()
            }
        };
        finding.waiver = terms.filter(|terms| terms.holds_at(now) && finding.code != EXPIRED);
    }
}

impl Waived {
    fn holds_at(&self, now: Timestamp) -> bool {
        TimeZone::UTC.to_datetime(now).date() <= self.expires
    }
}

impl Waiver {
    fn fits(&self, cluster: &Name, code: &str, subject: &str) -> bool {
        self.is_for(cluster) && matches(&self.code, code) && matches(&self.subject, subject)
    }

    fn is_for(&self, cluster: &Name) -> bool {
        self.cluster.as_ref().is_none_or(|pattern| matches(pattern, cluster.as_str()))
    }

    fn concerns(&self, run: &Run) -> bool {
        let mut own_codes = manual::codes_matching(&self.code)
            .filter(|code| code.split('.').next() == Some(run.job.as_str()));
        self.is_for(&run.cluster) && own_codes.next().is_some()
            || self.fits(&run.cluster, SILENT, &format!("job/{}", run.job))
    }

    /// This is only `info`, because the findings that the waiver hid now count again.
    fn expiry_note(&self) -> Finding {
        let Self { code, subject, terms: Waived { reason, expires }, .. } = self;
        Finding::new(
            EXPIRED,
            Severity::Info,
            format!("waiver/{code}/{subject}"),
            format!("The waiver of {code} for {subject} expired on {expires}. Its reason was: {reason}"),
            "Remove it from `waivers` in the config, or give it a later date.",
        )
    }
}

fn matches(pattern: &str, text: &str) -> bool {
    WildMatch::new(pattern).matches(text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Status,
        testing::{hour, run},
    };

    fn waivers(subject: &str, cluster: Option<&str>) -> Waivers {
        let terms = Waived { reason: "being replaced".to_owned(), expires: "2026-01-01".parse().unwrap() };
        let cluster = cluster.map(str::to_owned);
        Waivers(Some(vec![Waiver {
            code: "clock.*".to_owned(),
            subject: subject.to_owned(),
            cluster,
            terms,
        }]))
    }

    fn applied(steps: &[(Waivers, i64)]) -> (Status, Vec<String>) {
        let mut run = run(0, &["fail clock.node-skew node/old-1"]);
        steps.iter().for_each(|(waivers, at)| waivers.apply(&mut run, hour(*at)));
        (run.status, run.findings.into_iter().map(|finding| finding.code).collect())
    }

    #[test]
    fn a_waived_finding_stays_but_does_not_count_until_its_last_day_ends() {
        assert_eq!(
            applied(&[(waivers("node/old-*", None), 23)]),
            (Status::Pass, vec!["clock.node-skew".into()])
        );
        assert_eq!(
            applied(&[(waivers("node/old-*", None), 24), (waivers("node/old-*", None), 25)]),
            (Status::Fail, vec!["clock.node-skew".into(), EXPIRED.into()])
        );
    }

    #[test]
    fn a_waiver_is_for_whole_subjects_and_its_own_cluster() {
        assert_eq!(applied(&[(waivers("node/old", None), 0)]).0, Status::Fail);
        assert_eq!(applied(&[(waivers("*", Some("staging")), 0)]).0, Status::Fail);
    }

    #[test]
    fn a_stored_waiver_lasts_until_it_expires_or_the_config_drops_it() {
        let after = |later, at| applied(&[(waivers("*", None), 0), (later, at)]).0;
        assert_eq!(after(Waivers(None), 1), Status::Pass);
        assert_eq!(after(Waivers(None), 24), Status::Fail);
        assert_eq!(after(Waivers(Some(vec![])), 1), Status::Fail);
    }
}
