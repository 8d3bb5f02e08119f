//! What a Job does on a node: look at it, or bring it to a stage and check that it still works.

mod backup;
mod changes;
mod disk;
mod facts;
mod health;
mod processes;
mod rescue;
#[cfg(test)]
mod tests;

pub use facts::Facts;
use jiff::Timestamp;
use keelwatch_node_files::Root;
use keelwatch_node_jobs::{HOST_MOUNT, OnNode, SECRET_MOUNT};
use keelwatch_results::rotation::Stage;
use keelwatch_x509::{Bundle, Certificate, Request, issue::Authority, seal::Address};
use serde::{Deserialize, Serialize};

pub(crate) use self::changes::{is_node_identity, leaves_due};
use self::{
    backup::Backup,
    changes::Signer,
    disk::{Disk, RealDisk},
    processes::Processes,
};

/// Backups, and the program that restores them.
pub const STATE_FOLDER: &str = "/var/lib/keelwatch";

/// It travels in a Job's spec, so it is all public.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Order {
    Survey {
        /// Whom to give the CA's key to.
        key_for: Option<Address>,
    },
    Reach(Goal),
    CleanUp,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Goal {
    pub rotation: String,
    pub stage: Stage,
    pub target: Certificate,
    /// The CAs to trust until the switch.
    pub both: Bundle,
    /// Every CA that is to be dropped.
    pub old: Bundle,
}

/// A worker's request. The certificate that it has shows which names it was granted.
#[derive(Serialize, Deserialize)]
pub struct SigningRequest {
    pub current: Certificate,
    pub request: Request,
}

/// Puts a petition to the runner; or with `None`, says that there are no more.
pub type Ask<'a> = &'a dyn Fn(Option<&SigningRequest>) -> Result<Option<Certificate>, String>;

pub struct Host<'a> {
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
    let host = Host {
        root: Root::new(HOST_MOUNT),
        keys: Root::new(SECRET_MOUNT),
        address: node.address.clone(),
        ask: &ask,
    };
    let facts = execute(&order, &host)?;
    node.answer(&serde_json::json!(facts).to_string()).map_err(|error| error.to_string())
}

fn execute(order: &Order, host: &Host) -> Result<Facts, String> {
    let disk = RealDisk(&host.root);
    match order {
        Order::Survey { key_for } => return Facts::gather(host, key_for.as_ref()),
        Order::Reach(goal) => {
            let _lock = backup::lock(&host.root)?;
            let signer = match held_authority(host, &goal.target) {
                Some(authority) => Signer::Here(authority?),
                None => Signer::Runner(host.ask),
            };
            let writes = changes::towards(goal, &host.root, &signer, Timestamp::now())?;
            (host.ask)(None)?;
            rescue::leave_program(&host.root)?;
            carry_out(goal, &writes, &disk, host)?;
        }
        Order::CleanUp => clean_up(&disk)?,
    }
    Facts::gather(host, None)
}

/// A broken kubelet can start no repair, so a step that breaks its host takes itself back.
fn carry_out(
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

/// With no API server. Gives what was undone.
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

fn held_authority(host: &Host, ca: &Certificate) -> Option<Result<Authority, String>> {
    let name = crate::ledger::key_name(ca);
    let read = || Authority::read(&host.keys.read(&name).map_err(|error| error.to_string())?);
    let checked = |held: Authority| {
        if held.certificate() == ca { Ok(held) } else { Err("it is another CA".to_owned()) }
    };
    host.keys.has(&name).then(|| {
        read().and_then(checked).map_err(|cause| format!("{name} in the rotation's Secret: {cause}"))
    })
}
