//! The incidents and gaps of many runs, as a table and a timeline.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use keelwatch_results::{
    Key, Run, Status,
    network::{Incident, NetworkData, WatchGap},
    text,
};

use crate::{
    Error, Filter,
    chart::{self, Align, Canvas, GRID, INK, MUTED, WIDTH, shorten, status_colour},
    section::{Cell, Figure, Table},
};

const MAX_TABLE_ROWS: usize = 200;
const MAX_CHART_ROWS: usize = 15;
const CHART_TIME: SignedDuration = SignedDuration::from_hours(24);
const LEFT: i32 = 300;
const RIGHT: i32 = WIDTH - 40;
const ROW_HEIGHT: i32 = 24;

#[derive(Default)]
pub struct Incidents {
    /// Each with the time up to which it is known to have lasted.
    by_fault: BTreeMap<Key, Vec<(Incident, Timestamp)>>,
    gaps: Vec<(WatchGap, Timestamp)>,
    /// The time of each run that probed without a break.
    watched: Vec<[Timestamp; 2]>,
    changes: BTreeSet<(Timestamp, String)>,
}

impl Incidents {
    pub fn add(&mut self, run: &Run, data: &NetworkData, filter: &Filter) {
        if run.updated.is_some() || !data.incidents.is_empty() {
            self.watched.push([run.started, run.finished]);
            self.changes.extend(run.changes.iter().map(|change| (change.at, change.describe())));
        }
        for incident in &data.incidents {
            let until = incident.ended.unwrap_or(run.finished).max(incident.started);
            if filter.overlaps([incident.started, until]) {
                self.add_incident(incident.clone(), until);
            }
        }
        let gaps = data.gaps.iter().map(|gap| (gap.clone(), gap.ended.unwrap_or(run.finished)));
        self.gaps.extend(gaps.filter(|(gap, until)| filter.overlaps([gap.started, *until])));
    }

    /// Watches that overlap, or that continue each other, list the same incident.
    fn add_incident(&mut self, mut incident: Incident, mut until: Timestamp) {
        let own = self.by_fault.entry(incident.key()).or_default();
        let started = incident.started;
        let overlapping: Vec<_> =
            own.extract_if(.., |(other, to)| other.started <= until && started <= *to).collect();
        for (other, other_until) in overlapping {
            let (started, may_be_older) =
                (incident.started, incident.may_be_older).min((other.started, other.may_be_older));
            let severity = incident.severity.max(other.severity);
            if (other_until, other.ended) > (until, incident.ended) {
                (incident, until) = (other, other_until);
            }
            incident = Incident { started, may_be_older, severity, ..incident };
        }
        own.push((incident, until));
    }

    pub fn table(&self) -> Table {
        let time = |time: Timestamp| Cell::text(text::time_to_the_second(time));
        let length = |from: Timestamp, to: Timestamp| {
            Cell::measure(to.duration_since(from).as_secs(), text::time_between(from, to))
        };
        let end = |ended: Option<Timestamp>, until| {
            ended.map_or(Cell::text(format!("not by {}", text::time_to_the_second(until))), time)
        };
        let incidents = self.by_fault.values().flatten().map(|(it, until)| {
            let started = if it.may_be_older {
                Cell::text(format!("by {}", time(it.started).text))
            } else {
                time(it.started)
            };
            let [code, subject] = [&it.code, &it.subject].map(Cell::text);
            (
                it.started,
                [
                    Cell::status(it.severity.into()),
                    subject,
                    code,
                    started,
                    end(it.ended, *until),
                    length(it.started, *until),
                ],
            )
        });
        let gaps = self.gaps.iter().map(|(gap, until)| {
            let subject =
                Cell::text(gap.node.as_ref().map_or("cluster".to_owned(), |node| format!("node/{node}")));
            let what = Cell::text(format!("not watched: {}", gap.reason));
            (
                gap.started,
                [
                    Cell::status(Status::Unknown),
                    subject,
                    what,
                    time(gap.started),
                    end(gap.ended, *until),
                    length(gap.started, *until),
                ],
            )
        });
        let mut rows: Vec<_> = incidents.chain(gaps).collect();
        rows.sort_by_key(|(started, _)| std::cmp::Reverse(*started));
        let title = match rows.len() {
            ..=MAX_TABLE_ROWS => "Incidents and gaps".to_owned(),
            all => format!("The latest {MAX_TABLE_ROWS} of {all} incidents and gaps"),
        };
        let rows = rows.into_iter().take(MAX_TABLE_ROWS).map(|(_, row)| row);
        Table::new(title, ["Worst", "Subject", "What", "Started", "Ended", "Length"], rows).unfolded()
    }

    pub fn figure(&self) -> Result<Option<Figure>, Error> {
        let Some(to) = self.watched.iter().map(|[_, to]| *to).max() else { return Ok(None) };
        let from = self.watched.iter().map(|[from, _]| *from).fold(to, Timestamp::min).max(to - CHART_TIME);
        let last_seen = |own: &[(Incident, Timestamp)]| own.iter().map(|(_, until)| *until).max();
        let mut faults: Vec<_> =
            self.by_fault.iter().filter(|(_, own)| last_seen(own) >= Some(from)).collect();
        faults.sort_by_key(|(_, own)| std::cmp::Reverse(last_seen(own)));
        faults.truncate(MAX_CHART_ROWS);

        let axis = Axis { from, seconds: to.duration_since(from).as_secs().max(4) };
        let bottom = 8 + ROW_HEIGHT * (faults.len() as i32 + 1);
        let changes: Vec<_> = self.changes.iter().filter(|(at, _)| (from..=to).contains(at)).collect();
        let svg = chart::draw(bottom + 28, |canvas| {
            axis.draw(canvas, bottom);
            let y = 8 + ROW_HEIGHT / 2;
            canvas.text("watched", (8, y), Align::Left, MUTED);
            self.watched.iter().for_each(|span| axis.bar(canvas, *span, y, 3, Status::Pass));
            let of_nodes = self.gaps.iter().filter(|(gap, _)| gap.node.is_some());
            of_nodes.for_each(|(gap, until)| axis.bar(canvas, [gap.started, *until], y, 6, Status::Unknown));
            for ((key, own), y) in faults.iter().zip((y + ROW_HEIGHT..).step_by(ROW_HEIGHT as usize)) {
                let label =
                    format!("{} {}", shorten(&key.subject, 26), key.code.trim_start_matches("network."));
                canvas.text(&label, (8, y), Align::Left, INK);
                own.iter()
                    .for_each(|(it, until)| axis.bar(canvas, [it.started, *until], y, 7, it.severity.into()));
            }
            changes.iter().for_each(|(at, _)| canvas.dashed((axis.x(*at), 4), (axis.x(*at), bottom), INK));
        })?;
        let mut caption = format!(
            "From {}, in UTC. Red is a failure and amber a warning. In the first row, blank is time that nobody watched, \
             and grey is time in which some node was not watched.",
            text::time(from)
        );
        let described: Vec<_> =
            changes.iter().map(|(at, what)| format!("{what} at {}", at.strftime("%H:%M:%S"))).collect();
        caption.extend(
            (!changes.is_empty())
                .then(|| format!(" Dashed lines mark changes: {}.", text::some_of(&described))),
        );
        Ok(Some(Figure::of("Incidents", caption, "network-incidents", svg)))
    }
}

struct Axis {
    from: Timestamp,
    seconds: i64,
}

impl Axis {
    fn x(&self, at: Timestamp) -> i32 {
        let share = at.duration_since(self.from).as_secs_f64() / self.seconds as f64;
        LEFT + (share.clamp(0.0, 1.0) * f64::from(RIGHT - LEFT)) as i32
    }

    fn draw(&self, canvas: &mut Canvas, bottom: i32) {
        for at in (0..=4).map(|quarter| self.from + SignedDuration::from_secs(self.seconds * quarter / 4)) {
            canvas.line([(self.x(at), 4), (self.x(at), bottom)], GRID, 1);
            canvas.text(
                &at.strftime("%H:%M:%S").to_string(),
                (self.x(at), bottom + 14),
                Align::Centre,
                MUTED,
            );
        }
    }

    fn bar(&self, canvas: &mut Canvas, [from, to]: [Timestamp; 2], y: i32, half_height: i32, status: Status) {
        if to >= self.from {
            let [left, right] = [self.x(from), self.x(to).max(self.x(from) + 2)];
            let [top, bottom] = [y - half_height, y + half_height];
            canvas.shade(
                [(left, top), (right, top), (right, bottom), (left, bottom)],
                status_colour(status),
                1.0,
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use keelwatch_results::{
        Severity,
        testing::{hour, run},
    };

    use super::*;

    #[test]
    fn an_incident_that_three_watches_list_is_one_row_in_whatever_order_they_come() {
        let watch = |at: i64, ended: Option<Timestamp>| {
            let incident = Incident {
                code: "network.link".to_owned(),
                subject: "link/a/b".to_owned(),
                severity: Severity::Fail,
                started: hour(0),
                may_be_older: false,
                ended,
                evidence: String::new(),
            };
            (
                Run { finished: hour(at + 1), ..run(at, &[]) },
                NetworkData { incidents: vec![incident], ..Default::default() },
            )
        };
        let mut incidents = Incidents::default();
        for (run, data) in [watch(1, None), watch(2, Some(hour(2))), watch(0, None)] {
            incidents.add(&run, &data, &Filter::default());
        }
        let [row] = &incidents.table().rows[..] else { panic!("not one row") };
        assert_eq!([&row[4].text, &row[5].text], ["2026-01-01 02:00:00 UTC", "2 h"]);
    }
}
