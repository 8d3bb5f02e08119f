//! A fake API server with simulated kubelets, for what the lab cannot do: wrong clocks, faults on cue, 5,000 nodes.

mod routes;
mod state;

use std::{
    collections::HashMap,
    fs,
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use tempfile::TempDir;
use tokio::{net::TcpListener, task::JoinSet};

use self::state::State;
use crate::{RUNTIME, tls::Identity};

pub const TOKEN: &str = "fake-bearer-token";

#[derive(Clone, Default)]
pub struct FakeNode {
    pub name: String,
    pub offset_ms: i64,
    /// Its last renewal was an hour ago.
    pub dead: bool,
}

#[derive(Clone)]
pub struct Scenario {
    pub nodes: Vec<FakeNode>,
    pub api_offset_ms: i64,
    /// Kubelets renew at a quarter of this.
    pub lease_seconds: u64,
    /// Added to every request, half on the way in and half on the way out.
    pub latency: Duration,
    /// Requests whose path and query hold one of these get a 403.
    pub forbidden: Vec<&'static str>,
    /// How many of the first list requests get a 429.
    pub throttled: usize,
    pub watch_fault: Option<WatchFault>,
    /// The first request for a second page gets a 410.
    pub expire_first_page: bool,
    pub linkerd_allowance: Option<&'static str>,
    pub uid: &'static str,
    pub tls: Identity,
    /// Further lists, by their path. Each object is JSON.
    pub lists: HashMap<&'static str, Vec<String>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum WatchFault {
    /// The first watch is cut in the middle of its first event.
    Cut,
    /// The first watch is told, in an event, that its version has expired.
    GoneEvent,
    /// The first watch is refused with a 410.
    GoneStatus,
    /// Every watch is accepted and then never sends anything.
    Silent,
}

impl Scenario {
    /// Nodes n1, n2 and so on, with these errors. They renew every second, to keep tests short.
    pub fn with_offsets(offsets_ms: &[i64]) -> Self {
        let node = |(offset_ms, index): (&i64, usize)| FakeNode {
            name: format!("n{index}"),
            offset_ms: *offset_ms,
            dead: false,
        };
        Self {
            nodes: offsets_ms.iter().zip(1..).map(node).collect(),
            api_offset_ms: 0,
            lease_seconds: 4,
            latency: Duration::ZERO,
            forbidden: Vec::new(),
            throttled: 0,
            watch_fault: None,
            expire_first_page: false,
            linkerd_allowance: None,
            uid: "fake-uid",
            tls: Identity::valid_between(-24, 24 * 365),
            lists: HashMap::new(),
        }
    }

    pub fn start(self) -> FakeCluster {
        let _in_runtime = RUNTIME.enter();
        let tcp = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = tcp.local_addr().unwrap();
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("ca.crt"), &self.tls.ca_pem).unwrap();
        let kubeconfig = format!(
            "apiVersion: v1\nkind: Config\ncurrent-context: fake\n\
             clusters:\n- name: fake\n  cluster:\n    server: https://{address}\n    certificate-authority: ca.crt\n\
             contexts:\n- name: fake\n  context:\n    cluster: fake\n    user: fake\n\
             users:\n- name: fake\n  user:\n    token: {TOKEN}\n"
        );
        fs::write(folder.path().join("kubeconfig"), kubeconfig).unwrap();

        let listener = self.tls.listener(tcp);
        let node_count = self.nodes.len();
        let state = Arc::new(Mutex::new(State::new(self)));
        let mut tasks = JoinSet::new();
        let router = routes::router(state.clone());
        tasks.spawn(async { axum::serve(listener, router).await.unwrap() });
        for index in 0..node_count {
            tasks.spawn(state::run_kubelet(state.clone(), index));
        }
        FakeCluster { address, state, folder, _tasks: tasks }
    }
}

pub struct FakeCluster {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
    folder: TempDir,
    _tasks: JoinSet<()>,
}

/// One request that the server got.
#[derive(Debug, Clone)]
pub struct Seen {
    pub method: String,
    pub uri: String,
    pub had_credentials: bool,
}

impl FakeCluster {
    pub fn kubeconfig(&self) -> PathBuf {
        self.folder.path().join("kubeconfig")
    }

    pub fn requests(&self) -> Vec<Seen> {
        self.state.lock().unwrap().requests.clone()
    }

    pub fn is_watched(&self) -> bool {
        self.requests().iter().any(|request| request.uri.contains("watch=true"))
    }

    /// Changes the scenario while it runs.
    pub fn change(&self, change: impl FnOnce(&mut Scenario)) {
        change(&mut self.state.lock().unwrap().scenario);
    }

    pub fn delete_node(&self, index: usize) {
        self.state.lock().unwrap().delete(index);
    }
}
