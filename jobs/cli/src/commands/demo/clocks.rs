//! A week of simulated clocks, for the report's history.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use keelwatch_results::Outcome;

use super::HOSTS;
use crate::settings::Settings;

pub const PLANTED: &str = "Simulated a week of their clocks:
  node-4 was 45 s fast for half a day, five days ago
  node-6 has been drifting for two days";
const HOURS: i64 = 7 * 24;
const HOURS_BETWEEN_RUNS: i64 = 3;

/// The oldest comes first, and the last is from now. The others are on the hour, so a second demo repeats them.
pub fn week(settings: &Settings) -> Result<Vec<Outcome>> {
    let now = Timestamp::now();
    let step = HOURS_BETWEEN_RUNS * 3_600;
    let last_on_the_hour = Timestamp::from_second((now.as_second() - 60) / step * step)?;
    let earlier = (0..HOURS / HOURS_BETWEEN_RUNS)
        .rev()
        .map(|runs| last_on_the_hour - SignedDuration::from_secs(runs * step));
    let options = settings.clock.options(&settings.shared());
    let audit = |time: Timestamp| {
        let hours_ago = now.duration_since(time).as_hours();
        let offsets = Vec::from_iter(
            (1..=HOSTS).map(|number| (format!("node-{number}"), offset_ms(number, hours_ago))),
        );
        keelwatch_clock::audit_simulated(&offsets, time, &options)
    };
    Ok(earlier.chain([now]).map(audit).collect())
}

fn offset_ms(number: u32, hours_ago: i64) -> i64 {
    match (number, hours_ago) {
        (4, 114..126) => 45_000,
        (6, ..48) => (48 - hours_ago) * -300,
        _ => i64::from(number) * 3 - 12,
    }
}
