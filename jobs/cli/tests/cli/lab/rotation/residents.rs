//! The awkward residents that a rotation must not harm. residents.yaml has most of them.

use super::*;
use crate::support::source_root;

pub const HELD_BACK: &str = "statefulset/residents/vault";
pub const KUBECONFIG_SECRET: &str = "secret/residents/kubeconfig";
pub const KUBECTL_IMAGE: &str = "lab.invalid/kubectl:dev";
const MANIFEST: &str = "/etc/kubernetes/manifests/vip.yaml";

pub struct Residents {
    vault_pod: String,
}

impl Residents {
    /// The CronJob starts a Job every minute, which runs for `job_seconds`.
    pub fn move_in(job_seconds: u32) -> Self {
        let user = admin();
        let program = stdout_of(Command::new("sh").args(["-c", "command -v kubectl"]));
        stdout_of(Command::new(source_root().join("ci/lab")).args(["image", KUBECTL_IMAGE, &program]));
        user.write(
            "residents.yaml",
            include_str!("residents.yaml").replace("JOB_SECONDS", &job_seconds.to_string()),
        );
        kubectl(&format!("apply -f {}", user.path("residents.yaml").display()));
        for node in control_plane() {
            on_node(&node, &format!("echo '{}' >{MANIFEST}", static_pod()));
        }
        // This kubelet exits 0 on SIGTERM, and would then stay down.
        on_node(
            "w1",
            "sed -i s/^Restart=always/Restart=on-failure/ /etc/systemd/system/kubelet.service; systemctl daemon-reload",
        );
        Self::copy_admin_conf_to_the_secret();
        for workload in
            ["deployment/reads-once", "deployment/managed", "deployment/operator", "statefulset/db"]
        {
            kubectl(&format!("-n residents rollout status {workload} --timeout=120s"));
        }
        kubectl("-n residents wait --for=condition=Ready pod/vault-0 --timeout=60s");
        kubectl("-n residents set env statefulset/vault HELD_BACK=yes");
        for node in control_plane() {
            wait_for("the static pod", 90, || static_pod_works(&node).then_some(()));
            kubectl(&format!(
                "-n kube-system wait --for=create --for=condition=Ready pod/vip-{node} --timeout=90s"
            ));
        }
        Self { vault_pod: vault_pod() }
    }

    /// What the Secret's owner does when a rotation asks for it.
    pub fn copy_admin_conf_to_the_secret() {
        let create =
            "create secret generic kubeconfig --from-file=value=$KUBECONFIG --dry-run=client -o json";
        on_node(
            "cp1",
            &format!(
                "export KUBECONFIG=/etc/kubernetes/admin.conf; kubectl {create} | kubectl -n residents apply --server-side -f -"
            ),
        );
    }

    #[track_caller]
    pub fn assert_static_pods_work(&self) {
        for node in control_plane() {
            assert!(static_pod_works(&node), "the static pod on {node} has dead credentials");
        }
        assert_eq!(vault_pod(), self.vault_pod, "the held-back change was shipped");
    }

    /// `rollouts` is how many stages of pods have run.
    #[track_caller]
    pub fn assert_all_work(&self, rollouts: u32) {
        self.assert_static_pods_work();
        assert_eq!(
            kubectl("-n residents exec deployment/reads-once -- cat /tmp/ca.crt"),
            on_node("cp1", &format!("cat {CA}"))
        );
        let generation: u32 =
            kubectl("-n residents get deployment managed -o jsonpath={.metadata.generation}")
                .parse()
                .unwrap();
        assert!(
            (3..=1 + 2 * rollouts).contains(&generation),
            "each patch is reverted once, but the generation is {generation}"
        );
        assert!(
            !kubectl("-n residents get statefulset db -o yaml").contains("restartedAt"),
            "its budget was ignored"
        );
        assert_eq!(kubectl("-n residents get jobs -o jsonpath={..status.failed}"), "");
    }
}

impl Drop for Residents {
    fn drop(&mut self) {
        if !thread::panicking() {
            control_plane().iter().for_each(|node| drop(on_node(node, &format!("rm {MANIFEST}"))));
            kubectl("delete namespace residents --timeout=120s");
        }
    }
}

/// Like kube-vip, it mounts the single file, and reads it once.
fn static_pod() -> Value {
    let container = json!({
        "name": "vip", "image": KUBECTL_IMAGE, "imagePullPolicy": "Never", "args": ["--kubeconfig=/admin.conf", "proxy"],
        "volumeMounts": [{"name": "kubeconfig", "mountPath": "/admin.conf"}],
    });
    let volume = json!({"name": "kubeconfig", "hostPath": {"path": "/etc/kubernetes/admin.conf"}});
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "vip", "namespace": "kube-system"},
        "spec": {"hostNetwork": true, "containers": [container], "volumes": [volume]},
    })
}

fn static_pod_works(node: &str) -> bool {
    on_node(node, "curl -s -m 10 --noproxy '*' 127.0.0.1:8001/api/v1/namespaces/default || true")
        .contains("Active")
}

fn vault_pod() -> String {
    kubectl("-n residents get pod vault-0 -o jsonpath={.metadata.uid}")
}
