//! Decisions and whole restarts, on objects as the API server gives them.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use jiff::Timestamp;
use keelwatch_kube::{Cluster, ConnectOptions, Connector, Node};
use keelwatch_testkit::memory::{self, Call, MemoryApi};
use serde_json::{Value, json};

use crate::{workload::RESTARTED_AT, *};

const LONG_AGO: &str = "2020-01-01T00:00:00Z";
type Controller = dyn Fn(&mut MemoryApi, &Call) + Send + Sync;

/// One workload, a/app. Its `controller` runs after each request.
#[derive(Clone)]
struct OneWorkload {
    api: Arc<Mutex<MemoryApi>>,
    controller: Arc<Controller>,
    writes: Arc<Mutex<Vec<String>>>,
}

impl Connector for OneWorkload {
    fn client(&self, _: kube::Config) -> Result<kube::Client, kube::Error> {
        let Self { api, controller, writes } = self.clone();
        Ok(memory::client(move |call| {
            let mut api = api.lock().unwrap();
            let reply =
                if call.subresource.is_some() { api.reply(201, json!({})) } else { api.handle(&call) };
            writes
                .lock()
                .unwrap()
                .extend(call.is_write().then(|| call.subresource.clone().unwrap_or("patch".to_owned())));
            controller(&mut api, &call);
            reply
        }))
    }
}

impl OneWorkload {
    fn new(kind: &str, pods: usize, object: Value) -> Self {
        let mut api = MemoryApi::default();
        let resource = format!("{}s", kind.to_lowercase());
        let strategy = json!({"rollingUpdate": {"maxSurge": "25%", "maxUnavailable": "25%"}});
        let spec = json!({"selector": {}, "replicas": pods, "strategy": strategy, "template": {"metadata": {"labels": {"app": "a"}}}});
        api.put(&resource, "a", "app", json!({"spec": spec}));
        api.put(&resource, "a", "app", object);
        let owner =
            json!({"apiVersion": "apps/v1", "kind": kind, "name": "app", "uid": "", "controller": true});
        let metadata = json!({"creationTimestamp": LONG_AGO, "ownerReferences": [owner], "labels": {"controller-revision-hash": "v1"}});
        for number in 0..pods {
            let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
            api.put("pods", "a", &format!("app-{number}"), json!({"metadata": metadata, "status": status}));
        }
        Self { api: Arc::new(Mutex::new(api)), controller: Arc::new(|_, _| {}), writes: Arc::default() }
    }

    fn with(self, resource: &str, name: &str, object: Value) -> Self {
        self.api.lock().unwrap().put(resource, "a", name, object);
        self
    }

    async fn cluster(&self) -> Cluster {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, memory::kubeconfig(json!({}), json!({})).to_string()).unwrap();
        let options =
            ConnectOptions { kubeconfig: Some(file.path().to_owned()), ..ConnectOptions::default() };
        Cluster::connect_through(Arc::new(self.clone()), &options).await.unwrap()
    }

    async fn decision(&self, exclusions: &Exclusions) -> String {
        let snapshot = WorkloadSnapshot::read(&self.cluster().await, None).await.unwrap();
        let due = snapshot.due(exclusions, |pod| snapshot.predates_root_ca(pod, None));
        let methods = due.restarts.iter().map(|restart| restart.method.as_str().to_owned());
        methods.chain(due.blockers.iter().map(Blocker::to_string)).collect()
    }

    async fn restart(&self, subject: &str) -> Result<(), String> {
        let request = RestartRequest {
            subject,
            exclusions: &Exclusions::default(),
            is_due: &|_, pod| pod.created == LONG_AGO.parse::<Timestamp>().unwrap(),
            timeout: Duration::from_secs(900),
            report: &|_| {},
        };
        request.run(&self.cluster().await).await.map_err(|error| error.to_string())
    }
}

fn replace_pod(api: &mut MemoryApi, name: &str) {
    api.put("pods", "a", name, json!({"metadata": {"creationTimestamp": api.now()}}));
}

fn budget(healthy: usize) -> Value {
    let status =
        json!({"expectedPods": 2, "desiredHealthy": healthy, "currentHealthy": 2, "disruptionsAllowed": 0});
    json!({"spec": {"selector": {}}, "status": status})
}

fn stateful_set(strategy: Value, update_revision: &str) -> OneWorkload {
    let status = json!({"replicas": 2, "currentRevision": "v1", "updateRevision": update_revision});
    OneWorkload::new("StatefulSet", 2, json!({"spec": {"updateStrategy": strategy}, "status": status}))
}

fn deployment(pod: Value) -> OneWorkload {
    OneWorkload::new("Deployment", 1, json!({"spec": {"template": {"spec": pod}}}))
}

async fn assert_decisions(cases: impl IntoIterator<Item = (OneWorkload, &'static str)>) {
    for (index, (workload, expected)) in cases.into_iter().enumerate() {
        assert_eq!(workload.decision(&Exclusions::default()).await, expected, "case {index}");
    }
}

#[tokio::test]
async fn a_rollout_is_used_only_where_it_replaces_every_pod_and_breaks_no_budget() {
    let rolling = || stateful_set(json!({}), "v1");
    assert_decisions([
        (rolling(), "rollout"),
        (stateful_set(json!({"type": "OnDelete"}), "v1"), "eviction"),
        (rolling().with("poddisruptionbudgets", "pdb", budget(1)), "eviction"),
        (deployment(json!(null)).with("poddisruptionbudgets", "pdb", budget(2)), "rollout"),
    ])
    .await;
}

#[tokio::test]
async fn what_cannot_be_restarted_blocks_with_its_reason() {
    assert_decisions([
        (
            OneWorkload::new("Deployment", 1, json!({"spec": {"paused": true}})),
            "deployment/a/app (it is paused)",
        ),
        (
            stateful_set(json!({}), "v1").with("poddisruptionbudgets", "pdb", budget(2)),
            "statefulset/a/app (the PodDisruptionBudget pdb allows no eviction)",
        ),
        (
            deployment(json!(null)).with("pods", "app-0", json!({"metadata": {"ownerReferences": null}})),
            "pod/a/app-0 (nothing owns it)",
        ),
    ])
    .await;
}

#[tokio::test]
async fn a_held_back_change_is_never_shipped_unless_that_is_allowed() {
    const HELD: &str =
        "statefulset/a/app (a restart would ship a change to its template that is being held back)";
    let on_delete = json!({"type": "OnDelete"});
    let unobserved = json!({"metadata": {"generation": 2}, "status": {"observedGeneration": 1}});
    assert_decisions([
        (stateful_set(on_delete.clone(), "v2"), HELD),
        (stateful_set(on_delete.clone(), "v1").with("statefulsets", "app", unobserved), HELD),
        // Below its partition, a pod comes back as it was.
        (stateful_set(json!({"rollingUpdate": {"partition": 2}}), "v2"), "eviction"),
    ])
    .await;
    let allowed =
        Exclusions { allowed_held_back: vec!["statefulset/a/*".to_owned()], ..Exclusions::default() };
    assert_eq!(stateful_set(on_delete.clone(), "v2").decision(&allowed).await, "eviction");
    for (updated, is_held) in [(1, true), (2, false)] {
        let status = json!({"currentNumberScheduled": 2, "updatedNumberScheduled": updated});
        let daemon_set = OneWorkload::new(
            "DaemonSet",
            2,
            json!({"spec": {"updateStrategy": on_delete}, "status": status}),
        );
        assert_eq!(daemon_set.decision(&Exclusions::default()).await.contains("held back"), is_held);
    }
}

#[tokio::test]
async fn a_deployment_whose_surge_pod_could_not_start_is_evicted() {
    let with_claim = || {
        deployment(
            json!({"containers": [], "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]}),
        )
    };
    let claim = |mode: &str| json!({"spec": {"accessModes": [mode]}});
    let repels = |app: &str| {
        let term =
            json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": app}}});
        deployment(
            json!({"containers": [], "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}),
        )
    };
    assert_decisions([
        (with_claim().with("persistentvolumeclaims", "data", claim("ReadWriteOnce")), "eviction"),
        (with_claim().with("persistentvolumeclaims", "data", claim("ReadWriteMany")), "rollout"),
        (with_claim(), "eviction"),
        (
            deployment(
                json!({"containers": [{"name": "c", "ports": [{"containerPort": 80, "hostPort": 80}]}]}),
            ),
            "eviction",
        ),
        (repels("a"), "eviction"),
        (repels("other"), "rollout"),
    ])
    .await;
}

#[tokio::test]
async fn a_pod_is_fresh_only_if_it_is_known_to_be_newer_than_its_bundle() {
    let bundle = |created: &str, written: Option<&str>| {
        let fields = written.map(|time| json!([{"time": time, "fieldsV1": {"f:data": {}}}]));
        let metadata = json!({"creationTimestamp": created, "managedFields": fields});
        deployment(json!(null)).with("configmaps", "kube-root-ca.crt", json!({"metadata": metadata}))
    };
    let [before, after] = ["2019-12-31T23:59:59Z", "2020-01-01T00:00:01Z"];
    assert_decisions([
        (bundle(before, Some(before)), ""),
        (bundle(before, Some(LONG_AGO)), "rollout"),
        (bundle(after, Some(after)), "rollout"),
        (bundle(after, Some(before)), "rollout"),
        (bundle(before, None), "rollout"),
        (deployment(json!(null)), "rollout"),
    ])
    .await;
}

#[tokio::test]
async fn static_finished_excluded_and_our_own_pods_are_left_alone() {
    let exclusions = Exclusions {
        labels: vec!["skip=yes".to_owned()],
        subjects: vec!["pod/a/*-9".to_owned()],
        ..Exclusions::default()
    };
    for (resource, name, change, expected) in [
        ("pods", "app-0", json!({"metadata": {"annotations": {"kubernetes.io/config.mirror": "1"}}}), ""),
        ("pods", "app-0", json!({"status": {"phase": "Succeeded"}}), ""),
        ("pods", "app-0", json!({"metadata": {"labels": {"app.kubernetes.io/name": "keelwatch"}}}), ""),
        ("deployments", "app", json!({"metadata": {"labels": {"skip": "yes"}}}), ""),
        ("deployments", "app", json!({"metadata": {"labels": {"skip": "no"}}}), "rollout"),
        ("pods", "bare-9", json!({}), "rollout"),
    ] {
        assert_eq!(
            deployment(json!(null)).with(resource, name, change).decision(&exclusions).await,
            expected
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_operator_that_reverts_the_restart_gets_one_patch_and_then_an_eviction() {
    let reverts = |api: &mut MemoryApi, call: &Call| match &call.subresource {
        Some(_) => replace_pod(api, call.name.as_ref().unwrap()),
        None => drop(api.put(
            "deployments",
            "a",
            "app",
            json!({"spec": {"template": {"metadata": {"annotations": {RESTARTED_AT: null}}}}}),
        )),
    };
    let workload = OneWorkload { controller: Arc::new(reverts), ..deployment(json!(null)) };
    assert_eq!(workload.restart("deployment/a/app").await, Ok(()));
    assert_eq!(*workload.writes.lock().unwrap(), ["patch", "eviction"]);
}

#[tokio::test(start_paused = true)]
async fn the_deadline_is_for_a_lack_of_progress() {
    for (pods_that_roll, outcome) in [(30, Ok(())), (20, Err(true))] {
        let started = tokio::time::Instant::now();
        let one_every_two_minutes = move |api: &mut MemoryApi, _: &Call| {
            let rolled = (started.elapsed().as_secs() / 120).min(pods_that_roll);
            (0..rolled).for_each(|number| replace_pod(api, &format!("app-{number}")));
        };
        let workload = OneWorkload {
            controller: Arc::new(one_every_two_minutes),
            ..OneWorkload::new("DaemonSet", 30, json!({}))
        };
        let result = workload.restart("daemonset/a/app").await;
        assert_eq!(result.map_err(|error| error.starts_with("after 900 s with no progress")), outcome);
        assert!(started.elapsed().as_secs() > 3_000 && *workload.writes.lock().unwrap() == ["patch"]);
    }
}

#[test]
fn a_pod_fits_its_node_only_while_its_selector_and_affinity_match() {
    let node: Node =
        serde_json::from_value(json!({"metadata": {"name": "n", "labels": {"disk": "ssd", "cores": "8"}}}))
            .unwrap();
    let requires = |rule: Value| {
        let terms = json!({"nodeSelectorTerms": [{"matchExpressions": [rule]}]});
        json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}})
    };
    for (spec, fits) in [
        (json!({"nodeSelector": {"disk": "ssd"}}), true),
        (json!({"nodeSelector": {"disk": "hdd"}}), false),
        (requires(json!({"key": "gpu", "operator": "Exists"})), false),
        (requires(json!({"key": "gpu", "operator": "NotIn", "values": ["a"]})), true),
        (requires(json!({"key": "cores", "operator": "Gt", "values": ["16"]})), false),
    ] {
        assert_eq!(
            Pod::of(serde_json::from_value(json!({"spec": spec})).unwrap()).fits(&node),
            fits,
            "{spec}"
        );
    }
}
