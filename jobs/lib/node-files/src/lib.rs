//! Reads a host's certificates, on disk and as they are served. This crate has no Kubernetes client, and its
//! calls block.
//!
//! Everything that can be serialised here is public. For a private key, that is only a hash of its public
//! key.

mod distribution;
mod entry;
mod inventory;
mod kubeconfig;
mod layout;
pub mod paths;
mod root;
mod static_pod;
pub mod tls;
mod token_keys;

pub use distribution::Distribution;
pub use entry::{Entry, EntryPart};
pub use inventory::{Inventory, Served};
pub use kubeconfig::Kubeconfig;
pub use layout::Layout;
pub use root::{Root, read_limited};
pub use static_pod::{Flags, StaticPod};
pub use token_keys::{KeyFile, TokenKeys};
