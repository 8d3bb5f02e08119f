//! The running containers of static pods, and the host's files that each has mounted.
//!
//! They are found by their mounts, because a static pod may have no mirror pod in the API.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use keelwatch_node_files::{Root, paths};

use super::process_table::{Process, namespace_of};
use crate::flags::COMPONENTS;

pub struct StaticContainer {
    pub pod_uid: String,
    pub name: String,
    pub process: Process,
    mounts: Vec<Mount>,
}

/// A line of /proc/PID/mountinfo.
struct Mount {
    device: String,
    /// What is mounted, as a path within its own file system.
    source: String,
    target: String,
}

/// A file as mountinfo would name it, whichever mount it is seen through.
pub struct MountedFile {
    device: String,
    source: PathBuf,
}

impl StaticContainer {
    /// kubeadm's own are left out.
    pub fn all() -> Vec<Self> {
        let is_first_in_its_container =
            |process: &Process| namespace_of(process.pid, "mnt") != namespace_of(process.parent, "mnt");
        let mut found: Vec<_> =
            Process::all().filter(is_first_in_its_container).filter_map(Self::of).collect();
        // `kubectl exec` starts later processes in the same way.
        found.sort_by_key(|container| std::cmp::Reverse(container.process.started));
        let by_name = found
            .into_iter()
            .map(|container| ((container.pod_uid.clone(), container.name.clone()), container));
        BTreeMap::from_iter(by_name).into_values().collect()
    }

    fn of(process: Process) -> Option<Self> {
        let mounts = parse_mounts(&process.proc_file("mountinfo"));
        let (pod_uid, name) = mounts.iter().find_map(Mount::container)?;
        // The kubelet gives a static pod a hash for its UID, where the API server would give a UUID.
        let is_wanted = !pod_uid.contains('-') && !COMPONENTS.contains(&name.as_str());
        is_wanted.then_some(Self { pod_uid, name, process, mounts })
    }

    pub fn mounts(&self, file: &MountedFile) -> bool {
        let covers = |source: &str| {
            // A mount of the kubelet's link is a mount of the pair that it pointed to at the time.
            let is_an_earlier_pair =
                paths::is_dated_kubelet_pair(source) && Path::new(source).parent() == file.source.parent();
            file.source.starts_with(source) || is_an_earlier_pair
        };
        self.mounts.iter().any(|mount| mount.device == file.device && covers(&mount.source))
    }
}

impl Mount {
    /// The kubelet mounts pods/UID/containers/NAME/ID in every container, for its termination message.
    fn container(&self) -> Option<(String, String)> {
        match self.source.rsplit('/').collect::<Vec<_>>()[..] {
            [_, name, "containers", uid, ..] if uid.len() >= 32 => Some((uid.to_owned(), name.to_owned())),
            _ => None,
        }
    }
}

impl MountedFile {
    pub fn of(root: &Root, path: &str) -> Result<Self, String> {
        let find = || {
            let place = root.locate(path).ok()?;
            Self::among(parse_mounts(&fs::read_to_string("/proc/self/mountinfo").ok()?), &place)
        };
        find().ok_or(format!("cannot tell which containers mount {path}"))
    }

    fn among(mounts: Vec<Mount>, place: &Path) -> Option<Self> {
        let covering = mounts.into_iter().filter(|mount| place.starts_with(&mount.target));
        let Mount { device, source, target } = covering.max_by_key(|mount| mount.target.len())?;
        Some(Self { device, source: Path::new(&source).join(place.strip_prefix(target).ok()?) })
    }
}

fn parse_mounts(mountinfo: &str) -> Vec<Mount> {
    let mount = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, _, device, source, target, ..] => Some(Mount {
            device: device.to_owned(),
            source: source.trim_end_matches("//deleted").to_owned(),
            target: target.to_owned(),
        }),
        _ => None,
    };
    mountinfo.lines().filter_map(mount).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_covered_by_a_mount_of_itself_or_of_a_folder_above_it_even_once_replaced() {
        let own = parse_mounts("1 0 0:9 / / rw\n2 1 8:1 /etc/kubernetes /host/etc/kubernetes rw");
        let admin = MountedFile::among(own, Path::new("/host/etc/kubernetes/admin.conf")).unwrap();
        for (line, expected) in [
            ("8:1 /etc/kubernetes/admin.conf//deleted /kubeconfig", true),
            ("8:1 /etc/kubernetes /etc/kubernetes", true),
            ("8:1 / /host", true),
            ("0:7 / /", false),
            ("8:1 /etc/kubernetes/admin.conf.d /a", false),
            ("8:1 /etc/kubernetes/pki /a", false),
        ] {
            let process = Process::read(std::process::id() as i32).unwrap();
            let mounts = parse_mounts(&format!("3 2 {line} rw"));
            let container = StaticContainer { pod_uid: String::new(), name: String::new(), process, mounts };
            assert_eq!(container.mounts(&admin), expected, "{line}");
        }
    }
}
