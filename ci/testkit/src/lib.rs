//! Servers and simulated kubelets for tests and benchmarks. Everything here panics when it cannot do its job.
#![allow(clippy::unwrap_used)]

pub mod alertmanager;
pub mod argo;
pub mod browser;
pub mod effort;
pub mod fake;
pub mod forge;
pub mod gitea;
pub mod history;
pub mod kubeadm;
pub mod kubelet;
pub mod linkerd;
pub mod memory;
pub mod openssl;
pub mod process;
pub mod proxy;
pub mod registry;
pub mod samples;
pub mod secrets;
pub mod tls;
pub mod web;

use std::sync::LazyLock;

use jiff::{SignedDuration, Timestamp};
use tokio::runtime::Runtime;

/// Runs every in-process server, so that tests themselves can be synchronous.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// What a clock with this error reads now.
fn clock(offset_ms: i64) -> Timestamp {
    Timestamp::now() + SignedDuration::from_millis(offset_ms)
}
