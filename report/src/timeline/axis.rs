//! A time axis with round ticks, in UTC.

use jiff::Timestamp;

const MINUTE: i64 = 60;
const HOUR: i64 = 60 * MINUTE;
const DAY: i64 = 24 * HOUR;
const STEPS: [i64; 14] = [
    MINUTE,
    2 * MINUTE,
    5 * MINUTE,
    15 * MINUTE,
    30 * MINUTE,
    HOUR,
    3 * HOUR,
    6 * HOUR,
    12 * HOUR,
    DAY,
    2 * DAY,
    7 * DAY,
    30 * DAY,
    91 * DAY,
];
/// This many labels fit on a phone.
const MAX_TICKS: i64 = 5;

pub struct Axis {
    from: i64,
    seconds: i64,
}

impl Axis {
    /// It is at least four minutes long, so that it has ticks.
    pub fn new([from, to]: [Timestamp; 2]) -> Self {
        let seconds = (to.as_second() - from.as_second()).max(4 * MINUTE);
        Self { from: to.as_second() - seconds, seconds }
    }

    /// From 0 at the start to 1 at the end.
    pub fn share(&self, time: Timestamp) -> f64 {
        ((time.as_second() - self.from) as f64 / self.seconds as f64).clamp(0.0, 1.0)
    }

    /// Each tick's share, and its label.
    pub fn ticks(&self) -> Vec<(f64, String)> {
        let step = STEPS.into_iter().find(|step| self.seconds / step < MAX_TICKS).unwrap_or(self.seconds / 4);
        let first = self.from.div_euclid(step) + 1;
        let times =
            (first..).map(|count| count * step).take_while(|second| *second <= self.from + self.seconds);
        let tick = |second: i64| {
            let time = Timestamp::from_second(second).ok()?;
            let format = match step {
                ..DAY if second % DAY != 0 => "%H:%M",
                _ if self.seconds > 360 * DAY => "%b %Y",
                _ => "%b %-d",
            };
            Some((self.share(time), time.strftime(format).to_string()))
        };
        times.filter_map(tick).collect()
    }
}

#[cfg(test)]
mod tests {
    use keelwatch_results::testing::hour;

    use super::*;

    #[test]
    fn ticks_are_round_and_midnight_is_its_date() {
        let ticks = Axis::new([hour(15), hour(39)]).ticks();
        assert_eq!(
            Vec::from_iter(ticks.iter().map(|(_, label)| label)),
            ["18:00", "Jan 2", "06:00", "12:00"]
        );
        assert_eq!(ticks[0].0, 0.125);
    }
}
