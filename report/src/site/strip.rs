//! A status for each stretch of time, as on a status page.

use jiff::{SignedDuration, Timestamp, tz::TimeZone};
use keelwatch_results::{DEFAULT_MAX_AGE, JobHistory, Past, Run, Spell, Status, text};
use serde::Serialize;

use crate::Filter;

const DAYS: i64 = 30;
const DAY_SECONDS: i64 = 86_400;
const MAX_MARKS: usize = 60;

#[derive(Clone, Serialize)]
pub struct Mark {
    /// It is `None` if nothing is known.
    pub status: Option<Status>,
    text: String,
}

/// Oldest first. A day on which an audit should have reported, and did not, is never a pass.
pub fn last_days(jobs: &[(&JobHistory, Past)], status_now: Status, now: Timestamp) -> Vec<Mark> {
    let today = now.as_second().div_euclid(DAY_SECONDS);
    let mark = |number: i64| {
        let from = Timestamp::from_second(number * DAY_SECONDS).unwrap_or(now);
        let to = (from + SignedDuration::from_secs(DAY_SECONDS - 1)).min(now);
        let (mut status, mut silent) = ((number == today).then_some(status_now), Vec::new());
        for (job, past) in jobs.iter().filter(|(job, _)| job.latest.is_audit()) {
            status = status.max(worst_between(past, [from, to]));
            let last_run = past.days.iter().map(|day| day.between[1]).rfind(|time| *time <= to);
            let is_overdue = |last: Timestamp| {
                last < from
                    && to.duration_since(last).unsigned_abs()
                        > job.series().longest_usual_silence().unwrap_or(DEFAULT_MAX_AGE)
            };
            silent.extend(last_run.is_some_and(is_overdue).then_some(job.latest.job.as_str()));
        }
        let status =
            status.map(|status| if silent.is_empty() { status } else { status.max(Status::Unknown) });
        let mut text = format!(
            "{}: {}",
            TimeZone::UTC.to_datetime(from).date(),
            status.map_or("no runs", Status::as_str)
        );
        text.extend(
            (status.is_some() && !silent.is_empty())
                .then(|| format!(", and no run of {}", silent.join(", "))),
        );
        Mark { status, text }
    };
    (today - DAYS + 1..=today).map(mark).collect()
}

/// A failure that no run measured in this time leaves it unknown.
fn worst_between(past: &Past, [from, to]: [Timestamp; 2]) -> Option<Status> {
    let of_runs =
        past.days.iter().filter(|day| (from..=to).contains(&day.between[0])).map(|day| day.status).max();
    let of_incident = |spell: &Spell| match Status::from(spell.severity) {
        status if spell.started <= to && spell.last_seen >= from => Some(status),
        _ => of_runs.filter(|_| spell.may_cover([to; 2])).map(|_| Status::Unknown),
    };
    past.incidents.iter().filter(|spell| !spell.waived).map(of_incident).fold(of_runs, Option::max)
}

/// All the runs that can be compared with one.
#[derive(Serialize)]
pub struct Runs {
    caption: String,
    marks: Vec<Mark>,
}

impl Runs {
    pub fn of(job: &JobHistory, latest: &Run, filter: &Filter) -> Self {
        let series = job.series_of(latest);
        let thinned = series
            .thinned()
            .into_iter()
            .flat_map(|it| &it.past.days)
            .map(|day| (day.between, day.runs, day.status));
        let whole = series.sightings();
        let all = thinned.chain(whole.map(|run| ([run.started; 2], 1, run.status)));
        let all = Vec::from_iter(all.filter(|(span, ..)| filter.overlaps(*span)));
        let total = all.iter().fold(0, |sum: usize, (_, runs, _)| sum.saturating_add(*runs));
        let times = || all.iter().flat_map(|(span, ..)| *span);
        let Some((first, last)) = times().min().zip(times().max()) else {
            return Self { caption: "No runs in this time".to_owned(), marks: Vec::new() };
        };
        let caption = format!("{} since {}", text::count(total, "run"), text::time(first));
        let mark = |from: Timestamp, status: Option<Status>| Mark {
            status,
            text: format!("{}: {}", text::time(from), status.map_or("no runs", Status::as_str)),
        };
        if total <= MAX_MARKS && total == all.len() {
            return Self {
                caption,
                marks: all.iter().map(|([at, _], _, status)| mark(*at, Some(*status))).collect(),
            };
        }
        let seconds = last.duration_since(first).as_secs() / MAX_MARKS as i64 + 1;
        let mut worst = [None; MAX_MARKS];
        for (span, _, status) in &all {
            let [from, to] = span.map(|time| (time.duration_since(first).as_secs() / seconds) as usize);
            worst[from.min(to)..=to].iter_mut().for_each(|own| *own = (*own).max(Some(*status)));
        }
        Self {
            caption: format!("{caption}. Each mark is the worst of {}", text::duration(seconds * 1_000)),
            marks: worst
                .into_iter()
                .zip(0..)
                .map(|(status, at)| mark(first + SignedDuration::from_secs(seconds * at), status))
                .collect(),
        }
    }
}
