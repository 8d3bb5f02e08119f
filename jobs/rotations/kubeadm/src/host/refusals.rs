//! How a host differs from what a rotation can change safely.

use jiff::{SignedDuration, Timestamp};
use keelwatch_node_files::{Entry, EntryPart, Inventory, Kubeconfig, StaticPod, paths};
use keelwatch_x509::{Bundle, embedded_certificates};

use super::{
    Filesystem,
    disk::{Content, content_of},
    key_swap,
    kubelet::KUBELET_KUBECONFIG,
};
use crate::files::rotated_files;
use crate::flags::{
    API_SERVER, COMPONENTS, CONTROLLER_MANAGER, ETCD, flag_problems, known_uses, would_not_reload,
};

pub fn refusals(
    files: &Filesystem,
    inventory: &Inventory,
    is_control_plane: bool,
) -> Result<Vec<String>, String> {
    let mut problems: Vec<_> = unreadable(inventory).collect();
    problems.extend(kubelet_problems(files));
    problems.extend(links(files, inventory));
    let trusted = files.trusted();
    let rotated = rotated_files(inventory, &trusted, is_control_plane);
    problems.extend(dated_in_the_future(inventory));
    for name in ["etcd/ca.crt", "front-proxy-ca.crt"] {
        if inventory.file(&files.layout.file(name)).is_some_and(|entry| trusted.overlaps(&entry.certificates))
        {
            problems.push(format!("{name} is the root CA too, and must first be given a CA of its own"));
        }
    }
    for component in COMPONENTS {
        let Some(pod) = StaticPod::read(&files.root, component)? else { continue };
        problems.extend(flag_problems(component, &pod.flags, &files.layout, |path| {
            files.layout.own_name(&files.root, path)
        }));
        let is_a_rotated_kubeconfig =
            |path: String| path.ends_with(".conf") && rotated.iter().any(|file| file.path == path);
        let webhooks = pod.flags.iter().filter(|(_, value)| {
            component == API_SERVER && pod.on_host(value).is_some_and(is_a_rotated_kubeconfig)
        });
        problems.extend(webhooks.map(|(flag, _)| would_not_reload(component, flag)));
        problems.extend(copies_in_use(files, component, &pod, &trusted));
    }
    problems.extend(missing(files, is_control_plane));
    Ok(problems)
}

/// It covers only the files that depend on the cluster's CA, and the folders that may hold them.
pub fn unreadable(inventory: &Inventory) -> impl Iterator<Item = String> {
    let layout = &inventory.layout;
    let is_needed = |entry: &&Entry| {
        let path = entry.path.as_str();
        path.starts_with(&layout.file("apiserver"))
            || Kubeconfig::KUBEADM_FILES.contains(&paths::file_name(path))
            || [&layout.ca_certificate(), &layout.signer(), paths::KUBELET_CLIENT, paths::KUBELET_SERVER]
                .contains(&path)
            || [paths::KUBERNETES, &layout.pki, paths::KUBELET_PKI].contains(&path)
    };
    let needed = inventory.entries.iter().filter(is_needed);
    needed.filter_map(|entry| Some(format!("{}: {}", entry.path, entry.problem.as_ref()?)))
}

pub fn missing(files: &Filesystem, is_control_plane: bool) -> impl Iterator<Item = String> {
    let mut needed = vec![KUBELET_KUBECONFIG.to_owned(), files.layout.ca_certificate()];
    if is_control_plane {
        needed.extend(
            ["controller-manager.conf", "scheduler.conf"].map(|name| format!("{}/{name}", paths::KUBERNETES)),
        );
        needed.extend([files.layout.file("apiserver.crt"), StaticPod::path_of(API_SERVER)]);
    }
    needed.into_iter().filter(|path| !files.root.has(path)).map(|path| format!("there is no {path}"))
}

pub fn kubelet_problems(files: &Filesystem) -> impl Iterator<Item = String> {
    let moved =
        files.kubelet.cert_dir.as_ref().filter(|folder| folder.trim_end_matches('/') != paths::KUBELET_PKI);
    let moved = moved.map(|folder| {
        format!("the kubelet keeps its certificates in {folder}, and not in {}", paths::KUBELET_PKI)
    });
    files.kubelet.problem.clone().into_iter().chain(moved)
}

/// No restart could make a process newer than such a file.
pub fn dated_in_the_future(inventory: &Inventory) -> Option<String> {
    let soon = Timestamp::now() + SignedDuration::from_secs(2);
    let entry = inventory.entries.iter().find(|entry| entry.changed > Some(soon))?;
    Some(format!("{} was last changed in the future: check the clock, then run `touch -h` on it", entry.path))
}

/// A rename would replace the link, and leave the file that it points to as it was.
pub fn links(files: &Filesystem, inventory: &Inventory) -> impl Iterator<Item = String> {
    let entries = inventory.entries.iter().filter(|entry| !matches!(entry.part, EntryPart::User(_)));
    let changed = entries.map(|entry| entry.path.clone()).chain([
        files.credential.key_file(&files.layout),
        files.credential.trust_file(&files.layout),
        StaticPod::path_of(CONTROLLER_MANAGER),
    ]);
    let is_a_link = |path: &String| matches!(content_of(&files.root, path), Ok(Content::Link(target)) if !key_swap::is_part_of_a_swap(&target));
    changed
        .filter(|path| path.starts_with(paths::KUBERNETES))
        .filter(is_a_link)
        .map(|path| format!("{path} is a link"))
}

/// Flags that name a copy of the root CA, or that show an etcd or a front proxy which trusts it.
fn copies_in_use(files: &Filesystem, component: &str, pod: &StaticPod, trusted: &Bundle) -> Vec<String> {
    let problem = |(flag, value): (&str, &str)| {
        let is_for_a_peer =
            component == ETCD || flag.starts_with("etcd-") || flag.starts_with("proxy-client-");
        let names_cas =
            flag.ends_with("ca-file") || flag.ends_with("cafile") || flag.ends_with("certificate-authority");
        let is_relevant = names_cas || is_for_a_peer && flag.contains("cert") && flag.ends_with("file");
        let path = pod.on_host(value).filter(|_| is_relevant && !known_uses(component).contains(&flag))?;
        let held = match files.whole_host.read(&path) {
            Ok(bytes) => {
                Bundle::from_iter(embedded_certificates(&bytes).iter().flat_map(|group| group.to_vec()))
            }
            Err(error) => {
                return Some(format!("cannot read {path}, which {component} has for --{flag}: {error}"));
            }
        };
        if held.overlaps(trusted) {
            return Some(would_not_reload(component, flag));
        }
        held.iter().any(|own| trusted.verifies(own, &[])).then(|| {
            format!("{component} has a certificate from the root CA for --{flag}, so its peer trusts a copy of that CA")
        })
    };
    pod.flags.iter().filter_map(problem).collect()
}
