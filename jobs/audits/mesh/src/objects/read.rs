//! Parses an object's JSON. Live objects and manifests use the same code.

use keelwatch_input::manifests::placeholder;
use keelwatch_results::Location;
use serde_json::Value;

use super::{
    CONFIG, Container, ISSUER, Meta, ObjectLocation, Objects, PODS_OF_AN_OPERATOR, PROXY, PodSpec,
    RunningPod, Server, Service, ServicePort, TRUST_ROOTS, Workload, items, text,
};

const ANCHORS_VARIABLE: &str = "LINKERD2_PROXY_IDENTITY_TRUST_ANCHORS";

impl Objects {
    /// Returns whether the audit has a use for the object.
    pub fn add(
        &mut self,
        kind: &str,
        object: &Value,
        namespace: &str,
        (location, unit): (Option<Location>, usize),
    ) -> Result<bool, String> {
        let metadata = &object["metadata"];
        let namespace = namespace.to_owned();
        let name = Some(text(&metadata["name"]))
            .filter(|name| !name.is_empty())
            .unwrap_or(text(&metadata["generateName"]));
        let scope = if ["Namespace", "ClusterIssuer"].contains(&kind) {
            String::new()
        } else {
            format!("{namespace}/")
        };
        let subject_of = |name: &str| format!("{}/{scope}{name}", kind.to_lowercase());
        // Each object with a generateName is created, whatever the others are called.
        let numbered = (2..).map(|number| format!("{name}#{number}"));
        let is_taken =
            |name: &String| metadata["name"].is_null() && self.workloads.contains_key(&subject_of(name));
        let unique =
            [name.clone()].into_iter().chain(numbered).find(|name| !is_taken(name)).unwrap_or_default();
        let place = ObjectLocation { subject: subject_of(&unique), location, unit };
        let api = object["apiVersion"].as_str().unwrap_or_default();
        match (kind, pod_template(kind, object)) {
            ("Namespace", _) => _ = self.namespaces.insert(name, (Meta::of(metadata), place)),
            ("Service", _) if !api.contains('/') => {
                self.services.insert(place.subject.clone(), Service::of(object, namespace, place));
            }
            ("Server", _) if self.is_live || api.starts_with("policy.linkerd.io/") => {
                self.servers.insert(place.subject.clone(), Server::of(&object["spec"], namespace, place));
            }
            ("ConfigMap" | "Secret", _) if [CONFIG, TRUST_ROOTS, ISSUER].contains(&name.as_str()) => {
                self.keep_whole(object, place)
            }
            ("Certificate" | "Issuer" | "ClusterIssuer", _)
                if self.is_live || api.starts_with("cert-manager.io/") =>
            {
                self.keep_whole(object, place)
            }
            ("Deployment" | "StatefulSet" | "DaemonSet" | "Job", None) => {
                let remedy = "To judge a patch, audit the kustomization that applies it.";
                self.skipped.push(place.skipped(kind, "no pod template, as in a patch", remedy));
                return Ok(false);
            }
            (_, None) => return Ok(false),
            _ if name.is_empty() => return Err(format!("the {kind} has no name")),
            (_, Some((_, pod))) if pod["spec"]["containers"].is_object() => {
                return Err(format!("the containers of the {kind} are not a list"));
            }
            (_, Some((_, pod))) if pod["metadata"]["annotations"].is_array() => {
                return Err(format!("the annotations of the {kind}'s pod are a list, and not a mapping"));
            }
            ("Pod", Some((path, pod))) => {
                self.add_pod(&pod, Workload::of(kind, object, (path, &pod), namespace, place))
            }
            (_, Some((path, pod))) => {
                self.add_workload(object, Workload::of(kind, object, (path, &pod), namespace, place))
            }
        }
        Ok(true)
    }

    fn keep_whole(&mut self, object: &Value, place: ObjectLocation) {
        self.control.insert(place.subject.clone(), (object.clone(), place));
    }

    /// Objects created by a Deployment, CronJob or CronWorkflow are checked through their owner. Finished
    /// Jobs are not checked.
    fn add_workload(&mut self, object: &Value, workload: Workload) {
        let is_made = controller(object)
            .is_some_and(|(kind, _)| ["Deployment", "CronJob", "CronWorkflow"].contains(&kind.as_str()));
        if let Some((kind, name)) = controller(object).filter(|(kind, _)| kind.starts_with("Cron")) {
            let schedule = format!("{}/{}/{name}", kind.to_lowercase(), workload.namespace);
            self.schedules.insert(workload.place.subject.clone(), schedule);
        }
        let status = &object["status"];
        if !is_made && status["completionTime"].is_null() && status["finishedAt"].is_null() {
            self.workloads.insert(workload.place.subject.clone(), workload);
        }
    }

    fn add_pod(&mut self, pod: &Value, mut workload: Workload) {
        let metadata = &pod["metadata"];
        let phase = pod["status"]["phase"].as_str();
        let is_static = controller(pod).is_some_and(|(kind, _)| kind == "Node");
        if is_static
            || matches!(phase, Some("Succeeded" | "Failed"))
            || !metadata["deletionTimestamp"].is_null()
        {
            return;
        }
        let owner = controller(pod).map(|(kind, name)| {
            let deployment = workload
                .pod
                .labels
                .get("pod-template-hash")
                .and_then(|hash| name.strip_suffix(&format!("-{hash}")));
            let (kind, name) = deployment
                .filter(|_| kind == "ReplicaSet")
                .map_or((kind.as_str(), name.as_str()), |name| ("deployment", name));
            format!("{}/{}/{name}", kind.to_lowercase(), workload.namespace)
        });
        if phase.is_some() {
            let proxy = ["containers", "initContainers"]
                .iter()
                .flat_map(|list| items(&pod["spec"][list]))
                .find(|it| it["name"] == PROXY);
            let variable =
                proxy.and_then(|proxy| items(&proxy["env"]).find(|it| it["name"] == ANCHORS_VARIABLE));
            self.pods.push(RunningPod {
                name: text(&metadata["name"]),
                owner: owner.clone().unwrap_or(workload.place.subject.clone()),
                created: text(&metadata["creationTimestamp"]).parse().unwrap_or_default(),
                has_proxy: proxy.is_some(),
                anchors: variable.and_then(|it| it["value"].as_str()).map(str::to_owned),
                reads_the_bundle: variable
                    .is_some_and(|it| it["valueFrom"]["configMapKeyRef"]["name"] == TRUST_ROOTS),
            });
        }
        // Containers that the webhook injected are not part of the author's spec.
        if workload
            .pod
            .annotations
            .get("linkerd.io/created-by")
            .is_some_and(|by| by.contains("proxy-injector"))
        {
            workload.spec.containers.retain(|container| !container.name.starts_with("linkerd-"));
        }
        match owner {
            None => _ = self.workloads.insert(workload.place.subject.clone(), workload),
            // For other kinds of controller, such as an operator, only the pod is available.
            Some(subject)
                if !["job", "workflow"].iter().any(|kind| subject.split('/').next() == Some(kind)) =>
            {
                workload.place.subject.clone_from(&subject);
                self.workloads.entry(subject).or_insert(Workload {
                    is_one_shot: false,
                    pod_path: PODS_OF_AN_OPERATOR,
                    ..workload
                });
            }
            Some(_) => {}
        }
    }
}

/// Returns the path of the pod's metadata, and the pod.
fn pod_template<'a>(kind: &str, object: &'a Value) -> Option<(&'static str, std::borrow::Cow<'a, Value>)> {
    use std::borrow::Cow::{Borrowed, Owned};
    let spec = &object["spec"];
    Some(match kind {
        "Pod" => ("metadata", Borrowed(object)),
        "Deployment"
        | "StatefulSet"
        | "DaemonSet"
        | "ReplicaSet"
        | "ReplicationController"
        | "Job"
        | "Rollout" => (
            "spec.template.metadata",
            Borrowed(Some(&spec["template"]).filter(|template| template["spec"].is_object())?),
        ),
        "CronJob" => {
            ("spec.jobTemplate.spec.template.metadata", Borrowed(&spec["jobTemplate"]["spec"]["template"]))
        }
        "Workflow" | "WorkflowTemplate" => ("spec.podMetadata", Owned(workflow_pod(spec)?)),
        "CronWorkflow" => ("spec.workflowSpec.podMetadata", Owned(workflow_pod(&spec["workflowSpec"])?)),
        // Knative's Service, OpenShift's DeploymentConfig and OpenKruise's kinds have the same shape.
        _ if spec["template"]["spec"]["containers"].is_array() => {
            ("spec.template.metadata", Borrowed(&spec["template"]))
        }
        _ => return None,
    })
}

/// Returns the pod of the step that is most likely to be meshed, because one meshed step can block the whole
/// workflow.
fn workflow_pod(spec: &Value) -> Option<Value> {
    let steps = items(&spec["templates"]).filter_map(|step| {
        Some((step, ["container", "script"].iter().map(|key| &step[key]).find(|it| it.is_object())?))
    });
    let rank = |step: &Value| match step["metadata"]["annotations"]["linkerd.io/inject"].as_str() {
        Some("disabled") => 2,
        None => 1,
        Some(_) => 0,
    };
    let (step, container) = steps.min_by_key(|(step, _)| rank(step))?;
    let merged = |key: &str| {
        Value::from_iter(
            [&spec["podMetadata"][key], &step["metadata"][key]]
                .into_iter()
                .filter_map(Value::as_object)
                .flat_map(|map| map.clone()),
        )
    };
    let metadata = serde_json::json!({"annotations": merged("annotations"), "labels": merged("labels")});
    Some(
        serde_json::json!({"metadata": metadata, "spec": {"hostNetwork": spec["hostNetwork"], "containers": [container]}}),
    )
}

impl Workload {
    fn of(
        kind: &str,
        object: &Value,
        (pod_path, pod): (&'static str, &Value),
        namespace: String,
        place: ObjectLocation,
    ) -> Self {
        let mut outer = if kind == "Pod" { Meta::default() } else { Meta::of(&object["metadata"]) };
        let of_its_jobs = Meta::of(&object["spec"]["jobTemplate"]["metadata"]);
        outer.annotations.extend(of_its_jobs.annotations);
        outer.labels.extend(of_its_jobs.labels);
        // These are indented one level too little, so they are beside the template's metadata.
        outer.annotations.extend(Meta::of(pod).annotations);
        let spec = &pod["spec"];
        let lists = [("initContainers", true), ("containers", false)];
        let containers = lists
            .iter()
            .flat_map(|(list, is_init)| items(&spec[list]).map(|it| Container::of(it, spec, *is_init)))
            .collect();
        let ends = matches!(spec["restartPolicy"].as_str(), Some("Never" | "OnFailure"));
        Self {
            place,
            namespace,
            outer,
            pod: Meta::of(&pod["metadata"]),
            pod_path,
            spec: PodSpec {
                host_network: spec["hostNetwork"] == true,
                mounts_no_token: spec["automountServiceAccountToken"] == false,
                containers,
                unresolved_port: items(&spec["containers"])
                    .flat_map(|container| items(&container["ports"]))
                    .find_map(|port| placeholder(port["containerPort"].as_str()?)),
            },
            is_one_shot: ends || kind.ends_with("Job") || kind.contains("Workflow"),
        }
    }
}

impl Container {
    fn of(container: &Value, pod_spec: &Value, is_init: bool) -> Self {
        let words =
            ["command", "args"].iter().flat_map(|key| items(&container[key])).chain([&container["source"]]);
        let command = Vec::from_iter(words.map(text)).join(" ");
        let tcp = items(&container["ports"]).filter(|port| is_tcp(port));
        Self {
            name: text(&container["name"]),
            image: text(&container["image"]),
            is_init,
            user: [container, pod_spec].iter().find_map(|it| it["securityContext"]["runAsUser"].as_i64()),
            command: if is_init || command.contains("linkerd-await") || command.contains("/shutdown") {
                command
            } else {
                String::new()
            },
            ports: tcp
                .filter_map(|port| Some((text(&port["containerPort"]).parse().ok()?, text(&port["name"]))))
                .collect(),
        }
    }
}

impl Service {
    fn of(object: &Value, namespace: String, place: ObjectLocation) -> Self {
        let spec = &object["spec"];
        let port = |port: &Value| {
            Some(ServicePort {
                port: text(&port["port"]).parse().ok()?,
                name: text(&port["name"]),
                target: Some(text(&port["targetPort"]))
                    .filter(|target| !target.is_empty())
                    .unwrap_or(text(&port["port"])),
                app_protocol: port["appProtocol"].as_str().map(str::to_owned),
            })
        };
        Self {
            place,
            namespace,
            meta: Meta::of(&object["metadata"]),
            selector: map(&spec["selector"]).collect(),
            is_headless: spec["clusterIP"] == "None",
            is_exposed: spec["type"] == "NodePort" || spec["type"] == "LoadBalancer",
            ports: items(&spec["ports"]).filter(|port| is_tcp(port)).filter_map(port).collect(),
        }
    }
}

impl Meta {
    fn of(metadata: &Value) -> Self {
        let is_linkerds = |key: &String| {
            let prefix = key.split('/').next().unwrap_or_default();
            let is_a_typo = |word: &str| strsim::damerau_levenshtein(word, "linkerd") == 1;
            prefix.contains("linkerd") || prefix.split('.').any(is_a_typo)
        };
        let written =
            metadata["annotations"].as_object().into_iter().flatten().filter(|(key, _)| is_linkerds(key));
        let unresolved = |value: &Value| placeholder(value.as_str()?);
        let all = written.clone().filter(|(_, value)| unresolved(value).is_none());
        Self {
            unresolved: written.filter_map(|(key, value)| Some((key.clone(), unresolved(value)?))).collect(),
            labels: map(&metadata["labels"]).collect(),
            annotations: all.clone().map(|(key, value)| (key.clone(), text(value))).collect(),
            unquoted: all
                .filter(|(_, value)| !value.is_string() && !value.is_null())
                .map(|(key, _)| key.clone())
                .collect(),
        }
    }
}

fn controller(object: &Value) -> Option<(String, String)> {
    let owner = items(&object["metadata"]["ownerReferences"]).find(|owner| owner["controller"] == true)?;
    Some((text(&owner["kind"]), text(&owner["name"])))
}

fn is_tcp(port: &Value) -> bool {
    port["protocol"].as_str().is_none_or(|protocol| protocol == "TCP")
}

fn map(object: &Value) -> impl Iterator<Item = (String, String)> {
    object.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), text(value)))
}
