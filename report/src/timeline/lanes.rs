//! The timeline over each length of time that a reader can choose.

use std::{cmp::Reverse, collections::BTreeMap};

use jiff::{SignedDuration, Timestamp};
use keelwatch_results::{Spell, Status, changes::ChangeKind, manual, text};
use serde::Serialize;

use super::{MapLinks, Timeline, axis::Axis, span_of};
use crate::{
    Error,
    chart::{self, Layout},
    groups,
    rows::Rows,
    section::Figure,
};

const RANGES: [(&str, i64); 4] = [("2 hours", 2), ("24 hours", 24), ("7 days", 7 * 24), ("30 days", 30 * 24)];
/// A code with more subjects than this has one lane for all of them.
const SUBJECTS_APART: usize = 3;
const MAX_LANES: usize = 12;
/// Bars that are closer than this share of the axis are drawn as one.
const FINEST: f64 = 0.004;

#[derive(Serialize)]
pub struct Range {
    name: &'static str,
    is_default: bool,
    caption: String,
    ticks: Vec<(f64, String)>,
    lanes: Vec<Lane>,
}

#[derive(Serialize)]
struct Lane {
    title: String,
    subject: String,
    bars: Vec<Bar>,
}

#[derive(Serialize)]
struct Bar {
    /// Its ends, as shares of the axis.
    shares: [f64; 2],
    /// A change is a pass.
    status: Status,
    text: String,
    /// How many more bars it stands for.
    more: usize,
    link: Option<String>,
}

impl Timeline {
    /// Shortest first. The last is the whole history.
    pub fn ranges(&self, now: Timestamp, map_of: MapLinks) -> Vec<Range> {
        let Some([first, last]) = self.span else { return Vec::new() };
        let end = now.max(last);
        let recent = RANGES.into_iter().filter_map(|(name, hours)| {
            let from = end.checked_sub(SignedDuration::from_hours(hours)).ok()?;
            (first < from && from < last).then_some((name, [from, end]))
        });
        let spans = Vec::from_iter(recent.chain([("All", [first, last])]));
        // The default has a day at least, and reaches back to the start of the latest incident.
        let latest = self.incidents.last().map_or(end, |spell| spell.started);
        let is_enough = |(_, [from, to]): &(_, [Timestamp; 2])| {
            *from <= latest && to.duration_since(*from).as_hours() >= 24
        };
        let default = spans.iter().position(is_enough).unwrap_or(spans.len() - 1);
        let range = |(at, (name, span)): (usize, (&'static str, [Timestamp; 2]))| {
            let axis = Axis::new(span);
            Range {
                name,
                is_default: at == default,
                caption: format!("From {} to {}.", text::time(span[0]), text::time(span[1])),
                ticks: axis.ticks(),
                lanes: self.lanes(span, &axis, map_of),
            }
        };
        let ranges = Vec::from_iter(spans.into_iter().enumerate().map(range));
        if ranges.iter().all(|range| range.lanes.is_empty()) { Vec::new() } else { ranges }
    }

    fn lanes(&self, [from, to]: [Timestamp; 2], axis: &Axis, map_of: MapLinks) -> Vec<Lane> {
        let is_in_view = |span: [Timestamp; 2]| span[1] >= from && span[0] <= to;
        let bar = |span: [Timestamp; 2], status, what: String| {
            let [start, end] = span.map(text::time_to_the_second);
            let text = if start == end {
                format!("{what}, at {start}")
            } else {
                format!("{what}, from {start} to {end}")
            };
            is_in_view(span).then(|| Bar {
                shares: span.map(|time| axis.share(time)),
                status,
                text,
                more: 0,
                link: None,
            })
        };
        let of_incident = |spell: &&Spell| {
            let bar = bar(
                spell.span(),
                spell.severity.into(),
                format!("{}: {}", spell.severity.as_str(), spell.subject),
            )?;
            Some(Bar { link: map_of(spell), ..bar })
        };
        let incidents = self.incidents.iter().filter(|spell| !spell.waived && is_in_view(spell.span()));
        let of_incidents = by_lane(incidents)
            .into_iter()
            .map(|(title, subject, spells)| Lane::of(&title, subject, spells.iter().filter_map(of_incident)));

        let changes = |kinds: &'static [ChangeKind]| {
            let own = self.changes.iter().filter(|change| kinds.contains(&change.kind));
            own.filter_map(|change| bar([change.at; 2], Status::Pass, change.describe()))
        };
        let rotations = self
            .rotations
            .iter()
            .filter_map(|(id, span)| bar(*span, Status::Pass, format!("the rotation {id}")));
        let gaps = self.gaps.iter().filter_map(|gap| bar(span_of(gap), Status::Unknown, gap.reason.clone()));
        // They are named beside their lane too, since a phone cannot point at a bar.
        let deploys =
            self.changes.iter().rev().filter(|it| it.kind == ChangeKind::Deploy && is_in_view([it.at; 2]));
        let deploys = Vec::from_iter(deploys.map(|change| &change.to));
        let rotation_ids =
            Vec::from_iter(self.rotations.iter().filter(|(_, span)| is_in_view(**span)).map(|(id, _)| id));
        let others = [
            Lane::of("Not watched", String::new(), gaps),
            Lane::of("Deploys", text::some_of(&deploys), changes(&[ChangeKind::Deploy])),
            Lane::of(
                "Rotations",
                text::some_of(&rotation_ids),
                rotations.chain(changes(&[ChangeKind::Rotation])),
            ),
            Lane::of(
                "Reboots and upgrades",
                String::new(),
                changes(&[ChangeKind::Reboot, ChangeKind::Kubelet, ChangeKind::Kernel]),
            ),
        ];
        of_incidents.chain(others).filter(|lane| !lane.bars.is_empty()).collect()
    }

    /// The default range, for outputs that take only images.
    pub fn figure(&self, now: Timestamp) -> Result<Option<Figure>, Error> {
        let Some(range) = self.ranges(now, &|_| None).into_iter().find(|range| range.is_default) else {
            return Ok(None);
        };
        let labels =
            range.lanes.iter().map(|lane| [format!("{} {}", lane.title, lane.subject), String::new()]);
        let rows = Rows::new(Layout::Wide, labels);
        let svg = chart::draw(Layout::Wide, rows.height(), |canvas| {
            rows.draw_frame(
                canvas,
                range.ticks.iter().map(|(share, label)| (rows.x(*share), label.clone())),
                "UTC",
            );
            for (row, lane) in range.lanes.iter().enumerate() {
                lane.bars.iter().for_each(|bar| rows.draw_bar(canvas, row, bar.shares, bar.status));
            }
        })?;
        let caption =
            format!("{} Red is a failure, amber a warning, grey unknown, and blue a change.", range.caption);
        Ok(Some(Figure::only_as_file("Timeline", caption, "timeline", svg)))
    }
}

/// Each lane's title, subject and incidents, the worst first. The last lane has all that there is no room for.
fn by_lane<'a>(incidents: impl Iterator<Item = &'a Spell>) -> Vec<(String, String, Vec<&'a Spell>)> {
    let mut by_code = BTreeMap::<&str, BTreeMap<&str, Vec<&Spell>>>::new();
    incidents.for_each(|it| by_code.entry(&it.code).or_default().entry(&it.subject).or_default().push(it));
    let mut lanes = Vec::new();
    for (code, by_subject) in by_code {
        let title = || manual::title(code).to_owned();
        if by_subject.len() > SUBJECTS_APART {
            let subjects = groups::subjects(&Vec::from_iter(by_subject.keys().copied()));
            lanes.push((title(), subjects, by_subject.into_values().flatten().collect()));
        } else {
            lanes.extend(
                by_subject.into_iter().map(|(subject, spells)| (title(), subject.to_owned(), spells)),
            );
        }
    }
    lanes.sort_by_cached_key(|(.., spells): &(_, _, Vec<&Spell>)| {
        Reverse(spells.iter().map(|it| (it.severity, it.last_seen)).max())
    });
    if lanes.len() > MAX_LANES {
        let rest = lanes.split_off(MAX_LANES - 1);
        let title = text::count(rest.len(), "other problem");
        lanes.push((title, String::new(), rest.into_iter().flat_map(|(.., spells)| spells).collect()));
    }
    lanes
}

impl Lane {
    /// The worst bars come last, and so are drawn on top.
    fn of(title: &str, subject: String, bars: impl Iterator<Item = Bar>) -> Self {
        let mut bars = Vec::from_iter(bars);
        bars.sort_by(|a, b| a.status.cmp(&b.status).then(a.shares[0].total_cmp(&b.shares[0])));
        bars.dedup_by(|next, kept| {
            let touches = next.status == kept.status && next.shares[0] < kept.shares[1] + FINEST;
            if touches {
                kept.shares[1] = kept.shares[1].max(next.shares[1]);
                kept.more += 1;
            }
            touches
        });
        Self { title: title.to_owned(), subject, bars }
    }
}
