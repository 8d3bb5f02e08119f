//! Pairs each process that reads its certificates once with the files that it read.
//!
//! Start times come from the API and from the kubelet's socket, so the Job needs no view of the host's processes.

use keelwatch_kube::Cluster;
use keelwatch_node_files::{Entry, EntryPart, Inventory, paths};
use keelwatch_workloads::{Pod, pods};

use crate::observation::{CertLocation, Observation, Rank, RunningProcess};

/// Both reload their certificates. What they serve is compared with the files instead.
const RELOADING: [&str; 2] = ["kube-apiserver", "etcd"];

pub async fn pods_with_host_paths(cluster: &Cluster, seen: &mut Observation) -> Vec<Pod> {
    let place = CertLocation::new(Rank::Object, "source/pods");
    seen.measured.push(place.subject.clone());
    let listed = pods(cluster, None).await;
    let mut pods =
        listed.inspect_err(|error| seen.unreadable(&place, &error.to_string())).unwrap_or_default();
    pods.retain(|pod| {
        !pod.host_paths.is_empty() && pod.component().is_none_or(|name| !RELOADING.contains(&name))
    });
    pods
}

pub fn add(node: &str, inventory: &Inventory, pods: &[Pod], seen: &mut Observation) {
    // A kubeconfig's entry for a file that it names is dated by the kubeconfig, and such a file is reloaded.
    let files = |is_read: &dyn Fn(&Entry) -> bool| {
        Vec::from_iter(
            inventory.entries.iter().filter(|entry| entry.stored_in.is_none() && is_read(entry)).cloned(),
        )
    };
    match inventory.kubelet_started {
        Some(started) => seen.processes.push(RunningProcess {
            subject: format!("node/{node}/process/kubelet"),
            started,
            files: files(&|entry| paths::file_name(&entry.path) == "kubelet.conf"),
        }),
        None => seen.notes.push(format!(
            "The kubelet on {node} was not checked for replaced files, because its socket is not in {}",
            paths::KUBELET_SOCKETS
        )),
    }
    for pod in pods.iter().filter(|pod| pod.node == node) {
        let name = if pod.is_static() { pod.name.trim_end_matches(&format!("-{node}")) } else { &pod.name };
        let subject = match pod.component() {
            Some(component) => format!("node/{node}/process/{component}"),
            None => format!("node/{node}/process/{}/{name}", pod.namespace),
        };
        let process = |started| RunningProcess {
            subject,
            started,
            files: files(&|entry| reads_once(pod, entry, inventory)),
        };
        seen.processes.extend(pod.started.map(process));
    }
}

/// A pod that mounts a whole folder, as a node exporter does, is taken to read only the files that it names.
fn reads_once(pod: &Pod, entry: &Entry, inventory: &Inventory) -> bool {
    let name = paths::file_name(&entry.path);
    if pod.component() == Some("kube-controller-manager") {
        return name == "controller-manager.conf" || entry.path == inventory.layout.ca_certificate();
    }
    let is_named = pod.arguments.iter().any(|word| word.ends_with(&format!("/{name}")));
    // The kubelet renews its own pair, and those who share it reload it.
    let is_renewed = entry.part == EntryPart::Whole && paths::is_within(&entry.path, paths::KUBELET_PKI);
    let real_path = inventory.pki_links_to.as_ref().map(|folder| entry.path.replacen(paths::PKI, folder, 1));
    let mut names = [&entry.path].into_iter().chain(&real_path);
    names.any(|path| pod.host_paths.contains(path) || pod.mounts(path) && is_named && !is_renewed)
}
