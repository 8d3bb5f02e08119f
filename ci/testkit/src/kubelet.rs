//! A node with a wrong clock on a real API server. All lab nodes share one clock, so none can be skewed.

use std::time::Duration;

use k8s_openapi::api::{coordination::v1::Lease, core::v1::Node};
use kube::{
    Api, Client,
    api::{DeleteParams, Patch, PatchParams},
};
use serde_json::json;
use tokio::task::JoinHandle;

use crate::{RUNTIME, clock};

/// Renews a Lease as a kubelet does, until dropped. It reports no status, so the node is never Ready.
pub struct SimulatedNode {
    name: String,
    client: Client,
    renewing: JoinHandle<()>,
}

impl SimulatedNode {
    /// Uses the cluster that `KUBECONFIG` names.
    pub fn join(name: &str, offset_ms: i64) -> Self {
        let client = RUNTIME.block_on(async {
            let client = Client::try_default().await.unwrap();
            let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "spec": {"unschedulable": true}});
            Api::<Node>::all(client.clone()).patch(name, &as_kubelet(), &Patch::Apply(node)).await.unwrap();
            renew(&client, name, offset_ms).await.unwrap();
            client
        });
        let task_client = client.clone();
        let task_name = name.to_owned();
        let renewing = RUNTIME.spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_millis(fastrand::u64(10_000..10_400))).await;
                let _ = renew(&task_client, &task_name, offset_ms).await;
            }
        });
        Self { name: name.to_owned(), client, renewing }
    }

    pub fn stop_renewing(&self) {
        self.renewing.abort();
    }
}

impl Drop for SimulatedNode {
    fn drop(&mut self) {
        self.stop_renewing();
        RUNTIME.block_on(async {
            let _ = Api::<Node>::all(self.client.clone()).delete(&self.name, &DeleteParams::default()).await;
            let _ = leases(&self.client).delete(&self.name, &DeleteParams::default()).await;
        });
    }
}

async fn renew(client: &Client, name: &str, offset_ms: i64) -> kube::Result<Lease> {
    let spec = json!({"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": format!("{:.6}", clock(offset_ms))});
    let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": name}, "spec": spec});
    leases(client).patch(name, &as_kubelet(), &Patch::Apply(lease)).await
}

fn leases(client: &Client) -> Api<Lease> {
    Api::namespaced(client.clone(), "kube-node-lease")
}

fn as_kubelet() -> PatchParams {
    PatchParams::apply("kubelet").force()
}
