//! Whether what a command found lets a pipeline continue.

use keelwatch_results::{Baseline, ClusterStatus, Finding, Status};

use crate::settings::FailOn;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Gate {
    Open,
    Closed,
}

impl Gate {
    pub fn closed_if(condition: bool) -> Self {
        if condition { Self::Closed } else { Self::Open }
    }

    pub fn after(statuses: &[ClusterStatus], fail_on: FailOn) -> Self {
        Self::closed_if(statuses.iter().any(|cluster_status| fail_on.is_reached_in(cluster_status)))
    }
}

impl FailOn {
    pub fn is_reached_in(self, cluster_status: &ClusterStatus) -> bool {
        match self {
            Self::New => cluster_status.open().any(|item| cluster_status.is_new(item)),
            _ => self.is_reached_at(cluster_status.status()),
        }
    }

    pub fn is_reached_by(self, finding: &Finding, baseline: Option<&Baseline>) -> bool {
        match (self, baseline) {
            (Self::New, Some(baseline)) => baseline.lacks(finding),
            _ => self.is_reached_at(finding.status()),
        }
    }

    /// With nothing accepted, whatever counts is new.
    pub fn is_reached_at(self, status: Status) -> bool {
        match self {
            Self::Fail => status >= Status::Fail,
            Self::Warn => status >= Status::Warn,
            Self::Unknown | Self::New => status >= Status::Unknown,
            Self::Never => false,
        }
    }
}
