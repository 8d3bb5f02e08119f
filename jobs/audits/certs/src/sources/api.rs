//! Reads certificates from the cluster's objects. A kind that cannot be listed is one finding, and the audit
//! continues.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
};

use k8s_openapi::{
    api::{
        admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
        core::v1::{ConfigMap, Secret},
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    kube_aggregator::pkg::apis::apiregistration::v1::APIService,
};
use keelwatch_kube::{Cluster, Collection, Error};
use keelwatch_results::rotation::ROTATION_RECORD;
use keelwatch_x509::{Bundle, Certificate};
use serde_json::{Value, value::RawValue};

use super::objects::{self, CLUSTER_INFO, Managed, ROOT_CA, SHARED_CLIENT_CAS};
use crate::observation::{CaKind, CertLocation, Observation, Rank, UnfinishedRotation};

fn kinds_with_ca_bundles() -> [Collection; 4] {
    [
        Collection::all::<ValidatingWebhookConfiguration>(),
        Collection::all::<MutatingWebhookConfiguration>(),
        Collection::all::<APIService>(),
        Collection::all::<CustomResourceDefinition>(),
    ]
}

pub async fn read(cluster: &Cluster, with_secrets: bool, passwords: &[String], seen: &mut Observation) {
    let mut reader = ObjectReader { cluster, passwords, seen, managed: HashMap::new() };
    let mut has_all = reader.add(ROOT_CA, &Collection::all::<ConfigMap>().with_name(ROOT_CA)).await;
    for (namespace, name) in [CLUSTER_INFO, SHARED_CLIENT_CAS] {
        has_all &= reader.add(name, &Collection::namespaced::<ConfigMap>(namespace).with_name(name)).await;
    }
    reader.seen.measured.extend(has_all.then(|| "configmap/*".to_owned()));
    for collection in kinds_with_ca_bundles() {
        reader.add_kind(&collection).await;
    }
    reader.find_rotation().await;
    // Secrets are read only if we know which ones cert-manager renews. Otherwise every short-lived
    // certificate would be a false alarm.
    if with_secrets && reader.learn_renewals().await {
        // Helm's records are large, and hold only copies of what a release once had.
        reader.add_kind(&Collection::all::<Secret>().with_fields("type!=helm.sh/release.v1")).await;
    }
}

struct ObjectReader<'a> {
    cluster: &'a Cluster,
    passwords: &'a [String],
    seen: &'a mut Observation,
    /// The cert-manager Certificates, keyed by the subject of their Secret.
    managed: HashMap<String, Managed>,
}

impl ObjectReader<'_> {
    async fn add_kind(&mut self, collection: &Collection) {
        let name = collection.kind().to_lowercase();
        if self.add(&format!("{name}s"), collection).await {
            self.seen.measured.push(format!("{name}/*"));
        }
    }

    async fn add(&mut self, source: &str, collection: &Collection) -> bool {
        // Thousands of objects hold the same few CAs, and one copy of each is enough.
        let cas = RefCell::new(HashSet::new());
        let shared = |own: &Certificate| {
            let mut cas = cas.borrow_mut();
            if own.is_ca {
                cas.insert(own.clone());
            }
            cas.get(own).unwrap_or(own).clone()
        };
        let found = self.list(collection, |object| {
            let mut found = Observation::default();
            objects::add(
                collection.kind(),
                &object,
                &objects::Origin::Live(&self.managed),
                self.passwords,
                &mut found,
            );
            for cert_source in &mut found.cert_sources {
                cert_source.certificates = cert_source.certificates.iter().map(shared).collect();
                cert_source.given_cas.iter_mut().for_each(|(cas, _)| *cas = cas.iter().map(shared).collect());
            }
            (found.cert_sources.into_boxed_slice(), found.findings, found.skipped)
        });
        let found = found.await;
        let Some(found) = self.report_if_unreadable(source, found) else { return false };
        for (cert_sources, findings, skipped) in found {
            self.seen.cert_sources.extend(cert_sources);
            self.seen.findings.extend(findings);
            self.seen.skipped.extend(skipped);
        }
        true
    }

    async fn learn_renewals(&mut self) -> bool {
        let certificates = Collection::custom("cert-manager.io", "v1", "Certificate", None);
        let listed = self.list(&certificates, |object| Managed::of(&object)).await;
        let listed = self.report_if_unreadable("certificates.cert-manager.io", listed);
        listed.map(|managed| self.managed = managed.into_iter().flatten().collect()).is_some()
    }

    /// Only users who may rotate the CA need access to the rotation record, so a refusal is not a finding.
    async fn find_rotation(&mut self) {
        let collection = Collection::all::<ConfigMap>().with_name(ROTATION_RECORD);
        let Ok(records) = self.list(&collection, |record| record["data"].clone()).await else { return };
        let text = |data: &Value, key: &str| data[key].as_str().unwrap_or_default().to_owned();
        let unfinished = |data: &Value| {
            let (what, ca_kind, bundle) = match data["kind"].as_str().unwrap_or("root-ca") {
                "root-ca" => ("root CA", Some(CaKind::Cluster), "bundle.pem"),
                "etcd-ca" => ("etcd CA", Some(CaKind::Etcd), "etcd-ca.pem"),
                "front-proxy-ca" => ("front-proxy CA", Some(CaKind::FrontProxy), "front-proxy-ca.pem"),
                other => (other, None, ""),
            };
            UnfinishedRotation {
                description: format!(
                    "The {what} rotation {} is at {}",
                    text(data, "id"),
                    text(data, "state")
                ),
                ca_kind,
                cas: Bundle::read(text(data, bundle).as_bytes()).unwrap_or_default(),
            }
        };
        self.seen.rotation = records.iter().find(|data| data["unfinished"] == "true").map(unfinished);
        let completed =
            records.iter().filter(|data| data["unfinished"] == "false" && self.seen.rotation.is_none());
        let bundles = completed.flat_map(|data| Bundle::read(text(data, "bundle.pem").as_bytes()));
        self.seen.rotated_cas = bundles.flat_map(|bundle| bundle.to_vec()).collect();
        self.seen.measured.push("cluster".to_owned());
    }

    /// Parses one object at a time and keeps only what `extract` returns, so that no private key stays in
    /// memory after its page.
    async fn list<T>(&self, collection: &Collection, extract: impl Fn(Value) -> T) -> Result<Vec<T>, Error> {
        let each = |raw: Box<RawValue>| extract(serde_json::from_str(raw.get()).unwrap_or_default());
        match self.cluster.list_as(collection, each).await {
            Err(error) if error.is_status(404) => Ok(Vec::new()),
            listed => listed.map(|(items, _)| items),
        }
    }

    fn report_if_unreadable<T>(&mut self, source: &str, result: Result<T, Error>) -> Option<T> {
        let place = CertLocation::new(Rank::Object, format!("source/{source}"));
        self.seen.measured.push(place.subject.clone());
        result.inspect_err(|error| self.seen.unreadable(&place, &error.to_string())).ok()
    }
}
