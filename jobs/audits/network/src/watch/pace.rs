//! Chooses the next moment to judge, so that a watch that was short of CPU passes over none. It does no I/O.

use keelwatch_agent::patrol::TICK_MS;

use super::Ms;

const TICK: Ms = TICK_MS as Ms;
/// After a pause this long, the agents' latest reports are probably still unread.
const STALL: Ms = 2 * TICK;
/// A watch that has run steadily for this long has read them. An agent that is still silent is out of reach.
const TIME_TO_READ: Ms = 4 * TICK;
/// An outage of 10 s shows for 7 s, and must be in two verdicts.
const LONGEST_STEP: Ms = 3 * TICK;
/// A watch that is further behind than this passes over that time, and reports it as a gap.
const MAX_BACKLOG: Ms = 120_000;

#[derive(Default)]
pub struct Pace {
    called_at: Option<Ms>,
    stalled_at: Option<Ms>,
    /// The time of the last verdict, as if it had been made punctually.
    reached: Option<Ms>,
    passed_over: Vec<(Ms, Ms)>,
}

impl Pace {
    /// Returns the time of the next verdict, if one is due. Most agents have reported up to `reported_until`.
    pub fn advance(&mut self, wall_time: Ms, reported_until: Option<Ms>) -> Option<Ms> {
        let pause = wall_time - self.called_at.replace(wall_time).unwrap_or(wall_time);
        if pause >= STALL {
            self.stalled_at = Some(wall_time);
        }
        let has_unread_reports = self.stalled_at.is_some_and(|at| wall_time - at < TIME_TO_READ);
        let latest =
            reported_until.filter(|_| has_unread_reports).map_or(wall_time, |at| wall_time.min(at + TICK));
        let next = match self.reached {
            None => wall_time,
            Some(reached) if wall_time - reached > MAX_BACKLOG => {
                self.passed_over.push((reached, wall_time));
                wall_time
            }
            Some(reached) if latest - reached < TICK / 2 => return None,
            // If verdicts take long to make, they must be further apart for the watch to catch up.
            Some(reached) => latest.min(reached + (2 * pause).clamp(TICK, LONGEST_STEP)),
        };
        self.reached = Some(next);
        Some(next)
    }

    /// Returns the times without verdicts. The last has no end if the watch is behind by `patience` or more.
    pub fn gaps(&self, now: Ms, patience: Ms) -> impl Iterator<Item = (Ms, Option<Ms>)> {
        let behind = self.reached.filter(|reached| now - reached >= patience).map(|from| (from, None));
        self.passed_over.iter().map(|(from, until)| (*from, Some(*until))).chain(behind)
    }
}
