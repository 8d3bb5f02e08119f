//! A cluster's findings, as cards and tables.

use std::collections::BTreeMap;

use keelwatch_results::{ClusterStatus, Finding, Item, Key, Severity, State, manual};
use serde::Serialize;

use crate::{
    Table,
    groups::{self, Group},
    section::Cell,
};

const MEMBERS_IN_A_GROUP: usize = 1_000;
const RESOLVED_ROWS: usize = 200;

#[derive(Serialize)]
pub struct Findings<'a> {
    /// How many are in each state.
    counts: Vec<(usize, &'static str)>,
    open: Vec<Card<'a>>,
    waived: Vec<Card<'a>>,
    resolved: Table,
}

/// Findings that are alike.
#[derive(Serialize)]
struct Card<'a> {
    id: String,
    title: &'a str,
    subjects: String,
    code: &'a str,
    severity: Severity,
    is_new: bool,
    story: String,
    /// The anchor of the code's section on this page. It is `None` for a code that only a newer keelwatch knows.
    explanation: Option<String>,
    /// It is set if all members have the same.
    remedy: Option<&'a str>,
    members: Vec<Member<'a>>,
    unlisted: usize,
}

#[derive(Serialize)]
struct Member<'a> {
    finding: &'a Finding,
    story: String,
    place: Option<String>,
    evidence: Option<Table>,
    /// What other audits say of a node that is down.
    folded: Vec<&'a Finding>,
}

impl<'a> Findings<'a> {
    pub fn of(cluster_status: &'a ClusterStatus, evidence: &BTreeMap<&Key, &Table>) -> Self {
        let (waived, open): (Vec<_>, Vec<_>) =
            cluster_status.listed().partition(|item| item.finding.waiver.is_some());
        let resolved =
            Vec::from_iter(cluster_status.items.iter().filter(|item| item.state == State::Resolved));
        let in_state = |states: &[State]| open.iter().filter(|item| states.contains(&item.state)).count();
        let is_just_resolved =
            |item: &&&Item| cluster_status.runs.iter().any(|run| item.missing_since == Some(run.started));
        let counts = [
            (in_state(&[State::New, State::Worse]), "new or worse"),
            (in_state(&[State::Ongoing]), "ongoing"),
            (in_state(&[State::Unmeasured]), "not measured again"),
            (resolved.iter().filter(is_just_resolved).count(), "just resolved"),
        ];
        let [open, waived] = [open, waived].map(|items| {
            groups::alike(cluster_status, items)
                .iter()
                .map(|group| Card::of(cluster_status, group, evidence))
                .collect()
        });
        Self {
            counts: counts.into_iter().filter(|(number, _)| *number > 0).collect(),
            open,
            waived,
            resolved: resolved_table(&resolved),
        }
    }
}

impl<'a> Card<'a> {
    fn of(cluster_status: &'a ClusterStatus, group: &Group<'a>, evidence: &BTreeMap<&Key, &Table>) -> Self {
        let Finding { code, severity, .. } = group.first();
        let member = |item: &&'a Item| Member {
            finding: &item.finding,
            story: state_text(cluster_status, item),
            place: item.finding.location.as_ref().map(ToString::to_string),
            evidence: evidence.get(&item.finding.key()).copied().cloned(),
            folded: cluster_status.folded_into(item).map(|other| &other.finding).collect(),
        };
        Self {
            id: anchor(group),
            title: group.title(),
            subjects: group.subjects(),
            code,
            severity: *severity,
            is_new: group.is_new,
            story: story(cluster_status, group),
            explanation: manual::section(code).map(|_| manual::anchor(code)),
            remedy: group.shared_remedy(),
            members: group.items.iter().take(MEMBERS_IN_A_GROUP).map(member).collect(),
            unlisted: group.items.len().saturating_sub(MEMBERS_IN_A_GROUP),
        }
    }
}

/// It differs for each group of a cluster, and stays the same from one report to the next while the group does.
pub fn anchor(group: &Group) -> String {
    let first = group.items[0];
    let words = [
        (group.is_new, "-new"),
        (first.state == State::Unmeasured, "-unmeasured"),
        (first.finding.waiver.is_some(), "-waived"),
    ];
    let words = String::from_iter(words.into_iter().filter(|(applies, _)| *applies).map(|(_, word)| word));
    format!("{}-{}{words}", first.finding.severity.as_str(), manual::anchor(&first.finding.code))
}

/// That of the member which has been open the longest.
pub fn story(cluster_status: &ClusterStatus, group: &Group) -> String {
    group
        .items
        .iter()
        .min_by_key(|item| item.since)
        .map_or(String::new(), |item| state_text(cluster_status, item))
}

fn state_text(cluster_status: &ClusterStatus, item: &Item) -> String {
    let verdict = match cluster_status.is_new(item) {
        _ if cluster_status.baseline.is_none() || !item.finding.counts() => "",
        true if item.state <= State::Worse => "",
        true => ", not accepted",
        false => ", accepted",
    };
    format!("{}{verdict}", item.describe_state())
}

fn resolved_table(resolved: &[&Item]) -> Table {
    let title = match resolved.len() {
        ..=RESOLVED_ROWS => "Resolved, the newest first".to_owned(),
        all => format!("The newest {RESOLVED_ROWS} of {all} resolved findings"),
    };
    let row = |item: &&Item| {
        [
            Cell::severity(item.worst),
            Cell::text(manual::title(&item.finding.code)),
            Cell::text(&item.finding.subject),
            Cell::time("", item.finding.since.unwrap_or(item.since)),
            Cell::time("", item.finding.until.or(item.missing_since).unwrap_or(item.last_seen)),
            Cell::text(&item.finding.message),
        ]
    };
    let columns = ["Worst", "Problem", "Subject", "First seen", "Resolved", "Last message"];
    Table::new(title, columns, resolved.iter().take(RESOLVED_ROWS).map(row))
}
