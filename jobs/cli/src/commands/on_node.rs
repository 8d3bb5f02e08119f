//! `keelwatch on-node`: what the Jobs that visit a node run. It is not for people, and may change with any version.

use std::{
    cell::Cell,
    io,
    sync::mpsc::{self, Receiver},
    time::Duration,
};

use anyhow::{Context, Error, Result};
use clap::ValueEnum;
use keelwatch_kubeadm::host::{Host, SigningRequest, execute};
use keelwatch_node_files::{Inventory, Root};
use keelwatch_node_jobs::{
    HOST_MOUNT, NO_MORE_QUESTIONS, NODE_ADDRESS_VARIABLE, ORDER_VARIABLE, QUESTION, SECRET_MOUNT,
    answer_lines,
};
use keelwatch_x509::Certificate;

use crate::{files::variable, output};

const REPLY_TIME: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, ValueEnum)]
pub enum Task {
    Certs,
    Survey,
    Rotate,
}

pub fn run(task: Task) -> Result<String> {
    let address =
        variable(NODE_ADDRESS_VARIABLE).context("this command is for the Jobs that keelwatch starts")?;
    let root = Root::new(HOST_MOUNT);
    let answer = match task {
        Task::Certs => serde_json::to_string(&Inventory::take(&root, &address))?,
        Task::Survey | Task::Rotate => {
            let order = serde_json::from_str(&variable(ORDER_VARIABLE).unwrap_or_default());
            let order = order.context("the order is from another version of keelwatch")?;
            let runner = Runner::listen();
            let host = Host {
                root,
                keys: Root::new(SECRET_MOUNT),
                address,
                ask: &|signing_request| runner.ask(signing_request),
            };
            serde_json::to_string(&execute(&order, &host).map_err(Error::msg)?)?
        }
    };
    Ok(answer_lines(&answer))
}

/// The other end of stdin and stdout, if the Job was given one.
struct Runner {
    lines: Receiver<String>,
    is_attached: Cell<Option<bool>>,
}

impl Runner {
    fn listen() -> Self {
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { lines, is_attached: Cell::new(None) }
    }

    /// With no stdin, the first line is known at once not to be coming.
    fn ask(&self, signing_request: Option<&SigningRequest>) -> Result<Option<Certificate>, String> {
        let is_attached =
            self.is_attached.get().unwrap_or_else(|| self.lines.recv_timeout(REPLY_TIME).is_ok());
        self.is_attached.set(Some(is_attached));
        let say = |line: &str| output::print(&format!("{line}\n")).map_err(|error| error.to_string());
        match signing_request {
            None if is_attached => say(NO_MORE_QUESTIONS).map(|()| None),
            None => Ok(None),
            Some(signing_request) => {
                say(&format!("{QUESTION}{}", serde_json::json!(signing_request)))?;
                let reply = is_attached.then(|| self.lines.recv_timeout(REPLY_TIME).ok()).flatten();
                let reply = reply.and_then(|reply| serde_json::from_str::<Result<_, String>>(&reply).ok());
                reply.ok_or("the runner did not answer the request for a certificate")?.map(Some)
            }
        }
    }
}
