//! A maintenance window, such as `Sat,Sun 22:00-04:00 +01:00`.

use std::{fmt, str::FromStr};

use jiff::{Timestamp, tz::TimeZone};

const DAYS: [&str; 7] = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];
const DAY_MINUTES: i64 = 24 * 60;

#[derive(Debug, Clone)]
pub struct Window {
    text: String,
    /// The days on which it opens, starting with Monday.
    days: [bool; 7],
    opens: i64,
    minutes: i64,
    offset: i64,
}

impl Window {
    pub fn is_open(&self, now: Timestamp) -> bool {
        // Shifted so that the window opens at midnight.
        let shifted =
            TimeZone::UTC.to_datetime(now + jiff::SignedDuration::from_mins(self.offset - self.opens));
        self.days[shifted.weekday().to_monday_zero_offset() as usize]
            && i64::from(shifted.hour()) * 60 + i64::from(shifted.minute()) < self.minutes
    }

    fn parse(text: &str) -> Option<Self> {
        let mut words: Vec<_> = text.split_whitespace().filter(|word| *word != "UTC").collect();
        let offset = match words.pop_if(|word| word.starts_with(['+', '-'])) {
            Some(word) => minute_of(&word[1..])? * if word.starts_with('-') { -1 } else { 1 },
            None => 0,
        };
        let (from, to) = words.pop()?.split_once('-')?;
        let opens = minute_of(from)?;
        let closes = minute_of(to)?;
        let days = match words[..] {
            [] => [true; 7],
            [list] => days_of(list)?,
            _ => return None,
        };
        let minutes = if closes > opens { closes - opens } else { closes - opens + DAY_MINUTES };
        (opens != closes && opens < DAY_MINUTES).then(|| Self {
            text: text.to_owned(),
            days,
            opens,
            minutes,
            offset,
        })
    }
}

fn minute_of(text: &str) -> Option<i64> {
    let (hour, minute) = text.split_once(':')?;
    let hour = i64::from(hour.parse::<u8>().ok()?);
    let minute = i64::from(minute.parse::<u8>().ok()?);
    Some(hour * 60 + minute).filter(|total| minute < 60 && *total <= DAY_MINUTES)
}

fn days_of(list: &str) -> Option<[bool; 7]> {
    let mut days = [false; 7];
    let number = |day: &str| DAYS.iter().position(|name| name.eq_ignore_ascii_case(day));
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let first = number(first)?;
        let last = number(last)?;
        (0..=(last + 7 - first) % 7).for_each(|step| days[(first + step) % 7] = true);
    }
    Some(days)
}

impl FromStr for Window {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text).ok_or_else(|| {
            format!("{text:?} is not a window, such as 02:00-05:00 or \"Mon-Thu,Sat 22:00-04:00 +01:00\"")
        })
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_belongs_to_the_day_on_which_it_opens() {
        // The 25th is a Friday.
        for (window, time, is_open) in [
            ("02:00-05:00", "25T02:00", true),
            ("02:00-05:00", "25T05:00", false),
            ("Fri 22:00-04:00", "26T03:59", true),
            ("Fri 22:00-04:00", "25T03:00", false),
            ("Sat-Mon 00:00-24:00", "28T23:59", true),
            ("Sat,Sun 00:00-02:00 +01:00", "25T23:30", true),
            ("Sat,Sun 00:00-02:00 -01:00", "26T00:30", false),
        ] {
            let now = format!("2026-12-{time}:00Z").parse().unwrap();
            assert_eq!(window.parse::<Window>().unwrap().is_open(now), is_open, "{window} at {time}");
        }
        for bad in ["", "2-5", "02:00-02:00", "Fry 02:00-05:00", "02:00-25:00", "02:00-05:00 Europe/Paris"] {
            assert!(bad.parse::<Window>().is_err(), "{bad}");
        }
    }
}
