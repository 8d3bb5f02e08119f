//! Access to a Kubernetes API server. Every call has a deadline.

mod connect;
mod credentials;
mod error;
mod jobs;
mod lease;
mod node_jobs;
mod nodes;
mod request;
mod tls;
mod watch;

pub use connect::{Cluster, ConnectOptions};
pub use error::Error;
pub use jobs::{JobState, Jobs};
pub use lease::{Lease, LeaseError};
pub use node_jobs::{NodeJob, NodeJobs, NodePod, PodState, RUN_LABEL};
pub use nodes::Node;
pub use request::{Collection, ListVersion};
pub use tls::ServedCertificate;
pub use watch::{Watch, WatchEvent};

/// The name of a root CA rotation's ConfigMap, Secret and Lease, in whichever namespace it runs.
pub const ROTATION_RECORD: &str = "keelwatch-rotation";
