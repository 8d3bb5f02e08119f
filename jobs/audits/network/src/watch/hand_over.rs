//! What one watch passes on to the next.

use jiff::Timestamp;
use keelwatch_results::{
    Name, Run, SCHEMA_VERSION,
    network::{Incident, NetworkData},
};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HandOver {
    pub(super) schema: u32,
    pub run: Name,
    /// When its watch took over from the one before.
    pub taken_at: Timestamp,
    pub watched_until: Timestamp,
    /// The open incidents, each with its remedy.
    pub(super) open: Vec<(Incident, String)>,
    pub(super) sample_seed: Option<u32>,
}

impl HandOver {
    pub fn taken_at(self, taken_at: Timestamp) -> Self {
        Self { taken_at, ..self }
    }

    /// Returns `None` for a run that is no watch.
    pub fn of(run: &Run) -> Option<Self> {
        run.updated?;
        let with_remedy = |incident: Incident| {
            let finding = run.findings.iter().find(|finding| finding.key() == incident.key())?;
            Some((incident, finding.remedy.clone()))
        };
        let open = NetworkData::incidents_of(run).into_iter().filter(|incident| incident.ended.is_none());
        Some(Self {
            schema: SCHEMA_VERSION,
            run: run.run.clone(),
            taken_at: run.started,
            watched_until: run.finished,
            open: open.filter_map(with_remedy).collect(),
            sample_seed: run.data.get("sample_seed").and_then(|seed| seed.as_u64()?.try_into().ok()),
        })
    }
}
