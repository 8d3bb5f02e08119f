//! Reading a host's certificates, on disk and as they are served. It has no Kubernetes client, and its calls block.
//!
//! Whatever can be serialised here is public: of a private key there is only a hash of its public half.

mod entry;
mod inventory;
mod kubeconfig;
pub mod paths;
mod root;
mod static_pod;
pub mod tls;

pub use entry::{Entry, Part};
pub use inventory::{Inventory, Served};
pub use kubeconfig::Kubeconfig;
pub use root::{Root, read_limited};
pub use static_pod::StaticPod;
