//! The stages of a renewal, in order.

use std::fmt;

use jiff::{SignedDuration, Timestamp};
use keelwatch_results::{rotation::RotationData, text::time};
use keelwatch_rotation_driver::{Error, Kind, Record, Stage, Targets};
use keelwatch_x509::{Bundle, Certificate, issue::BACKDATE};
use serde::{Deserialize, Serialize};

const STAGES: &[Stage<Leaves>] = &[
    Stage {
        name: LeavesStage::Start,
        gate: &[],
        prepare: &[],
        targets: Targets::Cluster,
        change: Change::PassPreflightAndRecord,
        verify: &[],
        finish: &[],
    },
    Stage {
        name: LeavesStage::HostsUpdateCerts,
        gate: &[Check::HostsCanBeRead],
        prepare: &[],
        targets: Targets::Hosts,
        change: Change::RenewHost,
        verify: &[Check::HostsUseTheirCertificates],
        finish: &[Change::RenewOwnCertificate, Change::NoteLeftovers],
    },
    Stage {
        name: LeavesStage::Complete,
        gate: &[Check::HostsUseTheirCertificates],
        prepare: &[],
        targets: Targets::Cluster,
        change: Change::RemoveHostBackups,
        verify: &[],
        finish: &[],
    },
];

/// A rollback to certificates with less time left than this would be an outage.
const LEAST_LIFE: SignedDuration = SignedDuration::from_hours(1);

#[derive(Clone)]
pub struct Leaves;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LeavesStage {
    Start,
    HostsUpdateCerts,
    Complete,
}

#[derive(Clone, Copy)]
pub enum Check {
    HostsCanBeRead,
    /// By their files, by fresh handshakes, and by when each process started.
    HostsUseTheirCertificates,
}

#[derive(Clone, Copy)]
pub enum Change {
    PassPreflightAndRecord,
    RenewHost,
    RenewOwnCertificate,
    NoteLeftovers,
    RemoveHostBackups,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Renewal {
    /// The CAs whose keys the control plane has.
    pub cas: Bundle,
    /// Every new certificate starts at this second, which tells it from the old ones.
    pub not_before: Timestamp,
    pub lifetime_seconds: Option<u64>,
    /// When the first certificate ends: of the old ones, and of the new.
    pub old_end: Option<Timestamp>,
    pub new_end: Option<Timestamp>,
}

impl Renewal {
    /// Not every issuer backdates as this one does. So another's certificate counts as issued during the renewal,
    /// as a kubelet's may be, only if it starts after the renewal really did.
    pub fn is_newer_than(&self, leaf: &Certificate) -> bool {
        leaf.not_before != self.not_before && leaf.not_before <= self.not_before + BACKDATE
    }
}

impl Kind for Leaves {
    const NAME: &'static str = "leaves";
    const STAGES: &'static [Stage<Self>] = STAGES;

    type StageName = LeavesStage;
    type Check = Check;
    type Change = Change;
    type Credentials = Renewal;

    fn turn_back(record: &mut Record<Self>, now: Timestamp) -> Result<LeavesStage, Error> {
        let renewal = &mut record.credentials;
        if let Some(end) = renewal.old_end.filter(|end| end.duration_since(now) < LEAST_LIFE) {
            return Err(Error::Refused(format!(
                "cannot roll back to certificates that have less than an hour left (until {}): continue the renewal instead",
                time(end)
            )));
        }
        std::mem::swap(&mut renewal.old_end, &mut renewal.new_end);
        Ok(LeavesStage::Start)
    }

    fn describe(record: &Record<Self>, data: &mut RotationData) {
        data.from_name = record.credentials.old_end.map(lasting_until);
        data.to_name = record.credentials.new_end.map(lasting_until);
    }
}

pub fn lasting_until(end: Timestamp) -> String {
    format!("certificates that last until {}", time(end))
}

impl fmt::Display for LeavesStage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}
