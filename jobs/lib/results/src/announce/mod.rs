//! Decides which findings to send notifications for, so that each start and each end is announced once.

#[cfg(test)]
mod tests;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{
    Finding, Key, Name, Run, SCHEMA_VERSION, Scope, Severity, Sighting, Status,
    history::findings::LAPSE,
    network::{NODE_DOWN, NODE_UNREACHABLE},
    text,
};

/// A fault that returns within this time is flapping.
const FLAP_MEMORY: SignedDuration = SignedDuration::from_hours(6);
/// A watch sees every flap, so it waits this long before it announces an end.
const WATCH_HOLD: SignedDuration = SignedDuration::from_secs(90);
const MAX_MESSAGE_CHARS: usize = 600;
/// A node that dies is unreachable first, and NotReady a minute later. That is one alert.
const DEAD_NODE_CODES: [&str; 3] = [NODE_UNREACHABLE, "network.node-egress", NODE_DOWN];

/// `CLUSTER/JOB/notified.json`: what has been announced.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Notified {
    schema: u32,
    /// The run that last changed this.
    as_of: Option<(Timestamp, Name)>,
    /// Their start has been announced, and they are not known to be over.
    failures: Vec<Firing>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    resolved: Vec<Resolved>,
    /// Their message could not be sent. They are announced later, even if they are over by then.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    unsent: Vec<Finding>,
}

/// A finding as it was announced.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Alert {
    #[serde(flatten)]
    pub key: Key,
    #[serde(default = "only_severity_of_old_records")]
    pub severity: Severity,
    #[serde(default)]
    pub since: Option<Timestamp>,
    #[serde(default)]
    pub message: String,
    #[serde(default)]
    pub remedy: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Firing {
    #[serde(flatten)]
    alert: Alert,
    scope: Scope,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    unmeasured_since: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    quiet_since: Option<Timestamp>,
    /// The longest that it has stayed away and then returned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    longest_pause: Option<SignedDuration>,
    /// Its message said that it was already over.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_end_told: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Resolved {
    #[serde(flatten)]
    pub alert: Alert,
    /// When the fault ended.
    pub until: Timestamp,
    /// When that was believed.
    pub resolved_at: Timestamp,
}

#[derive(Debug, Default)]
pub struct News {
    /// New or worse. One that has `until` began and ended before it could be announced.
    pub started: Vec<Finding>,
    pub ended: Vec<Resolved>,
}

/// What one run says about a firing alert.
enum Seen<'a> {
    Active(&'a Finding),
    /// It is not over, although it is below the level.
    Lingering,
    QuietSince(Timestamp),
    Unmeasured,
    Waived,
}

/// One run, as notifications see it.
struct Reading<'a> {
    run: &'a Run,
    now: Timestamp,
    /// One that has ended has the worst severity that it had.
    findings: Vec<Finding>,
    sighting: Sighting,
    level: Status,
}

impl Notified {
    pub fn path(run: &Run) -> String {
        format!("{}/{}/notified.json", run.cluster, run.job)
    }

    /// Returns whichever of the two copies was changed last.
    pub fn or_later(self, other: Self) -> Self {
        if other.as_of > self.as_of { other } else { self }
    }

    /// Returns what to announce for this run's findings of `level` or worse, and the state after announcing it.
    pub fn after(&self, run: &Run, level: Status) -> (News, Self) {
        let mut news = News::default();
        if run.scope.is_partial() || self.as_of.as_ref().is_some_and(|(at, name)| (*at, name) > run.order()) {
            return (news, self.clone());
        }
        let reading = Reading::of(run, level, self);
        let mut next = Self { resolved: self.resolved.clone(), ..Self::as_of(run) };
        for firing in &self.failures {
            next.follow(firing.clone(), &reading, &mut news);
        }
        for finding in reading.findings.iter().filter(|finding| finding.status() >= level) {
            if self.failures.iter().chain(&next.failures).all(|known| !known.alert.is_about(finding)) {
                next.begin(finding, &reading, &mut news);
            }
        }
        if (&next.failures, &next.resolved, &next.unsent) == (&self.failures, &self.resolved, &self.unsent) {
            return (news, self.clone());
        }
        next.resolved.retain(|it| reading.now.duration_since(it.resolved_at) < FLAP_MEMORY);
        (news, next)
    }

    /// Returns the state to keep if the message with `news` could not be sent.
    pub fn after_failing_to_send(&self, news: &News, run: &Run) -> Self {
        let with_start =
            |finding: &Finding| Finding { since: finding.since.or(Some(run.started)), ..finding.clone() };
        let unsent = Vec::from_iter(news.started.iter().map(with_start));
        match unsent.iter().map(Finding::key).eq(self.unsent.iter().map(Finding::key)) {
            true => self.clone(),
            false => Self {
                failures: self.failures.clone(),
                resolved: self.resolved.clone(),
                unsent,
                ..Self::as_of(run)
            },
        }
    }

    /// Returns the alerts that fire, and those that recently did, with the time at which they stopped.
    pub fn alerts(&self) -> impl Iterator<Item = (&Alert, Option<Timestamp>)> {
        let firing = || self.failures.iter().map(|firing| &firing.alert);
        let fires_again =
            move |old: &Alert| firing().any(|it| (&it.key, it.severity) == (&old.key, old.severity));
        let resolved = self.resolved.iter().filter(move |it| !fires_again(&it.alert));
        firing().map(|alert| (alert, None)).chain(resolved.map(|it| (&it.alert, Some(it.resolved_at))))
    }

    fn as_of(run: &Run) -> Self {
        Self { schema: SCHEMA_VERSION, as_of: Some((run.order().0, run.run.clone())), ..Self::default() }
    }

    fn follow(&mut self, mut firing: Firing, reading: &Reading, news: &mut News) {
        let now = reading.now;
        let unmeasured_since = firing.unmeasured_since.take();
        match reading.sees(&firing) {
            Seen::Active(finding) => {
                let returned_at =
                    finding.since.filter(|since| Some(*since) > firing.quiet_since).unwrap_or(now);
                let pause = firing.quiet_since.take().map(|since| returned_at.duration_since(since));
                firing.longest_pause = firing.longest_pause.max(pause);
                if std::mem::take(&mut firing.is_end_told) || finding.severity > firing.alert.severity {
                    self.resolve(
                        std::mem::replace(&mut firing.alert, Alert::of(finding, reading.run)),
                        now,
                        now,
                    );
                    news.started.push(finding.clone());
                }
            }
            Seen::Lingering => firing.quiet_since = None,
            Seen::QuietSince(since) if now.duration_since(since) < firing.hold(reading.run) => {
                firing.quiet_since = Some(since)
            }
            Seen::QuietSince(since) => {
                let resolved = self.resolve(firing.alert, since, now);
                return news.ended.extend((!firing.is_end_told).then_some(resolved));
            }
            Seen::Unmeasured if now.duration_since(unmeasured_since.unwrap_or(now)) < LAPSE => {
                firing.unmeasured_since = unmeasured_since.or(Some(now))
            }
            Seen::Unmeasured | Seen::Waived => return drop(self.resolve(firing.alert, now, now)),
        }
        self.failures.push(firing);
    }

    fn begin(&mut self, finding: &Finding, Reading { run, now, .. }: &Reading, news: &mut News) {
        let is_recent = |time: Timestamp| now.duration_since(time) < FLAP_MEMORY;
        let earlier = self.resolved.iter().filter(|it| it.alert.is_about(finding) && is_recent(it.until));
        let last_end = earlier.map(|it| it.until).max();
        // A watch's result lists a fault until the watch ends.
        if finding
            .until
            .is_some_and(|until| Some(until) <= last_end || run.updated.is_some() && !is_recent(until))
        {
            return;
        }
        let firing = Firing {
            alert: Alert::of(finding, run),
            scope: run.scope.clone(),
            unmeasured_since: None,
            quiet_since: finding.until.map(|_| *now),
            longest_pause: last_end.map(|end| now.duration_since(end)),
            is_end_told: finding.until.is_some(),
        };
        let mut finding = finding.clone();
        if last_end.is_some() && finding.until.is_none() {
            let hold = text::duration(firing.hold(run).as_secs() * 1_000);
            finding.message = format!(
                "It is back, and counts as resolved only after {hold} without it. {}",
                finding.message
            );
        }
        news.started.push(finding);
        self.failures.push(firing);
    }

    fn resolve(&mut self, alert: Alert, until: Timestamp, resolved_at: Timestamp) -> Resolved {
        self.resolved.retain(|old| (&old.alert.key, old.alert.severity) != (&alert.key, alert.severity));
        let resolved = Resolved { alert, until, resolved_at };
        self.resolved.push(resolved.clone());
        resolved
    }
}

impl<'a> Reading<'a> {
    fn of(run: &'a Run, level: Status, known: &Notified) -> Self {
        let mut findings = run.findings_at_their_worst();
        let is_gone = |unsent: &&Finding| {
            run.findings.iter().all(|finding| !is_same_fault(&finding.key(), &unsent.key()))
        };
        let gone = known.unsent.iter().filter(is_gone);
        findings.extend(
            gone.map(|finding| Finding { until: finding.until.or(Some(run.started)), ..finding.clone() }),
        );
        findings.sort_by_key(|finding| (finding.until.is_some(), std::cmp::Reverse(finding.until)));
        let subjects = known.failures.iter().map(|firing| firing.alert.key.subject.as_str());
        Self { run, now: run.order().0, findings, sighting: Sighting::of(run, subjects), level }
    }

    fn sees(&self, Firing { alert, scope, quiet_since, .. }: &Firing) -> Seen<'_> {
        let subject = &alert.key.subject;
        let quiet = Seen::QuietSince(quiet_since.unwrap_or(self.now));
        match self.findings.iter().find(|finding| alert.is_about(finding)) {
            Some(finding) if finding.waiver.is_some() => Seen::Waived,
            Some(finding @ Finding { until: None, .. }) if finding.status() >= self.level => {
                Seen::Active(finding)
            }
            Some(Finding { until: Some(until), .. }) if self.run.updated.is_some() => {
                Seen::QuietSince(quiet_since.map_or(*until, |since| since.max(*until)))
            }
            // A fault that comes and goes has not ended, even if this run's last probes worked.
            _ if self.sighting.saw_failures(subject) => Seen::Lingering,
            // An `unknown` finding does not show that a failure has ended, just as a missing measurement does not.
            Some(finding) if finding.status() != Status::Unknown => quiet,
            None if self.sighting.rules_out(subject, scope) => quiet,
            _ => Seen::Unmeasured,
        }
    }
}

impl Alert {
    fn of(finding: &Finding, run: &Run) -> Self {
        Self {
            key: finding.key(),
            severity: finding.severity,
            since: finding.since.or(Some(run.started)),
            message: text::clipped(&finding.message, MAX_MESSAGE_CHARS),
            remedy: finding.remedy.clone(),
        }
    }

    fn is_about(&self, finding: &Finding) -> bool {
        self.key.subject == finding.subject && is_same_fault(&self.key, &finding.key())
    }
}

impl Firing {
    /// How long it must stay away before its end is announced.
    fn hold(&self, run: &Run) -> SignedDuration {
        let least = if run.updated.is_some() { WATCH_HOLD } else { SignedDuration::ZERO };
        self.longest_pause.map_or(least, |pause| least.max(pause.min(FLAP_MEMORY) * 2))
    }
}

fn is_same_fault(a: &Key, b: &Key) -> bool {
    a == b || a.subject == b.subject && [a, b].iter().all(|key| DEAD_NODE_CODES.contains(&key.code.as_str()))
}

fn only_severity_of_old_records() -> Severity {
    Severity::Fail
}
