//! What a Job does on a node: look at it, or bring it to a stage and check that it still works.

mod backup;
mod changes;
mod disk;
mod etcd;
mod extensions;
mod facts;
mod health;
pub(crate) mod http;
mod key_swap;
pub(crate) mod keyring;
mod kubelet;
mod other_holders;
mod process_table;
mod processes;
mod refusals;
pub(crate) mod renewal;
pub mod rescue;
pub(crate) mod restore_program;
mod servers;
pub(crate) mod signer_changes;
mod signer_health;
mod signer_refusals;
mod static_containers;
mod tasks;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod tests_of_other_kinds;

pub use facts::HostFacts;
use jiff::Timestamp;
use keelwatch_node_files::{Layout, Root, StaticPod};
use keelwatch_node_jobs::{HOST_MOUNT, OnNode, SECRET_MOUNT};
use keelwatch_x509::{Bundle, Certificate, issue::Authority};
pub use processes::StaleProcess;

use self::{
    backup::Backup,
    changes::Signer,
    disk::{Disk, RealDisk},
    kubelet::{KubeletConfig, Supervisor, running_kubelet},
    processes::Restarter,
};
use crate::{
    credential::{self, Credential},
    flags::API_SERVER,
    protocol::{Order, STATE_FOLDER, SigningRequest, key_name},
};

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
    /// What is being changed. It decides which processes must be newer than which files.
    credential: Credential,
    /// A rescue restarts etcd and the API server if they are older than this, whichever files changed.
    servers_due_since: Option<Timestamp>,
}

struct ThisHost<'a> {
    pub files: Filesystem,
    pub supervisor: Result<Supervisor, String>,
    pub excluded_pods: Vec<String>,
    /// Where the rotation's Secret is mounted, which it is only on the control plane.
    pub keys: Option<Root>,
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
        let layout = Layout::read(&root, kubelet.client_ca_file.as_deref());
        Self { root, whole_host, kubelet, layout, credential: Credential::RootCa, servers_due_since: None }
    }

    fn is_control_plane(&self) -> bool {
        self.root.has(&StaticPod::path_of(API_SERVER))
    }

    fn read(&self, path: &str) -> Result<Vec<u8>, String> {
        self.root.read(path).map_err(|error| format!("cannot read {path}: {error}"))
    }

    /// The signers in the trust file of the credential that is being changed.
    fn trusted_signers(&self) -> Result<Vec<credential::Signer>, String> {
        let path = self.credential.trust_file(&self.layout);
        credential::Signer::read_all(self.credential, &self.read(&path)?)
            .map_err(|cause| format!("{path}: {cause}"))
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
    let mut host = ThisHost {
        files,
        supervisor,
        excluded_pods: if let Order::Reach(goal) = &order { goal.excluded_pods.clone() } else { Vec::new() },
        keys: Some(Root::new(SECRET_MOUNT)),
        address: node.address.clone(),
        ask: &ask,
    };
    let answer = match order {
        Order::Task(task) => {
            host.files.credential = task.credential;
            host.excluded_pods = task.excluded_pods;
            serde_json::json!(tasks::carry_out(&task.action, &host)?)
        }
        order => serde_json::json!(execute(&order, &host)?),
    };
    node.answer(&answer.to_string()).map_err(|error| error.to_string())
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
            apply_step(&goal.step_name(), &writes, &RealDisk(&files.root), host)?;
        }
        Order::CleanUp => clean_up(files)?,
        Order::Task(_) | Order::Systemd(_) => {}
    }
    HostFacts::gather(host, None, &Bundle::default())
}

/// A broken kubelet can start no repair, so a step that breaks its host takes itself back.
fn apply_step(
    name: &str,
    writes: &[disk::Write],
    disk: &dyn Disk,
    machine: &dyn Machine,
) -> Result<(), String> {
    let mut backup = Backup::continued(disk, name)?;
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
    let (mut filesystem, supervisor) = look_at_host(root.clone());
    let was_changed = |credential: &Credential| {
        let layout = &filesystem.layout;
        files.contains(&credential.trust_file(layout)) || files.contains(&credential.key_file(layout))
    };
    filesystem.credential =
        [Credential::EtcdCa, Credential::ServiceAccountKey].into_iter().find(was_changed).unwrap_or_default();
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
    let keys = host.keys.as_ref()?;
    let read = || Authority::read(&keys.read(&name).map_err(|error| error.to_string())?);
    let checked = |held: Authority| {
        if held.certificate() == ca { Ok(held) } else { Err("it is another CA".to_owned()) }
    };
    keys.has(&name).then(|| {
        read().and_then(checked).map_err(|cause| format!("{name} in the rotation's Secret: {cause}"))
    })
}
