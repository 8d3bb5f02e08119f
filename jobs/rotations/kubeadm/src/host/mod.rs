//! What a Job does on a node: look at it, or bring it to a stage and check that it still works.

mod backup;
mod changes;
mod disk;
mod facts;
mod health;
mod key_swap;
mod kubelet;
mod other_holders;
mod process_table;
mod processes;
mod refusals;
mod restore_program;
mod static_containers;
#[cfg(test)]
mod tests;

pub use facts::HostFacts;
use jiff::Timestamp;
use keelwatch_node_files::{Layout, Root};
use keelwatch_node_jobs::{HOST_MOUNT, OnNode, SECRET_MOUNT};

use keelwatch_x509::{Bundle, Certificate, issue::Authority};

use self::{
    backup::Backup,
    changes::Signer,
    disk::{Disk, RealDisk},
    kubelet::{KubeletConfig, Supervisor, running_kubelet},
    processes::Restarter,
};
use crate::protocol::{Goal, Order, STATE_FOLDER, SigningRequest, key_name};

/// Sends a signing request to the runner. `None` says that there are no more.
type Ask<'a> = &'a dyn Fn(Option<&SigningRequest>) -> Result<Option<Certificate>, String>;

/// A privileged pod that sees the host's processes reaches all its files here. Nothing is written this way.
const WHOLE_HOST: &str = "/proc/1/root";

/// The host's files, and where it keeps what.
struct Filesystem {
    /// The folders that a step may change.
    root: Root,
    whole_host: Root,
    kubelet: KubeletConfig,
    layout: Layout,
}

struct ThisHost<'a> {
    pub files: Filesystem,
    pub supervisor: Result<Supervisor, String>,
    pub excluded_pods: Vec<String>,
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

impl Filesystem {
    fn new(root: Root, whole_host: Root, kubelet_arguments: &[String]) -> Self {
        let kubelet = KubeletConfig::read(&whole_host, kubelet_arguments);
        Self { layout: Layout::read(&root, kubelet.client_ca_file.as_deref()), root, whole_host, kubelet }
    }

    /// It is empty if ca.crt cannot be read, which the host's facts report.
    fn trusted(&self) -> Bundle {
        let pem = self.root.read(&self.layout.ca_certificate()).unwrap_or_default();
        Bundle::read(&pem).unwrap_or_default()
    }
}

/// What the Job on a host runs.
pub fn answer_on_node(node: &OnNode) -> Result<(), String> {
    let order = serde_json::from_str(&node.order)
        .map_err(|error| format!("the order is from another version of keelwatch: {error}"))?;
    if let Order::Systemd(request) = &order {
        return Err(kubelet::become_systemctl(request));
    }
    let ask = |request: Option<&SigningRequest>| {
        let Some(request) = request else {
            return node.end_questions().map(|()| None).map_err(|error| error.to_string());
        };
        let reply = node.ask(&serde_json::json!(request).to_string()).map_err(|error| error.to_string())?;
        let reply = reply.and_then(|reply| serde_json::from_str::<Result<_, String>>(&reply).ok());
        reply.ok_or("the runner did not answer the request for a certificate")?.map(Some)
    };
    let (files, supervisor) = look_at_host(Root::new(HOST_MOUNT));
    let host = ThisHost {
        files,
        supervisor,
        excluded_pods: if let Order::Reach(goal) = &order { goal.excluded_pods.clone() } else { Vec::new() },
        keys: Root::new(SECRET_MOUNT),
        address: node.address.clone(),
        ask: &ask,
    };
    let facts = execute(&order, &host)?;
    node.answer(&serde_json::json!(facts).to_string()).map_err(|error| error.to_string())
}

fn look_at_host(root: Root) -> (Filesystem, Result<Supervisor, String>) {
    let kubelet = running_kubelet();
    let arguments = kubelet.as_ref().map_or(&[][..], |kubelet| &kubelet.arguments);
    (Filesystem::new(root, Root::new(WHOLE_HOST), arguments), Supervisor::of(kubelet.as_ref()))
}

fn execute(order: &Order, host: &ThisHost) -> Result<HostFacts, String> {
    let files = &host.files;
    match order {
        Order::Survey { key_for, cas } => return HostFacts::gather(host, key_for.as_ref(), cas),
        Order::Reach(goal) => {
            let _lock = backup::lock(&files.root)?;
            // A host that joined during the rotation has not been through the preflight.
            let refusals = HostFacts::of_files(files, &goal.both)?.refusals;
            if let Some(refusal) = refusals.into_iter().chain(host.supervisor.clone().err()).next() {
                return Err(format!("{refusal}; no file was changed"));
            }
            let signer = match held_authority(host, &goal.target) {
                Some(authority) => Signer::Here(authority?),
                None => Signer::Runner(host.ask),
            };
            let writes = changes::writes_towards(goal, files, &signer, Timestamp::now())?;
            (host.ask)(None)?;
            restore_program::install_restore_program(&files.root)?;
            apply_step(goal, &writes, &RealDisk(&files.root), host)?;
        }
        Order::CleanUp => clean_up(files)?,
        Order::Systemd(_) => {}
    }
    HostFacts::gather(host, None, &Bundle::default())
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
    let (filesystem, supervisor) = look_at_host(root.clone());
    let supervisor = supervisor.map_err(|cause| {
        format!("{done}\nRestart the kubelet and the static pods yourself, because {cause}")
    })?;
    let restarted = Restarter::new(&filesystem, &supervisor, &[]).restart_stale(!files.is_empty())?;
    Ok(format!(
        "{done}\nRestarted: {}\n",
        if restarted.is_empty() { "nothing".to_owned() } else { restarted.join(", ") }
    ))
}

fn clean_up(files: &Filesystem) -> Result<(), String> {
    changes::leftovers(files)?.iter().try_for_each(|write| RealDisk(&files.root).write(write))?;
    backup::remove_all(&files.root)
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
