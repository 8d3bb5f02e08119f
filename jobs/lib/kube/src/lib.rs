//! Access to a Kubernetes API server. Every call has a deadline.

mod connect;
mod credentials;
mod error;
mod jobs;
mod lease;
mod node_jobs;
mod nodes;
mod request;
mod resources;
mod tls;
mod watch;

pub use connect::{Cluster, ConnectOptions, Connector};
pub use credentials::ClientCertificate;
pub use error::Error;
pub use jobs::{JobState, Jobs};
pub use lease::{Lease, LeaseError};
pub use node_jobs::{NodeJob, NodeJobs, NodePod, PodState, RUN_LABEL};
pub use nodes::Node;
pub use request::ListVersion;
pub use resources::{Collection, ObjectRef};
pub use tls::ServedCertificate;
pub use watch::{Watch, WatchEvent};
