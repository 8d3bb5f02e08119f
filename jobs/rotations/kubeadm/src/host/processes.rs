//! What reads the host's files only when it starts: the kubelet, controller manager, scheduler and other static pods.

use keelwatch_node_files::{Flags, Inventory, StaticPod, paths};
use serde::{Deserialize, Serialize};

use super::{
    Filesystem,
    kubelet::{KUBELET, KUBELET_KUBECONFIG, Supervisor, running_kubelet},
    process_table::Process,
    servers,
    static_containers::{MountedFile, StaticContainer},
};
use crate::{
    credential::Credential,
    files::files_of,
    flags::{API_SERVER, CONTROLLER_MANAGER, ETCD, SCHEDULER, SIGNING_CERTIFICATE},
};

/// With the kubeconfig of each.
const COMPONENTS: [(&str, &str); 3] = [
    (KUBELET, KUBELET_KUBECONFIG),
    (CONTROLLER_MANAGER, "/etc/kubernetes/controller-manager.conf"),
    (SCHEDULER, "/etc/kubernetes/scheduler.conf"),
];

/// A step and its undo together stay under systemd's default limit of five starts.
const MAX_KUBELET_RESTARTS: usize = 2;

/// A process that started before one of its files changed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StaleProcess {
    pub name: String,
    pub file: String,
    /// It is set for a static pod that is not one of kubeadm's.
    pub pod_uid: Option<String>,
}

pub struct Restarter<'a> {
    files: &'a Filesystem,
    supervisor: &'a Supervisor,
    excluded_pods: &'a [String],
    kubelet_restarts: usize,
    stopped_containers: Vec<StaleProcess>,
}

impl std::fmt::Display for StaleProcess {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} has not restarted since {} changed", self.name, self.file)
    }
}

impl StaleProcess {
    pub fn is_among(&self, pod_uids: &[String]) -> bool {
        self.pod_uid.as_ref().is_some_and(|uid| pod_uids.contains(uid))
    }
}

impl<'a> Restarter<'a> {
    pub fn new(files: &'a Filesystem, supervisor: &'a Supervisor, excluded_pods: &'a [String]) -> Self {
        Self { files, supervisor, excluded_pods, kubelet_restarts: 0, stopped_containers: Vec::new() }
    }

    /// Restarts the kubelet and stops the others, which the kubelet then starts. Returns their names.
    pub fn restart_stale(&mut self, with_kubelet: bool) -> Result<Vec<String>, String> {
        let mut stale = stale_processes(self.files)?;
        stale.retain(|(process, _)| !process.is_among(self.excluded_pods));
        let kubelet = running_kubelet();
        let is_kubelet = |process: &StaleProcess| process.name == KUBELET && process.pod_uid.is_none();
        // A new kubelet has forgotten its back-off, and starts a stopped container at once.
        let with_kubelet = with_kubelet
            || stale.iter().any(|(process, _)| is_kubelet(process))
            || self.kubelet_restarts == 0 && (kubelet.is_none() || !stale.is_empty());
        let mut restarted = Vec::new();
        if with_kubelet {
            self.kubelet_restarts += 1;
            if self.kubelet_restarts > MAX_KUBELET_RESTARTS {
                return Err("the kubelet is still older than its files after a restart, so something keeps changing them".to_owned());
            }
            self.supervisor
                .restart(kubelet.as_ref())
                .map_err(|cause| format!("cannot restart the kubelet: {cause}"))?;
            restarted.push(KUBELET.to_owned());
        }
        for (stale, process) in stale.into_iter().filter(|(process, _)| !is_kubelet(process)) {
            let stopped = match stale.name.as_str() {
                API_SERVER | ETCD if stale.pod_uid.is_none() => {
                    servers::stop(self.files, &stale.name, &process)
                }
                _ => process.stop_container(),
            };
            stopped.map_err(|cause| format!("cannot restart {}: {cause}", stale.name))?;
            restarted.push(stale.name.clone());
            self.stopped_containers.extend(stale.pod_uid.is_some().then_some(stale));
        }
        Ok(restarted)
    }

    /// Stops the controller manager and the scheduler if they have outlived this host's API server, and returns whether
    /// it did. Their watches back off for up to a minute, and the controller manager then takes every node for dead.
    pub fn restart_survivors(&self) -> Result<bool, String> {
        let api_server = servers::running(self.files, API_SERVER)?;
        let Some(api_server) = api_server.filter(|_| self.files.credential.restarts_the_api_server()) else {
            return Ok(false);
        };
        let running = components(self.files).filter(|(name, _)| *name != KUBELET);
        let running = running.filter_map(|(name, kubeconfig)| Process::find(name, kubeconfig));
        let survivors = Vec::from_iter(running.filter(|process| process.started < api_server.started));
        for process in &survivors {
            process
                .stop_container()
                .map_err(|cause| format!("cannot restart {}: {cause}", process.name()))?;
        }
        Ok(!survivors.is_empty())
    }

    /// The containers of other static pods that were stopped, and have not come back.
    pub fn missing_containers(&self) -> Vec<String> {
        let running = StaticContainer::all();
        let is_back = |stopped: &&StaleProcess| {
            running.iter().any(|it| Some(&it.pod_uid) == stopped.pod_uid.as_ref() && it.name == stopped.name)
        };
        let missing = self.stopped_containers.iter().filter(|stopped| !is_back(stopped));
        missing
            .map(|stopped| format!("the container {} of a static pod is not running", stopped.name))
            .collect()
    }
}

pub fn controller_manager() -> Option<Process> {
    let (name, kubeconfig) = COMPONENTS[1];
    Process::find(name, kubeconfig)
}

pub fn missing_components(files: &Filesystem) -> Vec<String> {
    let missing = components(files).filter(|(name, kubeconfig)| Process::find(name, kubeconfig).is_none());
    missing.map(|(name, kubeconfig)| format!("{name} is not running with {kubeconfig}")).collect()
}

pub fn stale_processes(files: &Filesystem) -> Result<Vec<(StaleProcess, Process)>, String> {
    let mut stale = servers::stale_servers(files)?;
    for (name, kubeconfig) in components(files) {
        let Some(process) = Process::find(name, kubeconfig) else { continue };
        if let Some(file) = changed_file_of(files, name, kubeconfig, &process)? {
            stale.push((StaleProcess { name: name.to_owned(), file, pod_uid: None }, process));
        }
    }
    let containers = StaticContainer::all();
    if containers.is_empty() {
        return Ok(stale);
    }
    let inventory = Inventory::on_disk(&files.root, &files.layout);
    let mut rotated =
        files_of(files.credential, &inventory, files.root.has(&StaticPod::path_of(CONTROLLER_MANAGER)));
    rotated.iter_mut().for_each(|file| file.changed = file.changed.or(files.root.changed(&file.path)));
    let located = rotated.iter().map(|file| Ok((file, MountedFile::of(&files.root, &file.path)?)));
    let located = located.collect::<Result<Vec<_>, String>>()?;
    for container in containers {
        let changed = located
            .iter()
            .find(|(file, place)| file.changed > Some(container.process.started) && container.mounts(place));
        if let Some((file, _)) = changed {
            let StaticContainer { pod_uid, name, process, .. } = container;
            stale.push((StaleProcess { name, file: file.path.clone(), pod_uid: Some(pod_uid) }, process));
        }
    }
    Ok(stale)
}

fn components(files: &Filesystem) -> impl Iterator<Item = (&'static str, &'static str)> {
    COMPONENTS.into_iter().filter(|(name, _)| *name == KUBELET || files.root.has(&StaticPod::path_of(name)))
}

/// A file that the component reads once, and that has changed since.
fn changed_file_of(
    files: &Filesystem,
    name: &str,
    kubeconfig: &str,
    process: &Process,
) -> Result<Option<String>, String> {
    let Filesystem { root, layout, .. } = files;
    let mut read_once = vec![kubeconfig.to_owned()];
    if !matches!(files.credential, Credential::RootCa | Credential::Leaves) {
        let signs_tokens = name == CONTROLLER_MANAGER && files.credential == Credential::ServiceAccountKey;
        read_once = Vec::from_iter(signs_tokens.then(|| files.credential.key_file(layout)));
    } else if name == KUBELET {
        // It needs no restart for a pair that it has renewed itself.
        let is_ours =
            |link: &&str| root.resolve(link).is_ok_and(|pair| pair.to_string_lossy().contains("-keelwatch-"));
        read_once.extend(
            [paths::KUBELET_CLIENT, paths::KUBELET_SERVER].into_iter().filter(is_ours).map(str::to_owned),
        );
        read_once.extend([layout.ca_certificate(), paths::KUBELET_SELF_SIGNED.to_owned()]);
        read_once.extend(files.kubelet.tls_cert_file.clone());
    } else if let Some(pod) = StaticPod::read(root, name)?.filter(|_| name == CONTROLLER_MANAGER) {
        if Flags::of(&process.arguments).get(SIGNING_CERTIFICATE) != pod.flags.get(SIGNING_CERTIFICATE) {
            return Ok(Some(pod.path));
        }
        read_once.push(layout.ca_certificate());
    }
    Ok(read_once.into_iter().find(|path| root.changed(path) > Some(process.started)))
}
