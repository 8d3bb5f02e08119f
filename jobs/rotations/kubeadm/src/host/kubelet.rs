//! The kubelet's config, and what will start it again once it has stopped.

use std::{
    env, fs,
    os::unix::{fs::MetadataExt, process::CommandExt},
    process::Command,
};

use keelwatch_input::manifests;
use keelwatch_node_files::{Flags, Root, paths};
use keelwatch_node_jobs::ORDER_VARIABLE;
use keelwatch_results::text;

use super::{WHOLE_HOST, process_table::Process};
use crate::protocol::{Order, SystemdRequest};

pub const KUBELET: &str = "kubelet";
pub const KUBELET_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
const USUAL_CONFIG: &str = "/var/lib/kubelet/config.yaml";
const USUAL_UNIT: &str = "kubelet.service";
/// These start a program again whatever its exit code.
const SUPERVISORS: [&str; 4] = ["runsv", "s6-supervise", "supervise", "supervise-daemon"];
const SHELLS: [&str; 4] = ["sh", "bash", "dash", "ash"];

/// A flag wins over the config file, as it does for the kubelet.
#[derive(Default)]
pub struct KubeletConfig {
    pub client_ca_file: Option<String>,
    pub tls_cert_file: Option<String>,
    pub cert_dir: Option<String>,
    /// The address that it listens on, unless that is every address.
    pub address: Option<String>,
    /// Why the config file could not be read.
    pub problem: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Supervisor {
    /// With its unit. A restart works whatever the unit's `Restart=`, and skips its `RestartSec=`.
    Systemd(String),
    /// The kubelet's parent starts it again after a SIGTERM.
    Parent,
}

pub fn running_kubelet() -> Option<Process> {
    Process::find(KUBELET, KUBELET_KUBECONFIG)
}

impl KubeletConfig {
    /// `arguments` are those of the running kubelet, if there is one.
    pub fn read(whole_host: &Root, arguments: &[String]) -> Self {
        let flags = Flags::of(arguments);
        let path = flags.get("config").unwrap_or(USUAL_CONFIG);
        let read = || {
            manifests::only_document(&text::decode(
                &whole_host.read(path).map_err(|error| error.to_string())?,
            )?)
        };
        let file = read();
        let setting = |flag: &str, pointer: &str| {
            flags.get(flag).or_else(|| file.as_ref().ok()?.pointer(pointer)?.as_str()).map(str::to_owned)
        };
        Self {
            client_ca_file: setting("client-ca-file", "/authentication/x509/clientCAFile"),
            tls_cert_file: setting("tls-cert-file", "/tlsCertFile"),
            address: setting("address", "/address")
                .filter(|address| !["0.0.0.0", "::"].contains(&address.as_str())),
            cert_dir: flags.get("cert-dir").map(str::to_owned),
            problem: file
                .as_ref()
                .err()
                .filter(|_| flags.get("config").is_some())
                .map(|cause| format!("cannot read the kubelet's config {path}: {cause}")),
        }
    }
}

impl Supervisor {
    /// Fails if a kubelet that is stopped might stay down.
    pub fn of(kubelet: Option<&Process>) -> Result<Self, String> {
        let has_systemd = fs::read_to_string("/proc/1/comm").is_ok_and(|name| name.trim() == "systemd");
        let Some(kubelet) = kubelet else {
            return Ok(if has_systemd { Self::Systemd(USUAL_UNIT.to_owned()) } else { Self::Parent });
        };
        let cgroups = kubelet.proc_file("cgroup");
        let own_unit = cgroups.lines().map(paths::file_name).rfind(|name| name.ends_with(".service"));
        for unit in own_unit.into_iter().chain([USUAL_UNIT]).filter(|_| has_systemd) {
            let main = systemctl(SystemdRequest::MainPidOf(unit.to_owned()))?.trim().parse::<i32>();
            if main == Ok(kubelet.pid) || main == Ok(kubelet.parent) && unit.contains(KUBELET) {
                return Ok(Self::Systemd(unit.to_owned()));
            }
        }
        match Process::read(kubelet.parent) {
            Some(parent) if restarts_its_child(&parent, has_systemd) => Ok(Self::Parent),
            _ => Err("nothing would restart the kubelet: it is not the main process of a systemd service, and its \
                parent is not a supervisor"
                .to_owned()),
        }
    }

    /// With no `kubelet` running, only systemd can do anything.
    pub fn restart(&self, kubelet: Option<&Process>) -> Result<(), String> {
        match self {
            Self::Systemd(unit) => {
                systemctl(SystemdRequest::Restart(unit.clone()))?;
                kubelet.map_or(Ok(()), Process::wait_for_exit)
            }
            Self::Parent => kubelet.map_or(Ok(()), Process::terminate),
        }
    }
}

/// A script that is the host's init can only be a loop, because the host would stop if it ended.
fn restarts_its_child(parent: &Process, has_systemd: bool) -> bool {
    SUPERVISORS.contains(&parent.name()) || !has_systemd && parent.pid == 1 && SHELLS.contains(&parent.name())
}

/// systemctl has a deadline of its own for systemd's answer.
fn systemctl(request: SystemdRequest) -> Result<String, String> {
    let cannot = |cause: String| format!("cannot ask systemd about the kubelet: {cause}");
    let identity = |path: &str| fs::metadata(path).ok().map(|folder| (folder.dev(), folder.ino()));
    let mut command = if identity("/") == identity(WHOLE_HOST) {
        systemctl_command(&request)
    } else {
        let mut second_copy = Command::new("/proc/self/exe");
        second_copy
            .args(env::args_os().skip(1))
            .env(ORDER_VARIABLE, serde_json::json!(Order::Systemd(request)).to_string());
        second_copy
    };
    let output = command.output().map_err(|error| cannot(error.to_string()))?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        false => Err(cannot(String::from_utf8_lossy(&output.stderr).trim().to_owned())),
    }
}

/// The image has no systemctl, and the host's needs the host's libraries. It returns only if it fails.
pub fn become_systemctl(request: &SystemdRequest) -> String {
    let entered = std::os::unix::fs::chroot(WHOLE_HOST).and_then(|()| env::set_current_dir("/"));
    let error = entered.err().unwrap_or_else(|| systemctl_command(request).exec());
    format!("cannot run the host's systemctl: {error}")
}

fn systemctl_command(request: &SystemdRequest) -> Command {
    let mut command = Command::new("systemctl");
    command.env("PATH", "/usr/bin:/bin:/run/current-system/sw/bin").env("SYSTEMD_IGNORE_CHROOT", "1");
    match request {
        SystemdRequest::MainPidOf(unit) => {
            command.args(["show", "--property=MainPID", "--value", "--", unit])
        }
        SystemdRequest::Restart(unit) => command.args(["restart", "--no-block", "--", unit]),
    };
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_supervisor_or_an_init_script_is_trusted_to_restart_the_kubelet() {
        for (pid, program, has_systemd, expected) in [
            (1, "/bin/bash", false, true),
            (70, "runsv", true, true),
            (70, "/bin/bash", false, false),
            (70, "sudo", true, false),
            (1, "/sbin/init", false, false),
            (1, "/lib/systemd/systemd", true, false),
        ] {
            let parent =
                Process { pid, parent: 0, started: Default::default(), arguments: vec![program.to_owned()] };
            assert_eq!(restarts_its_child(&parent, has_systemd), expected, "{program}");
        }
    }

    #[test]
    fn the_config_is_the_one_that_the_kubelet_was_started_with() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(
            folder.path().join("own.yaml"),
            "authentication: {x509: {clientCAFile: /etc/kubernetes/ssl/ca.crt}}",
        )
        .unwrap();
        let read = |arguments: &str| {
            KubeletConfig::read(
                &Root::new(folder.path()),
                &Vec::from_iter(arguments.split(' ').map(str::to_owned)),
            )
        };
        assert_eq!(read("--config /own.yaml").client_ca_file.unwrap(), "/etc/kubernetes/ssl/ca.crt");
        assert_eq!(read("--config=/own.yaml --client-ca-file=/other").client_ca_file.unwrap(), "/other");
        assert!(read("--config=/gone.yaml").problem.unwrap().contains("/gone.yaml"));
    }
}
