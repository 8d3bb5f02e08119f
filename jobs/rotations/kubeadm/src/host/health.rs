//! Whether a host works, by fresh handshakes with the very files that it would use at its next start.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use jiff::{SignedDuration, Timestamp};
use keelwatch_node_files::{Entry, Inventory, Kubeconfig, Served, StaticPod, paths, tls};
use keelwatch_x509::{
    Bundle, KeyType, PrivateKey,
    issue::{Authority, Usage},
};
use url::Url;

use super::{Machine, ThisHost, changes::CONTROLLER_MANAGER, processes::Processes};

/// systemd waits 10 s to restart a kubelet, which then has to start the static pods.
const SETTLE_TIME: Duration = Duration::from_secs(90);

impl Machine for ThisHost<'_> {
    fn settle(&self) -> Result<(), String> {
        let mut processes = Processes::of(&self.root);
        let give_up = Instant::now() + SETTLE_TIME;
        loop {
            processes.restart_stale(false)?;
            let health_problems = health_problems(self);
            if health_problems.is_empty() {
                return Ok(());
            } else if Instant::now() > give_up {
                return Err(format!("after {} s, {}", SETTLE_TIME.as_secs(), health_problems.join("; ")));
            }
            sleep(Duration::from_millis(300));
        }
    }
}

/// Each group of checks runs only if the earlier ones pass, so that the first cause is the one reported.
pub(super) fn health_problems(host: &ThisHost) -> Vec<String> {
    let checks: [fn(&ThisHost) -> Vec<String>; 4] =
        [|host| Processes::of(&host.root).health_problems(), servers, kubeconfigs, api_server];
    checks.iter().map(|check| check(host)).find(|found| !found.is_empty()).unwrap_or_default()
}

fn servers(host: &ThisHost) -> Vec<String> {
    let inventory = Inventory::take(&host.root, &host.address);
    let health_problem =
        |Served { by, from, chain }: &Served| match (chain, inventory.file(from).and_then(Entry::leaf)) {
            (Err(cause), _) => Some(format!("the {by} does not answer: {cause}")),
            (Ok(chain), Some(on_disk)) if by == "apiserver" && chain.first() != Some(on_disk) => {
                Some(format!("the {by} does not serve {from}"))
            }
            _ => None,
        };
    let silent = [(CONTROLLER_MANAGER, 10257), ("kube-scheduler", 10259)].into_iter().filter_map(
        |(component, port)| {
            let (address, port) = StaticPod::read(&host.root, component).ok()??.address(port);
            tls::served_chain(&address, port)
                .err()
                .map(|cause| format!("{component} does not answer: {cause}"))
        },
    );
    inventory.served.iter().filter_map(health_problem).chain(silent).collect()
}

fn kubeconfigs(host: &ThisHost) -> Vec<String> {
    let check = |path: &str| {
        let KubeconfigAccess { server, trusted, client } = KubeconfigAccess::read(host, path)?;
        expect(200, tls::status_of((&server.0, server.1), "/api", &trusted, client.as_deref()))
    };
    let paths = ["kubelet.conf", "controller-manager.conf", "scheduler.conf"]
        .map(|name| format!("{}/{name}", paths::KUBERNETES));
    let there = paths.iter().filter(|path| host.root.has(path));
    there.filter_map(|path| check(path).err().map(|cause| format!("{path} does not work: {cause}"))).collect()
}

fn api_server(host: &ThisHost) -> Vec<String> {
    let Ok(Some(pod)) = StaticPod::read(&host.root, "kube-apiserver") else { return Vec::new() };
    let (address, port) = pod.address(6443);
    let trusted = host
        .root
        .read(paths::CA_CERTIFICATE)
        .ok()
        .and_then(|pem| Bundle::read(&pem).ok())
        .unwrap_or_default();
    let status = |path: &str, client: &[u8]| tls::status_of((&address, port), path, &trusted, Some(client));
    let mut health_problems = Vec::new();
    // A handshake does not tell which CAs a server takes clients from. A client from each of them does.
    for file in host.keys.list("").unwrap_or_default() {
        let Some(ca) = host.keys.read(&file).ok().and_then(|pem| Authority::read(&pem).ok()) else {
            continue;
        };
        let is_trusted = trusted.contains(ca.certificate());
        let answer = probe_client(&ca).and_then(|client| status("/api", client.as_bytes()));
        if answer.as_ref().map(|code| *code != 401) != Ok(is_trusted)
            && ca.certificate().is_valid_at(Timestamp::now())
        {
            let verb = if is_trusted { "does not accept" } else { "still accepts" };
            health_problems
                .push(format!("the API server {verb} clients of {} ({answer:?})", ca.certificate().label()));
        }
    }
    // This is also the API server's first call with a new client certificate, which may fail once.
    let admin = KubeconfigAccess::read(host, &format!("{}/admin.conf", paths::KUBERNETES))
        .ok()
        .and_then(|admin| admin.client);
    if let Some((admin, node)) = admin.zip(node_name(host)) {
        for path in ["/readyz".to_owned(), format!("/api/v1/nodes/{node}/proxy/healthz")] {
            health_problems.extend(
                expect(200, status(&path, &admin))
                    .err()
                    .map(|cause| format!("the API server's {path}: {cause}")),
            );
        }
    }
    health_problems
}

/// The certificate is in no group, and expires in a minute.
fn probe_client(ca: &Authority) -> Result<String, String> {
    let key = PrivateKey::generate(KeyType::Ecdsa(256))?;
    let now = Timestamp::now();
    let certificate = ca.issue(
        &"CN=keelwatch-probe".parse()?,
        Usage::Client,
        &key,
        [now, now + SignedDuration::from_mins(1)],
    )?;
    Ok(certificate.to_pem() + &key.expose_pem())
}

fn node_name(host: &ThisHost) -> Option<String> {
    let client = KubeconfigAccess::read(host, &format!("{}/kubelet.conf", paths::KUBERNETES)).ok()?.client?;
    let entry = Entry::of("", Ok(client));
    entry.leaf()?.subject.values("CN").next()?.strip_prefix("system:node:").map(str::to_owned)
}

fn expect(wanted: u16, status: Result<u16, String>) -> Result<(), String> {
    status.and_then(|code| if code == wanted { Ok(()) } else { Err(format!("the answer is {code}")) })
}

struct KubeconfigAccess {
    server: (String, u16),
    trusted: Bundle,
    client: Option<Vec<u8>>,
}

impl KubeconfigAccess {
    fn read(host: &ThisHost, path: &str) -> Result<Self, String> {
        let load = |path: &str| host.root.read(path).map_err(|error| format!("{path}: {error}"));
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
