//! The flags that narrow stored sweeps, which `query` and `report` share.

use anyhow::{Result, ensure};
use clap::Args;
use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use keelwatch_report::Filter;
use wildmatch::WildMatch;

use crate::settings::Span;

#[derive(Args, Clone, Default)]
pub struct WindowArgs {
    /// From this time: 2026-12-25T09:00:00Z, 2026-12-25, or an age such as 2h
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<Timestamp>,

    /// Up to this time
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<Timestamp>,

    /// The source node; * and ? are wildcards
    #[arg(long, value_name = "PATTERN")]
    src: Option<String>,

    /// The destination node or endpoint
    #[arg(long, value_name = "PATTERN")]
    dest: Option<String>,

    /// The job ID, such as tcp-p2p
    #[arg(long, value_name = "PATTERN")]
    job: Option<String>,
}

impl WindowArgs {
    pub fn filter(&self) -> Result<Filter> {
        ensure!(
            self.since.zip(self.until).is_none_or(|(since, until)| since <= until),
            "--since is later than --until"
        );
        // A chart cuts the middle out of a long name.
        let as_printed = |pattern: &String| WildMatch::new(&pattern.replace('…', "*"));
        let [src, dest, job] =
            [&self.src, &self.dest, &self.job].map(|pattern| pattern.as_ref().map(as_printed));
        Ok(Filter { since: self.since, until: self.until, src, dest, job })
    }
}

/// A time with no zone is in UTC, as all results are.
fn time(text: &str) -> Result<Timestamp, String> {
    let in_utc = || TimeZone::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    let ago = || Timestamp::now().checked_sub(text.parse::<Span>().ok()?.0).ok();
    text.parse()
        .ok()
        .or_else(in_utc)
        .or_else(ago)
        .ok_or_else(|| "write 2026-12-25T09:00:00Z, 2026-12-25, or an age such as 2h".to_owned())
}
