//! Restarting etcd and the API server, which reload their certificates but not etcd's CA or the ServiceAccount key.

use std::{
    net::{TcpStream, ToSocketAddrs},
    thread::sleep,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use keelwatch_node_files::StaticPod;

use super::{Filesystem, StaleProcess, kubelet::running_kubelet, process_table::Process};
use crate::{
    credential::Credential,
    flags::{API_SERVER, ETCD},
};

/// How long requests that have begun get to finish.
const DRAIN_TIME: Duration = Duration::from_secs(3);
/// A kubelet that has run this long has read its manifests.
const KUBELET_START_TIME: Duration = Duration::from_secs(2);
const KUBELET_RETURN_TIME: Duration = Duration::from_secs(40);

/// The API server comes first: it uses only this host's etcd, so the balancer must have left it by the time that stops.
pub fn stale_servers(files: &Filesystem) -> Result<Vec<(StaleProcess, Process)>, String> {
    let credential = files.credential;
    let mut stale = Vec::new();
    for name in [API_SERVER, ETCD] {
        let Some(process) = running(files, name)? else { continue };
        let read_once = match credential {
            Credential::EtcdCa => vec![credential.trust_file(&files.layout)],
            Credential::ServiceAccountKey if name == API_SERVER => {
                vec![credential.trust_file(&files.layout), credential.key_file(&files.layout)]
            }
            _ => Vec::new(),
        };
        let changed = read_once.into_iter().find(|path| files.root.changed(path) > Some(process.started));
        let due = (files.servers_due_since > Some(process.started)).then(|| files.layout.pki.clone());
        stale.extend(
            changed
                .or(due)
                .map(|file| (StaleProcess { name: name.to_owned(), file, pod_uid: None }, process)),
        );
    }
    Ok(stale)
}

/// The process of the static pod, which is known by the certificate that it serves.
pub fn running(files: &Filesystem, name: &str) -> Result<Option<Process>, String> {
    let Some(pod) = StaticPod::read(&files.root, name)? else { return Ok(None) };
    let certificate = pod.flags.get(if name == ETCD { "cert-file" } else { "tls-cert-file" });
    Ok(certificate.and_then(|certificate| Process::find(name, certificate)))
}

/// It stops nothing unless a kubelet is there to start it again.
pub fn stop(files: &Filesystem, name: &str, process: &Process) -> Result<(), String> {
    let give_up = Instant::now() + KUBELET_RETURN_TIME;
    while running_kubelet().is_none_or(|kubelet| kubelet.started + KUBELET_START_TIME > Timestamp::now()) {
        if Instant::now() > give_up {
            return Err("the kubelet does not stay up, so nothing would start it again".to_owned());
        }
        sleep(Duration::from_millis(200));
    }
    let address =
        StaticPod::read(&files.root, name)?.filter(|_| name == API_SERVER).map(|pod| pod.address(6443));
    let socket = address.and_then(|address| address.to_socket_addrs().ok()?.next());
    let is_listening =
        || socket.is_some_and(|socket| TcpStream::connect_timeout(&socket, DRAIN_TIME).is_ok());
    // etcd hands over its leadership first, and then waits for its clients in the same way.
    process.stop_server(is_listening, DRAIN_TIME)
}
