//! A kubeadm cluster in memory: its API objects, hosts and pods, and the controllers that a rotation depends on.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::SignedDuration;
use keelwatch_node_files::Kubeconfig;
use keelwatch_results::rotation::ROTATION_RECORD;
use keelwatch_testkit::memory::{self, Call, MemoryApi, Reply};
use keelwatch_x509::{Bundle, Certificate, issue::Authority};
use serde_json::{Value, json};

use super::host::{FakeHost, client_certificate, new_key};
use crate::protocol::key_name;

const CLIENT_CAS: &str = "extension-apiserver-authentication";
/// Each has one pod. The StatefulSet is OnDelete, so its pod must be evicted.
const WORKLOADS: [(&str, &str); 2] = [("Deployment", "web"), ("StatefulSet", "db")];

#[derive(Clone)]
pub struct World {
    pub api: MemoryApi,
    pub hosts: BTreeMap<String, FakeHost>,
    /// The CAs that each pod read when it started. No pod reads them again.
    pub pods: BTreeMap<&'static str, Bundle>,
    pub old_ca: Certificate,
    /// The content of the user's kubeconfig, which is also `--kubeconfig-out`.
    pub kubeconfig: String,
    pub denies_evictions: bool,
    /// A resource that cannot be listed whole.
    pub forbids: Option<&'static str>,
    /// A hostPath that the pod of `web` has, from its next start.
    pub web_mounts: Option<&'static str>,
    /// New pods of `db` do not become ready.
    pub breaks_db: bool,
    /// Each pod that has been started, in order.
    pub restarts: Vec<&'static str>,
}

impl World {
    pub fn new() -> Self {
        let mut api = MemoryApi::default();
        let long_ago = api.now() - SignedDuration::from_hours(1);
        let ca = Authority::create(
            &"CN=kubernetes".parse().unwrap(),
            new_key(),
            long_ago,
            long_ago + SignedDuration::from_hours(9_000),
        )
        .unwrap();
        let mut hosts = BTreeMap::new();
        for (name, is_control_plane) in [("cp1", true), ("cp2", true), ("w1", false)] {
            api.add_node(name, is_control_plane);
            hosts.insert(name.to_owned(), FakeHost::new(name, &ca, is_control_plane));
        }
        let cluster = json!({"certificate-authority-data": STANDARD.encode(ca.certificate().to_pem())});
        let cluster_info = memory::kubeconfig(cluster.clone(), json!({})).to_string();
        api.put("configmaps", "kube-public", "cluster-info", json!({"data": {"kubeconfig": cluster_info}}));
        let metadata = json!({"labels": {"component": "kube-apiserver"}, "annotations": {"kubernetes.io/config.mirror": ""}});
        api.put("pods", "kube-system", "kube-apiserver", pod(metadata));
        api.put(
            "pods",
            "kube-system",
            "kube-apiserver",
            api_server_with(&["--client-ca-file=/etc/kubernetes/pki/ca.crt"]),
        );
        for (kind, name) in WORKLOADS {
            let spec = json!({"selector": {}, "template": {}, "updateStrategy": {"type": "OnDelete"}});
            api.put(
                &format!("{}s", kind.to_lowercase()),
                "shop",
                name,
                json!({"spec": spec, "status": {"currentRevision": "v1", "updateRevision": "v1"}}),
            );
        }
        let key = new_key();
        let user = json!({
            "client-certificate-data": STANDARD.encode(client_certificate(&ca, "CN=admin", &key).to_pem()),
            "client-key-data": STANDARD.encode(key.expose_pem()),
        });
        let kubeconfig = memory::kubeconfig(cluster, user).to_string();
        let mut world = Self {
            api,
            hosts,
            pods: BTreeMap::new(),
            old_ca: ca.certificate().clone(),
            kubeconfig,
            denies_evictions: false,
            forbids: None,
            web_mounts: None,
            breaks_db: false,
            restarts: Vec::new(),
        };
        world.run_controllers();
        for (_, name) in WORKLOADS {
            world.replace_pod(name);
            world.api.put("pods", "shop", name, json!({"metadata": {"creationTimestamp": long_ago}}));
        }
        world.restarts.clear();
        world
    }

    pub fn handle(&mut self, call: &Call) -> Reply {
        let name = call.name.as_deref().unwrap_or_default();
        if self.forbids == Some(&call.resource) && call.name.is_none() && call.only_name.is_none() {
            return self.api.refuse(403, r#"User "ci" cannot list resource"#);
        }
        if call.subresource.as_deref() == Some("eviction") {
            if self.denies_evictions {
                return self.api.refuse(400, r#"admission webhook "guard.example.com" denied the request"#);
            }
            self.replace_pod(name);
            return self.api.reply(201, json!({}));
        }
        let reply = self.api.handle(call);
        if call.is_write() && call.resource == "deployments" {
            self.replace_pod(name);
        }
        if call.is_write() && name == CLIENT_CAS {
            self.run_controllers();
        }
        reply
    }

    /// The controller manager publishes its host's CAs, and each API server adds its own to the client CAs.
    pub fn run_controllers(&mut self) {
        let published = self.hosts["cp1"].trusted.to_pem();
        for namespace in ["kube-system", "shop"] {
            if self
                .api
                .get("configmaps", namespace, "kube-root-ca.crt")
                .is_none_or(|map| map["data"]["ca.crt"] != published)
            {
                let managed = json!([{"time": self.api.now(), "fieldsV1": {"f:data": {}}}]);
                self.api.put(
                    "configmaps",
                    namespace,
                    "kube-root-ca.crt",
                    json!({"metadata": {"managedFields": managed}, "data": {"ca.crt": published}}),
                );
            }
        }
        let client_cas = self.api_servers().fold(self.client_cas(), |all, host| all.with(&host.trusted));
        self.api.put(
            "configmaps",
            "kube-system",
            CLIENT_CAS,
            json!({"data": {"client-ca-file": client_cas.to_pem()}}),
        );
    }

    /// Whether such a client would work with every API server.
    pub fn accepts(&self, trusted: &Bundle, client: Option<&Certificate>) -> bool {
        let issued = |leaf: &Certificate, cas: &Bundle| cas.iter().any(|ca| leaf.is_issued_by(ca));
        self.api_servers().all(|server| {
            issued(&server.leaf, trusted) && client.is_none_or(|client| issued(client, &server.trusted))
        })
    }

    /// Every kubelet, every pod and the user can use every API server.
    pub fn assert_works(&self, moment: &str) {
        for (name, host) in &self.hosts {
            assert!(self.accepts(&host.trusted, Some(&host.leaf)), "{name} is locked out {moment}");
        }
        for (name, cas) in &self.pods {
            assert!(self.accepts(cas, None), "the pod {name} is locked out {moment}");
        }
        let (trusted, client) = self.users_access();
        assert!(self.accepts(&trusted, Some(&client)), "the user is locked out {moment}");
    }

    /// Returns the one CA that everything trusts.
    pub fn assert_finished(&self, moment: &str) -> Certificate {
        self.assert_works(moment);
        let cluster_info =
            self.api.get("configmaps", "kube-public", "cluster-info").unwrap()["data"]["kubeconfig"]
                .as_str()
                .unwrap();
        let on_hosts = self.hosts.values().map(|host| host.trusted.clone());
        let elsewhere = [self.client_cas(), authority_of(cluster_info), self.users_access().0];
        let ca = self.hosts["cp1"].trusted[0].clone();
        for (index, cas) in on_hosts.chain(self.pods.values().cloned()).chain(elsewhere).enumerate() {
            assert!(cas == Bundle::from(&ca), "trust store {index} holds {} {moment}", cas.labels());
        }
        assert!(self.hosts.values().all(|host| !host.has_backups), "backups are left {moment}");
        for resource in ["secrets", "leases"] {
            assert!(
                self.api.get(resource, ROTATION_RECORD, ROTATION_RECORD).is_none(),
                "{resource} are left {moment}"
            );
        }
        assert_eq!(self.record()["state"], "update-completed", "{moment}");
        ca
    }

    /// Null if there is none.
    pub fn record(&self) -> Value {
        let stored = self.api.get("configmaps", ROTATION_RECORD, ROTATION_RECORD);
        stored.map_or(Value::Null, |map| {
            serde_json::from_str(map["data"]["record.json"].as_str().unwrap()).unwrap()
        })
    }

    /// 0.1.0 names neither the kind nor the runner.
    pub fn make_record_like_0_1_0(&mut self) {
        let mut record = self.record();
        if record.as_object_mut().and_then(|fields| fields.remove("kind")).is_some() {
            self.api.put(
                "configmaps",
                ROTATION_RECORD,
                ROTATION_RECORD,
                json!({"data": {"record.json": record.to_string(), "runner": null}}),
            );
        }
    }

    pub fn stored_key(&self, ca: &Certificate) -> Option<Authority> {
        let encoded =
            self.api.get("secrets", ROTATION_RECORD, ROTATION_RECORD)?["data"][key_name(ca)].as_str()?;
        Authority::read(&STANDARD.decode(encoded).ok()?).ok()
    }

    fn replace_pod(&mut self, name: &str) {
        let (kind, name) = WORKLOADS.into_iter().find(|(_, own)| *own == name).unwrap();
        let owner =
            json!({"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": "", "controller": true});
        self.api.remove("pods", "shop", name);
        self.api.put(
            "pods",
            "shop",
            name,
            pod(json!({"ownerReferences": [owner], "labels": {"controller-revision-hash": "v1"}})),
        );
        let volumes = Vec::from_iter(
            self.web_mounts
                .filter(|_| name == "web")
                .map(|path| json!({"name": "v", "hostPath": {"path": path}})),
        );
        let container = json!({"name": "main", "state": {"running": {"startedAt": self.api.now()}}});
        let placed = json!({"spec": {"nodeName": "w1", "volumes": volumes}, "status": {"containerStatuses": [container]}});
        self.api.put("pods", "shop", name, placed);
        if self.breaks_db && name == "db" {
            self.api.put("pods", "shop", name, json!({"status": {"conditions": null}}));
        }
        self.restarts.push(name);
        self.pods.insert(name, self.hosts["cp1"].trusted.clone());
    }

    fn api_servers(&self) -> impl Iterator<Item = &FakeHost> {
        self.hosts.values().filter(|host| host.signer.is_some())
    }

    fn client_cas(&self) -> Bundle {
        let pem = self
            .api
            .get("configmaps", "kube-system", CLIENT_CAS)
            .and_then(|map| map["data"]["client-ca-file"].as_str());
        pem.map(|pem| Bundle::read(pem.as_bytes()).unwrap()).unwrap_or_default()
    }

    fn users_access(&self) -> (Bundle, Certificate) {
        let entries =
            Kubeconfig::read(self.kubeconfig.as_bytes()).unwrap().entries("", &|_| Err(String::new()));
        (entries[0].certificates.iter().cloned().collect(), entries[1].certificates[0].clone())
    }
}

pub fn api_server_with(flags: &[&str]) -> Value {
    let volume = json!({"name": "pki", "hostPath": {"path": "/etc/kubernetes/pki"}});
    json!({"spec": {"nodeName": "cp1", "volumes": [volume], "containers": [{"name": "main", "image": "image:v1", "command": flags}]}})
}

fn pod(metadata: Value) -> Value {
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    json!({"metadata": metadata, "spec": {"containers": [{"name": "main", "image": "image:v1"}]}, "status": status})
}

fn authority_of(kubeconfig: &str) -> Bundle {
    Kubeconfig::read(kubeconfig.as_bytes()).unwrap().authority("memory", &|_| Err(String::new())).unwrap()
}
