//! The fake cluster's objects, and the kubelets that change them.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use serde_json::{Value, json};
use tokio::sync::watch;

use super::{Scenario, Seen};
use crate::clock;

const HOUR_MS: i64 = 3_600_000;

pub struct State {
    pub scenario: Scenario,
    pub requests: Vec<Seen>,
    /// By node index. `None` once the node is deleted.
    pub leases: Vec<Option<String>>,
    /// Every watch event. An event's version is its position, counted from 1.
    pub events: Vec<String>,
    pub changed: watch::Sender<()>,
}

impl State {
    pub fn new(scenario: Scenario) -> Self {
        let leases = vec![None; scenario.nodes.len()];
        let mut state = Self {
            scenario,
            requests: Vec::new(),
            leases,
            events: Vec::new(),
            changed: watch::Sender::new(()),
        };
        for index in 0..state.leases.len() {
            state.renew(index);
        }
        state
    }

    pub fn delete(&mut self, index: usize) {
        let lease = self.leases[index].take().unwrap();
        self.announce("DELETED", &lease);
    }

    /// About 10 KB, as a real Node with its images and managed fields is.
    pub fn node(&self, index: usize) -> Value {
        let node = &self.scenario.nodes[index];
        let image = |n: usize| json!({"names": [format!("registry.example/team/app-{n}@sha256:{:064}", n), format!("registry.example/team/app-{n}:v1")], "sizeBytes": 1 << 27});
        let heartbeat = format!("{:.0}", clock(node.offset_ms - if node.dead { HOUR_MS } else { 240_000 }));
        json!({
            "metadata": {"name": node.name, "creationTimestamp": "2020-01-01T00:00:00Z",
                "labels": {"topology.kubernetes.io/zone": format!("zone-{}", index % 3)}},
            "spec": {},
            "status": {"images": Vec::from_iter((0..58).map(image)),
                "conditions": [{"type": "Ready", "status": if node.dead { "Unknown" } else { "True" }, "lastHeartbeatTime": heartbeat}]},
        })
    }

    fn renew(&mut self, index: usize) {
        let node = &self.scenario.nodes[index];
        let age_ms = if node.dead { HOUR_MS } else { 0 };
        let stamped = clock(node.offset_ms - age_ms);
        let written = clock(self.scenario.api_offset_ms - age_ms);
        let lease = json!({
            "metadata": {"name": node.name, "resourceVersion": (self.events.len() + 1).to_string(),
                "managedFields": [{"manager": "kubelet", "time": format!("{written:.0}"), "fieldsV1": {"f:spec": {"f:renewTime": {}}}}]},
            "spec": {"leaseDurationSeconds": self.scenario.lease_seconds, "renewTime": format!("{stamped:.6}")},
        })
        .to_string();
        self.announce("MODIFIED", &lease);
        self.leases[index] = Some(lease);
    }

    fn announce(&mut self, kind: &str, lease: &str) {
        self.events.push(format!("{{\"type\":\"{kind}\",\"object\":{lease}}}\n"));
        self.changed.send_replace(());
    }
}

pub async fn run_kubelet(state: Arc<Mutex<State>>, index: usize) {
    let wait = Duration::from_secs(state.lock().unwrap().scenario.lease_seconds) / 4;
    tokio::time::sleep(wait.mul_f64(fastrand::f64())).await;
    loop {
        {
            let mut state = state.lock().unwrap();
            if state.leases[index].is_none() || state.scenario.nodes[index].dead {
                return;
            }
            state.renew(index);
        }
        tokio::time::sleep(wait.mul_f64(1.0 + 0.04 * fastrand::f64())).await;
    }
}
