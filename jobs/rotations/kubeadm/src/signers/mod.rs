//! The rotations of the etcd CA, the front-proxy CA and the ServiceAccount key. Each of the three signs something, and
//! is replaced in the same three phases: trust both, switch, and trust the new one alone.

mod actions;
mod extensions;
mod forecast;
pub(crate) mod gates;
mod holders;
mod keys;
mod pods;
pub(crate) mod record;
mod runbooks;
mod token_users;

pub use actions::SignerActions;
pub use runbooks::{EtcdCa, FrontProxyCa, ServiceAccountKey};
