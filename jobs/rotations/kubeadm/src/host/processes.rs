//! The kubelet, controller manager and scheduler, which read their kubeconfigs only when they start.

use std::{
    fs,
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use keelwatch_node_files::{Root, StaticPod, paths};
use rustix::process::{Pid, Signal, kill_process};

use super::changes::{CONTROLLER_MANAGER, SIGNING_FLAGS};

const KUBELET: &str = "kubelet";
/// With the kubeconfig of each.
const COMPONENTS: [(&str, &str); 3] = [
    (KUBELET, "kubelet.conf"),
    (CONTROLLER_MANAGER, "controller-manager.conf"),
    ("kube-scheduler", "scheduler.conf"),
];
const EXIT_TIME: Duration = Duration::from_secs(30);
/// The unit of times in /proc, on every architecture that Kubernetes runs on.
const TICK: Duration = Duration::from_millis(10);

pub struct Processes<'a> {
    root: &'a Root,
    has_restarted_kubelet: bool,
}

struct Process {
    pid: Pid,
    started: SystemTime,
    arguments: Vec<String>,
}

impl<'a> Processes<'a> {
    pub fn of(root: &'a Root) -> Self {
        Self { root, has_restarted_kubelet: false }
    }

    pub fn health_problems(&self) -> Vec<String> {
        let health_problem = |(name, kubeconfig)| match find(name, kubeconfig) {
            None => Some(format!("{name} is not running")),
            Some(process) => self
                .staleness(name, kubeconfig, &process)
                .map(|file| format!("{name} has not restarted since {file} changed")),
        };
        self.components().filter_map(health_problem).collect()
    }

    /// SIGTERM, after which systemd starts the kubelet again, and the kubelet the others. Returns their names.
    pub fn restart_stale(&mut self, with_kubelet: bool) -> Result<Vec<&'static str>, String> {
        let running: Vec<_> =
            self.components().filter_map(|(name, file)| Some((name, file, find(name, file)?))).collect();
        let is_stale =
            |(name, file, process): &&(&str, &str, Process)| self.staleness(name, file, process).is_some();
        // A new kubelet has forgotten its back-off, and starts a stopped container at once.
        let with_kubelet =
            with_kubelet || !self.has_restarted_kubelet && running.iter().any(|it| is_stale(&it));
        let due: Vec<_> =
            running.iter().filter(|it| is_stale(it) || it.0 == KUBELET && with_kubelet).collect();
        self.has_restarted_kubelet |= with_kubelet;
        due.iter().try_for_each(|(name, _, process)| {
            process.end().map_err(|cause| format!("cannot restart {name}: {cause}"))
        })?;
        Ok(due.iter().map(|(name, ..)| *name).collect())
    }

    fn components(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        COMPONENTS
            .into_iter()
            .filter(|(name, _)| *name == KUBELET || self.root.has(&StaticPod::path_of(name)))
    }

    /// A file that it reads once, and that has changed since.
    fn staleness(&self, name: &str, kubeconfig: &str, process: &Process) -> Option<String> {
        let mut files = vec![format!("{}/{kubeconfig}", paths::KUBERNETES)];
        if name == KUBELET {
            // It needs no restart for a pair that it has renewed itself.
            let is_ours = |link: &&str| {
                self.root.resolve(link).is_ok_and(|pair| pair.to_string_lossy().contains("-keelwatch-"))
            };
            files.extend(
                [paths::KUBELET_CLIENT, paths::KUBELET_SERVER].into_iter().filter(is_ours).map(str::to_owned),
            );
            files.extend([paths::CA_CERTIFICATE, paths::KUBELET_SELF_SIGNED].map(str::to_owned));
        } else if name == CONTROLLER_MANAGER {
            let pod = StaticPod::read(self.root, name).ok()??;
            let flag = SIGNING_FLAGS[0].0;
            if !process.arguments.contains(&format!("--{flag}={}", pod.flag(flag)?)) {
                return Some(pod.path);
            }
            files.push(paths::CA_CERTIFICATE.to_owned());
        }
        let changed =
            |path: &str| self.root.locate(path).and_then(|at| at.symlink_metadata()?.modified()).ok();
        files.into_iter().find(|path| changed(path).is_some_and(|changed| changed > process.started))
    }
}

/// Finds the host's own process. One of that name in a pod's network belongs to some other cluster.
fn find(name: &str, kubeconfig: &str) -> Option<Process> {
    let own_network = fs::read_link("/proc/self/ns/net").ok()?;
    let kubeconfig = format!("{}/{kubeconfig}", paths::KUBERNETES);
    let candidate = |pid: i32| {
        let command = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
        let arguments: Vec<_> =
            command.split(|byte| *byte == 0).map(|word| String::from_utf8_lossy(word).into_owned()).collect();
        let is_it = paths::file_name(&arguments[0]) == name
            && arguments.iter().any(|word| word.ends_with(&kubeconfig))
            && fs::read_link(format!("/proc/{pid}/ns/net")).ok()? == own_network;
        is_it.then(|| Some(Process { pid: Pid::from_raw(pid)?, started: start_of(pid)?, arguments }))?
    };
    let pids =
        fs::read_dir("/proc").ok()?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter_map(candidate).min_by_key(|process| process.started)
}

fn start_of(pid: i32) -> Option<SystemTime> {
    let status = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let ticks: u64 = status.rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()?;
    let uptime: f64 = fs::read_to_string("/proc/uptime").ok()?.split_whitespace().next()?.parse().ok()?;
    Some(SystemTime::now() - Duration::from_secs_f64((uptime - ticks as f64 * TICK.as_secs_f64()).max(0.0)))
}

impl Process {
    fn end(&self) -> Result<(), String> {
        // A process that has ended but is not yet reaped has no command line.
        let is_running = || {
            fs::read(format!("/proc/{}/cmdline", self.pid.as_raw_nonzero()))
                .is_ok_and(|line| !line.is_empty())
        };
        if let Err(error) = kill_process(self.pid, Signal::TERM)
            && is_running()
        {
            return Err(error.to_string());
        }
        let give_up = Instant::now() + EXIT_TIME;
        while is_running() {
            if Instant::now() > give_up {
                return Err(format!("it still runs {} s after SIGTERM", EXIT_TIME.as_secs()));
            }
            sleep(TICK * 2);
        }
        Ok(())
    }
}
