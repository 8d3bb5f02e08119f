//! What the user may ask of a rotation, besides how far and how fast it goes.

use std::{path::PathBuf, time::Duration};

use crate::{Exclusions, NewCa};

pub struct RotationOptions {
    pub force: bool,
    pub new_ca: NewCa,
    pub kubeconfig_out: Option<PathBuf>,
    pub new_keys: bool,
    /// Of renewed leaves.
    pub lifetime: Option<Duration>,
    pub search_secrets: bool,
    /// How long one workload may make no progress.
    pub workload_timeout: Duration,
    /// How long to wait for Jobs whose pods started before a change.
    pub job_timeout: Duration,
    pub exclusions: Exclusions,
}
