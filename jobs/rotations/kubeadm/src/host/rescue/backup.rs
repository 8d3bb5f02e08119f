//! The copies that a rescue makes first, and the note that it has not finished.

use std::{
    fs::{self, DirBuilder, File},
    os::unix::fs::DirBuilderExt,
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use keelwatch_node_files::{Root, StaticPod, paths};

use crate::{
    flags::ETCD,
    host::{
        Filesystem,
        disk::{Disk, Ownership, RealDisk, Write},
        servers,
    },
    rescue::protocol::{RESCUE_FOLDER, Unfinished},
};

/// An order whose connection was cut carries on, and the next try waits for it.
const LOCK_TIME: Duration = Duration::from_secs(300);

pub fn lock() -> Result<File, String> {
    let open = DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(RESCUE_FOLDER)
        .and_then(|()| File::open(RESCUE_FOLDER));
    let folder = open.map_err(|error| format!("cannot open {RESCUE_FOLDER}: {error}"))?;
    let give_up = Instant::now() + LOCK_TIME;
    while folder.try_lock().is_err() {
        if Instant::now() > give_up {
            return Err("another rescue is running on this host".to_owned());
        }
        sleep(Duration::from_millis(200));
    }
    Ok(folder)
}

pub fn unfinished(root: &Root) -> Result<Option<Unfinished>, String> {
    let read = || {
        serde_json::from_slice(&root.read(&note_path()).map_err(|error| error.to_string())?)
            .map_err(|error| error.to_string())
    };
    root.has(&note_path()).then(read).transpose().map_err(|cause| format!("{}: {cause}", note_path()))
}

/// Backs up, unless an earlier try has. The note is written last, so it shows that the backup is whole.
pub fn begin(files: &Filesystem, restart_servers: bool, restart_pods: bool) -> Result<Unfinished, String> {
    let earlier = unfinished(&files.root)?;
    let mut note = earlier.clone().unwrap_or_default();
    if earlier.is_none() {
        note.backup = format!("{RESCUE_FOLDER}/backup-{}", Timestamp::now().strftime("%Y%m%dT%H%M%SZ"));
        fs::create_dir_all(&note.backup)
            .map_err(|error| format!("cannot create {}: {error}", note.backup))?;
        copy(paths::KUBERNETES, &format!("{}/kubernetes", note.backup))?;
        copy(paths::KUBELET_PKI, &format!("{}/kubelet-pki", note.backup))?;
    }
    if restart_servers && !note.restart_servers {
        copy_etcd(files, &format!("{}/etcd", note.backup))?;
    }
    note.restart_servers |= restart_servers;
    note.restart_pods |= restart_pods;
    let content = serde_json::json!(note).to_string();
    RealDisk(&files.root).write(&Write::file(&note_path(), content, Ownership::private())).map(|()| note)
}

pub fn end(root: &Root) -> Result<(), String> {
    RealDisk(root).write(&Write::removal(&note_path()))?;
    // A host that needed nothing has no backup, and is left with no trace.
    drop(fs::remove_dir(RESCUE_FOLDER));
    Ok(())
}

/// No client can connect for a snapshot. A copy while etcd is held still is as good as its disk after a power cut.
fn copy_etcd(files: &Filesystem, to: &str) -> Result<(), String> {
    let Some(pod) = StaticPod::read(&files.root, ETCD)? else { return Ok(()) };
    let data = pod.flags.get("data-dir").and_then(|folder| pod.on_host(folder));
    let data = data.ok_or(format!("{} does not keep its --data-dir on the host", pod.path))?;
    match servers::running(files, ETCD)? {
        Some(etcd) => etcd.paused_for(|| copy(&data, to))?,
        None => copy(&data, to),
    }
}

/// A part of a copy would only fill the disk that etcd needs.
fn copy(from: &str, to: &str) -> Result<(), String> {
    drop(fs::remove_dir_all(to));
    let output = Command::new("cp").args(["-a", &format!("{from}/."), to]).output();
    let cause = match output {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).lines().next().unwrap_or_default().to_owned(),
        Err(error) => error.to_string(),
    };
    drop(fs::remove_dir_all(to));
    Err(format!("cannot back up {from}, so nothing was changed on this host: {cause}"))
}

fn note_path() -> String {
    format!("{RESCUE_FOLDER}/unfinished.json")
}
