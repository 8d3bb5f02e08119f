//! A live cluster's objects.

use std::cell::RefCell;

use keelwatch_kube::{Cluster, Collection, Error};
use keelwatch_results::Severity;
use serde_json::{Value, value::RawValue};

use crate::{
    Options,
    objects::{CONFIG, ISSUER, ObjectLocation, Objects, TRUST_ROOTS, UNREADABLE},
};

/// Pods come last: one is judged by itself only if its controller is none of these.
const LISTS: [(&str, &str); 11] = [
    ("Service", "/api/v1/services"),
    ("Deployment", "/apis/apps/v1/deployments"),
    ("StatefulSet", "/apis/apps/v1/statefulsets"),
    ("DaemonSet", "/apis/apps/v1/daemonsets"),
    ("CronJob", "/apis/batch/v1/cronjobs"),
    ("Job", "/apis/batch/v1/jobs"),
    ("Workflow", "/apis/argoproj.io/v1alpha1/workflows"),
    ("WorkflowTemplate", "/apis/argoproj.io/v1alpha1/workflowtemplates"),
    ("CronWorkflow", "/apis/argoproj.io/v1alpha1/cronworkflows"),
    ("ClusterIssuer", "/apis/cert-manager.io/v1/clusterissuers"),
    ("Pod", "/api/v1/pods"),
];

pub async fn read(cluster: &Cluster, options: &Options) -> Result<Objects, Error> {
    let home = &options.linkerd_namespace;
    let reader =
        Reader { cluster, home, objects: RefCell::new(Objects { is_live: true, ..Objects::default() }) };
    if !reader.get("ConfigMap", CONFIG).await? {
        let note = format!("Linkerd is not installed: there is no ConfigMap {home}/{CONFIG}");
        let measured = LISTS.iter().map(|(kind, _)| *kind).chain([
            "Namespace",
            "ConfigMap",
            "Secret",
            "Certificate",
            "source",
        ]);
        return Ok(Objects {
            notes: vec![note],
            measured: measured.map(|kind| format!("{}/*", kind.to_lowercase())).collect(),
            ..Objects::default()
        });
    }
    // Without these no verdict can be right.
    reader.list("Namespace", "/api/v1/namespaces").await?;
    let of_cert_manager = [("Certificate", "certificates"), ("Issuer", "issuers")]
        .map(|(kind, plural)| (kind, format!("/apis/cert-manager.io/v1/namespaces/{home}/{plural}")));
    for (kind, path) in
        LISTS.into_iter().chain(of_cert_manager.iter().map(|(kind, path)| (*kind, path.as_str())))
    {
        let listed = reader.list(kind, path).await;
        reader.note(&format!("source/{}s", kind.to_lowercase()), listed.err());
    }
    let roots = reader.get("ConfigMap", TRUST_ROOTS).await;
    reader.note(&format!("configmap/{home}/{TRUST_ROOTS}"), roots.err());
    match reader.get("Secret", ISSUER).await {
        // To read it is opt-in.
        Err(Error::Forbidden(_)) => {}
        issuer => reader.note(&format!("secret/{home}/{ISSUER}"), issuer.err()),
    }
    Ok(reader.objects.into_inner())
}

struct Reader<'a> {
    cluster: &'a Cluster,
    home: &'a str,
    objects: RefCell<Objects>,
}

impl Reader<'_> {
    /// Whether it exists.
    async fn get(&self, kind: &str, name: &str) -> Result<bool, Error> {
        let object = self
            .cluster
            .get::<Value>(&format!("/api/v1/namespaces/{}/{}s/{name}", self.home, kind.to_lowercase()))
            .await?;
        Ok(object.is_some_and(|object| self.objects.borrow_mut().add(kind, &object, self.home, None).is_ok()))
    }

    async fn list(&self, kind: &str, path: &str) -> Result<(), Error> {
        // The API server has no nameless object, which is all that `add` refuses.
        let add = |raw: Box<RawValue>| {
            drop(self.objects.borrow_mut().add(
                kind,
                &serde_json::from_str(raw.get()).unwrap_or_default(),
                "",
                None,
            ))
        };
        match self.cluster.list_as(Collection { path, label_selector: None }, add).await {
            Err(error) if !error.is_status(404) => return Err(error),
            _ => self.objects.borrow_mut().measured.push(format!("{}/*", kind.to_lowercase())),
        }
        Ok(())
    }

    fn note(&self, subject: &str, error: Option<Error>) {
        let mut objects = self.objects.borrow_mut();
        let place = ObjectLocation { subject: subject.to_owned(), location: None };
        match error {
            Some(error) => objects.findings.push(place.finding(
                UNREADABLE,
                Severity::Unknown,
                format!("Cannot read {subject}: {error}"),
                "Give the access that docs/mesh.md lists.",
            )),
            None => objects.measured.push(place.subject),
        }
    }
}
