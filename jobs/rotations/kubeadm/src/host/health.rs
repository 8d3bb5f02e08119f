//! Whether a host works, by fresh handshakes with the very files that it would use at its next start.

use std::{
    net::{IpAddr, ToSocketAddrs, UdpSocket},
    thread::sleep,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use keelwatch_node_files::{Entry, Inventory, Kubeconfig, Served, StaticPod, paths, tls};
use keelwatch_x509::{Bundle, issue::Authority};
use url::Url;

use super::{
    Machine, ThisHost,
    http::{Https, authority, probe_client},
    kubelet::KUBELET_KUBECONFIG,
    processes::{Restarter, missing_components},
    signer_health,
};
use crate::flags::{API_SERVER, CONTROLLER_MANAGER, SCHEDULER};

/// A new kubelet has to start the static pods, and may first have to wait for a virtual IP to move.
const SETTLE_TIME: Duration = Duration::from_secs(90);
pub const ADMIN_KUBECONFIG: &str = "/etc/kubernetes/admin.conf";
/// It is in no group, so it is allowed nothing.
pub const PROBE_SUBJECT: &str = "CN=keelwatch-probe";

impl Machine for ThisHost<'_> {
    fn settle(&self) -> Result<(), String> {
        self.settle_within(SETTLE_TIME, false)
    }
}

impl ThisHost<'_> {
    /// `with_kubelet` restarts the kubelet even if none of its files has changed.
    pub(super) fn settle_within(&self, limit: Duration, mut with_kubelet: bool) -> Result<(), String> {
        let supervisor = self.supervisor.clone()?;
        let mut restarter = Restarter::new(&self.files, &supervisor, &self.excluded_pods);
        let give_up = Instant::now() + limit;
        loop {
            let restarted = restarter.restart_stale(std::mem::take(&mut with_kubelet))?;
            let mut health_problems = restarter.missing_containers();
            health_problems.extend(restarted.iter().map(|name| format!("{name} keeps needing a restart")));
            if health_problems.is_empty() {
                health_problems = self::health_problems(self);
            }
            if health_problems.is_empty() {
                if !restarter.restart_survivors()? {
                    return Ok(());
                }
                health_problems.push("the API server keeps restarting".to_owned());
            }
            if Instant::now() > give_up {
                return Err(format!("after {} s, {}", limit.as_secs(), health_problems.join("; ")));
            }
            sleep(Duration::from_millis(300));
        }
    }
}

/// Each group of checks runs only if the earlier ones pass, so that the first cause is the one reported.
pub(super) fn health_problems(host: &ThisHost) -> Vec<String> {
    let checks: [fn(&ThisHost) -> Vec<String>; 5] =
        [|host| missing_components(&host.files), servers, kubeconfigs, api_server, signer_health::problems];
    checks.iter().map(|check| check(host)).find(|found| !found.is_empty()).unwrap_or_default()
}

fn servers(host: &ThisHost) -> Vec<String> {
    let inventory = Inventory::take(&host.files.root, &host.files.layout, &host.address);
    let health_problem =
        |Served { by, from, chain }: &Served| match (chain, inventory.file(from).and_then(Entry::leaf)) {
            (Err(cause), _) => Some(format!("the {by} does not answer: {cause}")),
            (Ok(chain), Some(on_disk)) if by == "apiserver" && chain.first() != Some(on_disk) => {
                Some(format!("the {by} does not serve {from}"))
            }
            _ => None,
        };
    let silent =
        [(CONTROLLER_MANAGER, 10257), (SCHEDULER, 10259)].into_iter().filter_map(|(component, port)| {
            let (address, port) = match StaticPod::read(&host.files.root, component) {
                Ok(pod) => pod?.address(port),
                Err(cause) => return Some(cause),
            };
            tls::served_chain(&address, port)
                .err()
                .map(|cause| format!("{component} does not answer: {cause}"))
        });
    inventory.served.iter().filter_map(health_problem).chain(silent).collect()
}

fn kubeconfigs(host: &ThisHost) -> Vec<String> {
    let check = |path: &str| {
        let KubeconfigAccess { server, trusted, client } = KubeconfigAccess::read(host, path)?;
        expect(200, tls::status_of((&server.0, server.1), "/api", &trusted, client.as_deref()))
    };
    let paths = ["kubelet.conf", "controller-manager.conf", "scheduler.conf"]
        .map(|name| format!("{}/{name}", paths::KUBERNETES));
    let there = paths.iter().filter(|path| host.files.root.has(path));
    there.filter_map(|path| check(path).err().map(|cause| format!("{path} does not work: {cause}"))).collect()
}

fn api_server(host: &ThisHost) -> Vec<String> {
    let (pod, cas) = match (StaticPod::read(&host.files.root, API_SERVER), probing_cas(host)) {
        (Ok(Some(pod)), Ok(cas)) => (pod, cas),
        (Ok(None), _) => return Vec::new(),
        (Err(cause), _) | (_, Err(cause)) => return vec![cause],
    };
    let (address, port) = pod.address(6443);
    let trusted = host.files.trusted();
    let status = |path: &str, client: &[u8]| tls::status_of((&address, port), path, &trusted, Some(client));
    let accepts_clients_of = |ca: &Authority| {
        let client = probe_client(ca, &PROBE_SUBJECT.parse()?)?;
        Ok(status("/api", client.as_bytes())? != 401)
    };
    let mut health_problems =
        Vec::from_iter(require_trust("the API server", &trusted, &cas, accepts_clients_of).err());
    let client_in = |path: &str| KubeconfigAccess::read(host, path).ok()?.client;
    let admin = client_in(ADMIN_KUBECONFIG);
    let mut requests = vec![("/readyz".to_owned(), admin.clone().or_else(|| client_in(KUBELET_KUBECONFIG)))];
    if let Some(node) = node_name(host).filter(|_| admin.is_some()) {
        requests.push((format!("/api/v1/nodes/{node}/proxy/healthz"), admin));
    }
    for (path, client) in requests {
        let answer = client
            .ok_or("no kubeconfig has a client certificate".to_owned())
            // The API server cuts its connections to kubelets when it first sees a new client certificate.
            .and_then(|client| {
                status(&path, &client)
                    .ok()
                    .filter(|code| *code == 200)
                    .map_or_else(|| status(&path, &client), Ok)
            });
        health_problems
            .extend(expect(200, answer).err().map(|cause| format!("the API server's {path}: {cause}")));
    }
    health_problems
}

/// A handshake does not tell which CAs a server takes clients from. A client from each of the `cas` does.
pub(super) fn require_trust(
    server: &str,
    trusted: &Bundle,
    cas: &[Authority],
    accepts_clients_of: impl Fn(&Authority) -> Result<bool, String>,
) -> Result<(), String> {
    for ca in cas {
        let is_trusted = trusted.contains(ca.certificate());
        let is_accepted =
            accepts_clients_of(ca).map_err(|cause| format!("{server} does not answer: {cause}"))?;
        if is_accepted != is_trusted {
            let verb = if is_trusted { "does not accept" } else { "still accepts" };
            return Err(format!("{server} {verb} clients of {}", ca.certificate().label()));
        }
    }
    Ok(())
}

/// The CAs in the rotation's Secret that have not expired.
pub(super) fn probing_cas(host: &ThisHost) -> Result<Vec<Authority>, String> {
    let cannot = |cause: String| format!("cannot read the rotation's Secret: {cause}");
    let Some(keys) = &host.keys else { return Ok(Vec::new()) };
    let files = keys.list("").map_err(|error| cannot(error.to_string()))?;
    let read = |file: &String| Authority::read(&keys.read(file).map_err(|error| error.to_string())?);
    let mut cas = files
        .iter()
        .filter(|file| file.ends_with(".pem"))
        .map(read)
        .collect::<Result<Vec<_>, _>>()
        .map_err(cannot)?;
    cas.retain(|ca| ca.certificate().is_valid_at(Timestamp::now()));
    Ok(cas)
}

/// Connecting a UDP socket sends nothing. Its source is its destination only if that address is local.
pub(super) fn holds_the_vip(host: &ThisHost) -> bool {
    let is_here = || {
        let (name, port) = KubeconfigAccess::read(host, ADMIN_KUBECONFIG).ok()?.server;
        let server = (name.as_str(), port).to_socket_addrs().ok()?.next()?;
        let socket = UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
        socket.connect(server).ok()?;
        let is_its_own = server.ip().is_loopback() || host.address.parse::<IpAddr>() == Ok(server.ip());
        Some(socket.local_addr().ok()?.ip() == server.ip() && !is_its_own)
    };
    is_here().unwrap_or(false)
}

/// The address of this host's API server, if it has one.
pub(super) fn api_server_address(host: &ThisHost) -> Result<Option<String>, String> {
    Ok(StaticPod::read(&host.files.root, API_SERVER)?.map(|pod| authority(pod.address(6443))))
}

pub(super) fn admin_client(host: &ThisHost) -> Result<Https, String> {
    let client = KubeconfigAccess::read(host, ADMIN_KUBECONFIG)?.client;
    Https::new(
        Some(&host.files.trusted()),
        Some(&client.ok_or(format!("{ADMIN_KUBECONFIG} has no client certificate"))?),
    )
}

pub(super) fn node_name(host: &ThisHost) -> Option<String> {
    let client = KubeconfigAccess::read(host, KUBELET_KUBECONFIG).ok()?.client?;
    let entry = Entry::of("", Ok(client));
    entry.leaf()?.subject.values("CN").next()?.strip_prefix("system:node:").map(str::to_owned)
}

fn expect(wanted: u16, status: Result<u16, String>) -> Result<(), String> {
    status.and_then(|code| if code == wanted { Ok(()) } else { Err(format!("the answer is {code}")) })
}

pub(super) struct KubeconfigAccess {
    pub server: (String, u16),
    trusted: Bundle,
    client: Option<Vec<u8>>,
}

impl KubeconfigAccess {
    pub fn read(host: &ThisHost, path: &str) -> Result<Self, String> {
        let load = |path: &str| host.files.root.read(path).map_err(|error| format!("{path}: {error}"));
        let kubeconfig = Kubeconfig::read(&load(path)?)?;
        let [cluster, user] = kubeconfig.context(None).ok_or("it has no current context")?;
        let url = kubeconfig
            .server(&cluster)
            .and_then(|server| Url::parse(server).ok())
            .ok_or("it names no server")?;
        let name = url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        Ok(Self {
            server: (name, url.port().unwrap_or(443)),
            trusted: kubeconfig.authority(&cluster, &load)?,
            client: kubeconfig.expose_client(&user, &load).transpose()?,
        })
    }
}
