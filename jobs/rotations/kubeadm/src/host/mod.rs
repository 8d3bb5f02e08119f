//! What a Job does on a node: look at it, or bring it to a stage and check that it still works.

mod backup;
mod changes;
mod disk;
mod facts;
mod health;
mod processes;
mod restore_program;
#[cfg(test)]
mod tests;

pub use facts::HostFacts;
use jiff::Timestamp;
use keelwatch_node_files::Root;
use keelwatch_node_jobs::{HOST_MOUNT, OnNode, SECRET_MOUNT};

use keelwatch_x509::{Certificate, issue::Authority};

pub(crate) use self::changes::{is_node_identity, leaves_due};
use self::{
    backup::Backup,
    changes::Signer,
    disk::{Disk, RealDisk},
    processes::Processes,
};
use crate::protocol::{Goal, Order, STATE_FOLDER, SigningRequest, key_name};

/// Sends a signing request to the runner. `None` says that there are no more.
type Ask<'a> = &'a dyn Fn(Option<&SigningRequest>) -> Result<Option<Certificate>, String>;

struct ThisHost<'a> {
    pub root: Root,
    /// Where the rotation's Secret is mounted, which it is only on the control plane.
    pub keys: Root,
    pub address: String,
    pub ask: Ask<'a>,
}

/// The running system, apart from its files.
trait Machine {
    /// Restarts whatever is older than its files, and waits until all works.
    fn settle(&self) -> Result<(), String>;
}

/// What the Job on a host runs.
pub fn answer_on_node(node: &OnNode) -> Result<(), String> {
    let order = serde_json::from_str(&node.order)
        .map_err(|error| format!("the order is from another version of keelwatch: {error}"))?;
    let ask = |request: Option<&SigningRequest>| {
        let Some(request) = request else {
            return node.end_questions().map(|()| None).map_err(|error| error.to_string());
        };
        let reply = node.ask(&serde_json::json!(request).to_string()).map_err(|error| error.to_string())?;
        let reply = reply.and_then(|reply| serde_json::from_str::<Result<_, String>>(&reply).ok());
        reply.ok_or("the runner did not answer the request for a certificate")?.map(Some)
    };
    let host = ThisHost {
        root: Root::new(HOST_MOUNT),
        keys: Root::new(SECRET_MOUNT),
        address: node.address.clone(),
        ask: &ask,
    };
    let facts = execute(&order, &host)?;
    node.answer(&serde_json::json!(facts).to_string()).map_err(|error| error.to_string())
}

fn execute(order: &Order, host: &ThisHost) -> Result<HostFacts, String> {
    let disk = RealDisk(&host.root);
    match order {
        Order::Survey { key_for } => return HostFacts::gather(host, key_for.as_ref()),
        Order::Reach(goal) => {
            let _lock = backup::lock(&host.root)?;
            let signer = match held_authority(host, &goal.target) {
                Some(authority) => Signer::Here(authority?),
                None => Signer::Runner(host.ask),
            };
            let writes = changes::writes_towards(goal, &host.root, &signer, Timestamp::now())?;
            (host.ask)(None)?;
            restore_program::install_restore_program(&host.root)?;
            apply_step(goal, &writes, &disk, host)?;
        }
        Order::CleanUp => clean_up(&disk)?,
    }
    HostFacts::gather(host, None)
}

/// A broken kubelet can start no repair, so a step that breaks its host takes itself back.
fn apply_step(
    goal: &Goal,
    writes: &[disk::Write],
    disk: &dyn Disk,
    machine: &dyn Machine,
) -> Result<(), String> {
    let name = format!("{}-{}-{}", goal.rotation, &goal.target.sha256[..8], goal.stage);
    let mut backup = Backup::continued(disk, &name)?;
    let tried = writes.iter().try_for_each(|write| backup.apply(write)).and_then(|()| machine.settle());
    let Err(cause) = tried else { return backup.finish() };
    let undone =
        backup.undo().map_err(|further| format!("{cause}; the step could not be taken back: {further}"))?;
    if undone == 0 {
        // So that a restore does not undo the step before, which other hosts may have come to rely on.
        backup.save()?;
        return Err(format!("{cause}; no file was changed"));
    }
    Err(match machine.settle() {
        Ok(()) => format!("{cause}; the step was taken back, and the host works"),
        Err(further) => format!("{cause}; the step was taken back, and still, {further}"),
    })
}

/// It needs no API server, and returns a description of what was undone.
pub fn restore(root: &Root) -> Result<String, String> {
    let disk = RealDisk(root);
    let mut backup = Backup::last(&disk)?.ok_or(format!("there is no step to undo in {STATE_FOLDER}"))?;
    let _lock = backup::lock(root)?;
    let files = backup.paths();
    let done = match backup.undo()? {
        0 => format!("The last step, {}, has nothing left to undo.", backup.name()),
        _ => format!("Undid {}:\n  {}", backup.name(), files.join("\n  ")),
    };
    let restarted = Processes::of(root).restart_stale(!files.is_empty())?;
    Ok(format!(
        "{done}\nRestarted: {}\n",
        if restarted.is_empty() { "nothing".to_owned() } else { restarted.join(", ") }
    ))
}

fn clean_up(disk: &dyn Disk) -> Result<(), String> {
    changes::leftovers(disk.root())?.iter().try_for_each(|write| disk.write(write))?;
    backup::remove_all(disk.root())
}

fn held_authority(host: &ThisHost, ca: &Certificate) -> Option<Result<Authority, String>> {
    let name = key_name(ca);
    let read = || Authority::read(&host.keys.read(&name).map_err(|error| error.to_string())?);
    let checked = |held: Authority| {
        if held.certificate() == ca { Ok(held) } else { Err("it is another CA".to_owned()) }
    };
    host.keys.has(&name).then(|| {
        read().and_then(checked).map_err(|cause| format!("{name} in the rotation's Secret: {cause}"))
    })
}
