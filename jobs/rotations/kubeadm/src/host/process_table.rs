//! The host's processes, from /proc.

use std::{
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use keelwatch_node_files::paths;
use rustix::process::{Pid, Signal, kill_process};

/// Kubernetes' default grace period.
const EXIT_TIME: Duration = Duration::from_secs(30);
/// The longest `--shutdown-delay-duration` that is waited for.
const SHUTDOWN_DELAY: Duration = Duration::from_secs(75);
/// The unit of times in /proc, on every architecture that Kubernetes runs on.
const TICK: Duration = Duration::from_millis(10);

pub struct Process {
    pub pid: i32,
    pub parent: i32,
    pub started: Timestamp,
    pub arguments: Vec<String>,
}

impl Process {
    pub fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::read(entry.file_name().to_str()?.parse().ok()?))
    }

    /// Returns `None` for a kernel thread, and for a process that has ended.
    pub fn read(pid: i32) -> Option<Self> {
        let command = fs::read(format!("/proc/{pid}/cmdline")).ok().filter(|command| !command.is_empty())?;
        let status = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let fields: Vec<_> = status.rsplit_once(')')?.1.split_whitespace().collect();
        let since_boot = TICK.mul_f64(fields.get(19)?.parse().ok()?);
        let uptime: f64 = fs::read_to_string("/proc/uptime").ok()?.split_whitespace().next()?.parse().ok()?;
        Some(Self {
            pid,
            parent: fields.get(1)?.parse().ok()?,
            started: Timestamp::now() - Duration::from_secs_f64(uptime).saturating_sub(since_boot),
            arguments: String::from_utf8_lossy(&command).split_terminator('\0').map(str::to_owned).collect(),
        })
    }

    /// Finds the host's own process. One of that name in a pod's network belongs to some other cluster.
    pub fn find(name: &str, kubeconfig: &str) -> Option<Self> {
        let own_network = namespace_of("self", "net")?;
        let is_it = |process: &Self| {
            process.name() == name
                && process.arguments.iter().any(|word| word.ends_with(kubeconfig))
                && namespace_of(process.pid, "net").as_ref() == Some(&own_network)
        };
        Self::all().filter(is_it).min_by_key(|process| process.started)
    }

    pub fn name(&self) -> &str {
        self.arguments.first().map_or("", |program| paths::file_name(program))
    }

    /// One of its files in /proc. It is empty if the process has ended.
    pub fn proc_file(&self, name: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{name}", self.pid)).unwrap_or_default()
    }

    pub fn terminate(&self) -> Result<(), String> {
        self.signal(Signal::TERM)?;
        self.wait_for_exit()
    }

    /// Stops a container's first process as a runtime would. It would ignore a SIGTERM that it has no handler for.
    pub fn stop_container(&self) -> Result<(), String> {
        let caught = self
            .proc_file("status")
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("SigCgt:")?.trim(), 16).ok());
        let handles_sigterm = caught.is_none_or(|mask| mask >> (Signal::TERM.as_raw() - 1) & 1 == 1);
        if handles_sigterm && self.terminate().is_ok() {
            return Ok(());
        }
        self.signal(Signal::KILL)?;
        self.wait_for_exit()
    }

    /// An API server stops listening, then serves its watches for another minute. Those are cut after `drain_time`.
    pub fn stop_server(&self, is_listening: impl Fn() -> bool, drain_time: Duration) -> Result<(), String> {
        self.signal(Signal::TERM)?;
        let give_up = Instant::now() + SHUTDOWN_DELAY;
        while Self::read(self.pid).is_some() && is_listening() && Instant::now() < give_up {
            sleep(TICK * 10);
        }
        let cut = Instant::now() + drain_time;
        while Self::read(self.pid).is_some() && Instant::now() < cut {
            sleep(TICK * 2);
        }
        self.signal(Signal::KILL)?;
        self.wait_for_exit()
    }

    /// Holds the process still while `work` runs.
    pub fn paused_for<T>(&self, work: impl FnOnce() -> T) -> Result<T, String> {
        self.signal(Signal::STOP)?;
        let result = work();
        self.signal(Signal::CONT).map(|()| result)
    }

    pub fn wait_for_exit(&self) -> Result<(), String> {
        let give_up = Instant::now() + EXIT_TIME;
        while Self::read(self.pid).is_some() {
            if Instant::now() > give_up {
                return Err(format!("it still runs {} s after it was told to stop", EXIT_TIME.as_secs()));
            }
            sleep(TICK * 2);
        }
        Ok(())
    }

    fn signal(&self, signal: Signal) -> Result<(), String> {
        // Its ID may have been given to another process since.
        if Self::read(self.pid).is_none_or(|now| now.arguments != self.arguments) {
            return Ok(());
        }
        match Pid::from_raw(self.pid).map(|pid| kill_process(pid, signal)) {
            Some(Err(error)) if Self::read(self.pid).is_some() => Err(error.to_string()),
            _ => Ok(()),
        }
    }
}

pub fn namespace_of(process: impl std::fmt::Display, kind: &str) -> Option<std::path::PathBuf> {
    fs::read_link(format!("/proc/{process}/ns/{kind}")).ok()
}
