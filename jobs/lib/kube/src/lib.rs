//! Access to a Kubernetes API server. Every call has a deadline.

mod client;
mod connect;
mod credentials;
mod error;
mod jobs;
mod kubeconfig;
mod lease;
mod node_jobs;
mod nodes;
mod pod_state;
mod request;
mod resources;
mod tls;
mod verifier;
mod watch;

pub use connect::{Cluster, ConnectOptions, Connector};
pub use credentials::ClientCertificate;
pub use error::{Error, causes};
pub use jobs::{JobState, Jobs};
pub use lease::{Lease, LeaseError};
pub use node_jobs::{NodeJob, NodeJobs, Owner, RUN_LABEL};
pub use nodes::{Node, VIRTUAL_NODE_LABELS};
pub use pod_state::{NodePod, PodState};
pub use request::ListVersion;
pub use resources::{Collection, ObjectRef};
pub use tls::ServedCertificate;
pub use watch::{Watch, WatchEvent};
