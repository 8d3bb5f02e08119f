//! `keelwatch on-node`: what a Job on a node runs. It is not for people, and may change with any version.

use anyhow::{Context, Result};
use clap::ValueEnum;
use keelwatch_node_jobs::OnNode;

use crate::gate::Gate;

#[derive(Clone, Copy, ValueEnum)]
pub enum TaskName {
    Certs,
    Survey,
    Rotate,
    /// It runs on the host itself, and not in a Job.
    Rescue,
}

pub fn run(task: TaskName) -> Result<Gate> {
    let node = || OnNode::from_environment().context("this command is for the Jobs that keelwatch starts");
    match task {
        TaskName::Certs => keelwatch_certs::answer_on_node(&node()?)?,
        TaskName::Survey | TaskName::Rotate => {
            keelwatch_kubeadm::host::answer_on_node(&node()?).map_err(anyhow::Error::msg)?
        }
        TaskName::Rescue => keelwatch_kubeadm::host::rescue::answer().map_err(anyhow::Error::msg)?,
    }
    Ok(Gate::Open)
}
