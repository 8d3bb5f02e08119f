//! The search of the API. Objects are read a page at a time, and only their certificates are kept.

use async_recursion::async_recursion as boxed;
use base64::{Engine, engine::general_purpose::STANDARD};
use k8s_openapi::{
    api::{
        admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
        certificates::v1::CertificateSigningRequest,
        core::v1::{ConfigMap, Secret},
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    kube_aggregator::pkg::apis::apiregistration::v1::APIService,
};
use keelwatch_kube::{Cluster, Collection, Error};
use keelwatch_results::rotation::ROTATION_RECORD;
use keelwatch_x509::{Bundle, Certificate};
use serde_json::{Value, value::RawValue};

use crate::Holder;

const CSR: &str = "certificatesigningrequest";
/// Kubernetes or the rotation itself keeps these up to date.
const MANAGED: [&str; 3] = [
    "configmap/kube-public/cluster-info",
    "configmap/kube-system/extension-apiserver-authentication",
    "secret/kube-system/kubeadm-certs",
];

#[derive(Default)]
pub struct Search {
    pub holders: Vec<Holder>,
    /// The kinds that were listed in full, in lower case.
    pub searched: Vec<String>,
    pub unsearched: Vec<Unsearched>,
}

pub struct Unsearched {
    /// In lower case, as in a subject.
    pub kind: String,
    pub cause: Error,
}

/// Returns the objects that hold one of `cas`, or a certificate from one. `is_wanted` is asked about each kind.
#[boxed(?Send)]
pub async fn search(cluster: &Cluster, cas: &Bundle, is_wanted: &dyn Fn(&str) -> bool) -> Search {
    let collections = [
        Collection::all::<ConfigMap>(),
        // The controller manager updates the CA in a token's Secret, and Helm's releases are compressed.
        Collection::all::<Secret>()
            .with_fields("type!=kubernetes.io/service-account-token,type!=helm.sh/release.v1"),
        Collection::all::<ValidatingWebhookConfiguration>(),
        Collection::all::<MutatingWebhookConfiguration>(),
        Collection::all::<APIService>(),
        Collection::all::<CustomResourceDefinition>(),
        Collection::all::<CertificateSigningRequest>(),
    ];
    let mut search = Search::default();
    for collection in collections {
        let kind = collection.kind().to_lowercase();
        if !is_wanted(&kind) {
            continue;
        }
        let holders_in =
            |raw: Box<RawValue>| holders_in(&kind, &serde_json::from_str(raw.get()).unwrap_or_default(), cas);
        match cluster.list_as(&collection, holders_in).await {
            Ok((holders, _)) => {
                search.holders.extend(holders.into_iter().flatten());
                search.searched.push(kind);
            }
            Err(cause) => search.unsearched.push(Unsearched { kind, cause }),
        }
    }
    drop_replaced_requests(&mut search.holders);
    search
}

fn holders_in(kind: &str, object: &Value, cas: &Bundle) -> Vec<Holder> {
    let [namespace, name] =
        ["namespace", "name"].map(|key| object["metadata"][key].as_str().unwrap_or_default());
    let subject =
        Vec::from_iter([kind, namespace, name].into_iter().filter(|part| !part.is_empty())).join("/");
    // A kubelet's certificates are reissued on its host.
    let is_a_kubelets = object["spec"]["signerName"] == "kubernetes.io/kube-apiserver-client-kubelet"
        || object["spec"]["username"].as_str().is_some_and(|user| user.starts_with("system:node:"));
    if MANAGED.contains(&subject.as_str())
        || ["kube-root-ca.crt", ROTATION_RECORD].contains(&name)
        || is_a_kubelets
    {
        return Vec::new();
    }
    let mut holder = Holder {
        subject,
        namespace: namespace.to_owned(),
        labels: serde_json::from_value(object["metadata"]["labels"].clone()).unwrap_or_default(),
        ..Holder::default()
    };
    let mut found = Vec::new();
    for (field, content) in fields(kind, object) {
        holder.field = Some(field);
        found.extend(holder.all_in(&content, cas));
    }
    found
}

/// The name and content of each field that may hold certificates.
fn fields(kind: &str, object: &Value) -> Vec<(String, Vec<u8>)> {
    let decoded = |value: &Value| STANDARD.decode(value.as_str().unwrap_or_default()).unwrap_or_default();
    let plain = |value: &Value| value.as_str().unwrap_or_default().into();
    let keys = |map: &str, content: &dyn Fn(&Value) -> Vec<u8>| {
        Vec::from_iter(
            object[map]
                .as_object()
                .into_iter()
                .flatten()
                .map(|(key, value)| (format!("{map}.{key}"), content(value))),
        )
    };
    let ca_bundle = |holder: &Value| ("caBundle".to_owned(), decoded(&holder["caBundle"]));
    match kind {
        "configmap" => [keys("data", &plain), keys("binaryData", &decoded)].concat(),
        "secret" => keys("data", &decoded),
        "apiservice" => vec![ca_bundle(&object["spec"])],
        "customresourcedefinition" => {
            vec![ca_bundle(&object["spec"]["conversion"]["webhook"]["clientConfig"])]
        }
        CSR => vec![("status".to_owned(), decoded(&object["status"]["certificate"]))],
        _ => object["webhooks"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|hook| ca_bundle(&hook["clientConfig"]))
            .collect(),
    }
}

/// Whoever has requested the same certificate again no longer needs the earlier one.
fn drop_replaced_requests(holders: &mut Vec<Holder>) {
    let issued =
        |holder: &Holder| holder.certificates.first().filter(|_| holder.subject.starts_with(CSR)).cloned();
    let all: Vec<Certificate> = holders.iter().filter_map(issued).collect();
    let is_replaced = |own: Certificate| {
        all.iter().any(|later| {
            (&later.subject, &later.sans) == (&own.subject, &own.sans) && later.not_before > own.not_before
        })
    };
    holders.retain(|holder| !issued(holder).is_some_and(is_replaced));
}
