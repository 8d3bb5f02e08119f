//! What the user asked for, and what that means for the rotation on record.

use std::num::NonZeroUsize;

use jiff::Timestamp;
use keelwatch_results::{Name, rotation::RotationState};

use crate::{Error, Kind, Record, Window};

/// A forward rotation or a rollback, and how far and how fast it may go.
pub struct Request<K: Kind> {
    /// A rollback may leave it out.
    pub id: Option<Name>,
    pub rollback: bool,
    pub until: K::StageName,
    pub only_host: Option<String>,
    pub window: Option<Window>,
    pub parallel_workers: NonZeroUsize,
    pub parallel_workloads: NonZeroUsize,
    /// The flags that a later command must repeat. They are stored and shown, so they must hold no secret.
    pub flags: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    Begin,
    Resume,
    TurnBack,
    /// With the reason.
    Nothing(String),
}

impl<K: Kind> Request<K> {
    /// Returns the decision, and the record to continue from: none for a new rotation, and reversed for a rollback.
    pub(crate) fn apply_to(
        &self,
        mut record: Option<Record<K>>,
        now: Timestamp,
    ) -> Result<(Decision, Option<Record<K>>), Error> {
        let decision = self.decide(record.as_ref())?;
        match (&decision, &mut record) {
            (Decision::Begin, _) => record = None,
            (Decision::TurnBack, Some(record)) => record.turn_back(now)?,
            _ => {}
        }
        Ok((decision, record))
    }

    pub(crate) fn decide(&self, record: Option<&Record<K>>) -> Result<Decision, Error> {
        let refuse = |reason: String| Err(Error::Refused(reason));
        let Some(record) = record else {
            return if self.rollback {
                refuse("there is no rotation to roll back".to_owned())
            } else {
                Ok(Decision::Begin)
            };
        };
        let Record { id, state, done, .. } = record;
        let is_complete = record.is_complete();
        if self.id.as_ref().is_some_and(|asked| asked.as_str() != id) {
            return if self.rollback {
                refuse(format!("the cluster's rotation is {id}"))
            } else if is_complete || *state == RotationState::Aborted {
                Ok(Decision::Begin)
            } else {
                refuse(format!(
                    "another rotation, {id}, is at {state}: finish it, roll it back, or abort it first"
                ))
            };
        }
        match (self.rollback, record.rollback) {
            (true, false) if is_complete => {
                refuse(format!("{id} is complete and its old key is deleted, so it cannot be rolled back"))
            }
            (true, false) => Ok(Decision::TurnBack),
            (false, true) if is_complete => {
                refuse(format!("{id} was rolled back: give the next rotation a new --id"))
            }
            (false, true) => {
                refuse(format!("{id} is being rolled back: continue with `keelwatch rotate rollback`"))
            }
            _ if is_complete => Ok(Decision::Nothing(format!("{id} is complete, so nothing was changed"))),
            _ if *done >= self.until => Ok(Decision::Nothing(format!(
                "{id} has already finished {done}, so --until {} changes nothing",
                self.until
            ))),
            _ => Ok(Decision::Resume),
        }
    }
}
