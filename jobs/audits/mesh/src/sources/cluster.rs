//! Reads the objects of a live cluster.

use std::cell::RefCell;

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    batch::v1::{CronJob, Job},
    core::v1::{ConfigMap, Namespace, Pod, Secret, Service},
};
use keelwatch_kube::{Cluster, Collection, Error};
use keelwatch_results::{Severity, Skipped};
use serde_json::{Value, value::RawValue};

use crate::{
    Options,
    objects::{CONFIG, ISSUER, ObjectLocation, Objects, TRUST_ROOTS, UNREADABLE},
};

/// Pods come last, because a pod is checked separately only if its controller is not one of the other kinds.
fn kinds_in_all_namespaces() -> [Collection; 11] {
    let argo = |kind| Collection::custom("argoproj.io", "v1alpha1", kind, None);
    [
        Collection::all::<Service>(),
        Collection::all::<Deployment>(),
        Collection::all::<StatefulSet>(),
        Collection::all::<DaemonSet>(),
        Collection::all::<CronJob>(),
        Collection::all::<Job>(),
        argo("Workflow"),
        argo("WorkflowTemplate"),
        argo("CronWorkflow"),
        cert_manager("ClusterIssuer", None),
        Collection::all::<Pod>(),
    ]
}

fn cert_manager(kind: &str, namespace: Option<&str>) -> Collection {
    Collection::custom("cert-manager.io", "v1", kind, namespace)
}

pub async fn read(cluster: &Cluster, options: &Options) -> Result<Objects, Error> {
    let linkerd_namespace = &options.linkerd_namespace;
    let reader = ClusterReader {
        cluster,
        linkerd_namespace,
        objects: RefCell::new(Objects { is_live: true, ..Objects::default() }),
    };
    let config_maps = Collection::namespaced::<ConfigMap>(linkerd_namespace);
    let everywhere = kinds_in_all_namespaces();
    if !reader.get(&config_maps, CONFIG).await? {
        let note = format!("Linkerd is not installed: there is no ConfigMap {linkerd_namespace}/{CONFIG}");
        let measured = everywhere.iter().map(Collection::kind).chain([
            "Namespace",
            "ConfigMap",
            "Secret",
            "Certificate",
            "source",
        ]);
        return Ok(Objects {
            is_live: true,
            notes: vec![note],
            measured: measured.map(|kind| format!("{}/*", kind.to_lowercase())).collect(),
            ..Objects::default()
        });
    }
    // Every verdict depends on the namespaces, so this error ends the audit.
    reader.list(&Collection::all::<Namespace>()).await?;
    let of_cert_manager = ["Certificate", "Issuer"].map(|kind| cert_manager(kind, Some(linkerd_namespace)));
    for collection in everywhere.iter().chain(&of_cert_manager) {
        let listed = reader.list(collection).await;
        reader.note(&format!("source/{}s", collection.kind().to_lowercase()), listed.err());
    }
    reader.list_servers().await;
    let roots = reader.get(&config_maps, TRUST_ROOTS).await;
    reader.note(&format!("configmap/{linkerd_namespace}/{TRUST_ROOTS}"), roots.err());
    match reader.get(&Collection::namespaced::<Secret>(linkerd_namespace), ISSUER).await {
        // Permission to read this Secret is optional.
        Err(Error::Forbidden(_)) => {}
        issuer => reader.note(&format!("secret/{linkerd_namespace}/{ISSUER}"), issuer.err()),
    }
    Ok(reader.objects.into_inner())
}

struct ClusterReader<'a> {
    cluster: &'a Cluster,
    linkerd_namespace: &'a str,
    objects: RefCell<Objects>,
}

impl ClusterReader<'_> {
    /// Returns whether the object exists.
    async fn get(&self, collection: &Collection, name: &str) -> Result<bool, Error> {
        let kind = collection.kind();
        let object = self.cluster.get::<Value>(&collection.object(name)).await?;
        Ok(object.is_some_and(|object| {
            self.objects.borrow_mut().add(kind, &object, self.linkerd_namespace, (None, 0)).is_ok()
        }))
    }

    async fn list(&self, collection: &Collection) -> Result<(), Error> {
        let kind = collection.kind();
        // `add` fails only for an object with no name, and the API server never returns one.
        let add = |raw: Box<RawValue>| {
            let object: Value = serde_json::from_str(raw.get()).unwrap_or_default();
            let namespace = object["metadata"]["namespace"].as_str().unwrap_or_default();
            drop(self.objects.borrow_mut().add(kind, &object, namespace, (None, 0)))
        };
        match self.cluster.list_as(collection, add).await {
            Err(error) if !error.is_status(404) => return Err(error),
            _ => self.objects.borrow_mut().measured.push(format!("{}/*", kind.to_lowercase())),
        }
        Ok(())
    }

    /// Linkerd 2.14 serves only the older version. A role that was written for keelwatch 0.1.0 may list neither.
    async fn list_servers(&self) {
        for version in ["v1beta1", "v1beta3"] {
            match self.list(&Collection::custom("policy.linkerd.io", version, "Server", None)).await {
                Err(Error::Forbidden(_)) => {
                    let skipped = Skipped::all("Linkerd's Servers", "it may not list them");
                    let remedy =
                        "To take Linkerd's policy into account, allow `list` of `servers.policy.linkerd.io`.";
                    return self.objects.borrow_mut().skipped.push(skipped.with_remedy(remedy));
                }
                listed => self.note("source/servers", listed.err()),
            }
        }
    }

    fn note(&self, subject: &str, error: Option<Error>) {
        let mut objects = self.objects.borrow_mut();
        let place = ObjectLocation { subject: subject.to_owned(), ..ObjectLocation::default() };
        match error {
            Some(error) => objects.findings.push(place.finding(
                UNREADABLE,
                Severity::Unknown,
                format!("Cannot read {subject}: {error}"),
                "Grant the permissions that docs/mesh.md lists, then run the audit again.",
            )),
            None => objects.measured.push(place.subject),
        }
    }
}
