//! `mesh init`: the trust anchor that a cert-manager CA Issuer signs Linkerd's issuer with.

use std::time::{Duration, SystemTime};

use base64::{Engine, engine::general_purpose::STANDARD};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keelwatch_input::manifests::{self, secret_entry};
use keelwatch_kube::{Cluster, Collection, ObjectRef};
use keelwatch_results::text;
use keelwatch_x509::{Bundle, issue::Authority};
use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, KeyPair, KeyUsagePurpose};
use serde_json::{Value, json};

use crate::objects::TRUST_ROOTS;

pub const SECRET: &str = "linkerd-trust-anchor";
const BUNDLE: &str = "ca-bundle.crt";

pub struct AnchorNamespaces<'a> {
    pub linkerd: &'a str,
    /// The namespace in which cert-manager's Issuer looks for the Secret.
    pub anchor: &'a str,
}

/// The trust anchor and bundle that the cluster has now.
pub struct ExistingAnchor {
    pub anchor: Option<Authority>,
    roots: Option<Bundle>,
}

pub fn generate(lifetime: Duration) -> Result<Authority, String> {
    let make = || {
        let mut params = CertificateParams::default();
        let now = SystemTime::now();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, "root.linkerd.cluster.local");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(1));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        params.not_before = (now - keelwatch_x509::issue::BACKDATE.unsigned_abs()).into();
        params.not_after = (now + lifetime).into();
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        Ok(params.self_signed(&key)?.pem() + &key.serialize_pem())
    };
    Authority::read(
        make().map_err(|error: rcgen::Error| format!("cannot create a trust anchor: {error}"))?.as_bytes(),
    )
}

/// Accepts the certificate and its key as PEM, or the Secret as `kubectl get -o yaml` prints it.
pub fn from_backup(bytes: &[u8]) -> Result<Authority, String> {
    let secret = text::decode(bytes)
        .and_then(|text| manifests::only_document(&text))
        .ok()
        .filter(|object| object["kind"] == "Secret");
    let anchor = secret.map_or_else(|| Authority::read(bytes), |secret| in_secret(&secret))?;
    match anchor.certificate() {
        own if !own.may_sign => Err("it is not a CA".to_owned()),
        own if !own.is_valid_at(jiff::Timestamp::now()) => {
            Err("it has expired, or is not valid yet".to_owned())
        }
        _ => Ok(anchor),
    }
}

impl ExistingAnchor {
    pub async fn read(cluster: &Cluster, namespaces: &AnchorNamespaces<'_>) -> Result<Self, String> {
        let get =
            async |object: ObjectRef| cluster.get::<Value>(&object).await.map_err(|error| error.to_string());
        let secret = get(ObjectRef::namespaced::<Secret>(namespaces.anchor, SECRET)).await?;
        let roots = get(ObjectRef::namespaced::<ConfigMap>(namespaces.linkerd, TRUST_ROOTS)).await?;
        let cannot = |name: &'static str| {
            move |cause| {
                format!("{name} exists but cannot be used, and keelwatch never overwrites it: {cause}")
            }
        };
        Ok(Self {
            anchor: secret.map(|secret| in_secret(&secret).map_err(cannot(SECRET))).transpose()?,
            roots: roots
                .map(|roots| {
                    Bundle::read(roots["data"][BUNDLE].as_str().unwrap_or_default().as_bytes())
                        .map_err(cannot(TRUST_ROOTS))
                })
                .transpose()?,
        })
    }

    /// Returns the reason why `anchor` cannot be used in this cluster, if there is one.
    pub fn conflict_with(&self, anchor: &Authority) -> Option<String> {
        let own = anchor.certificate();
        match (self.anchor.as_ref().map(Authority::certificate), &self.roots) {
            (Some(there), _) if there != own => Some(format!(
                "the Secret {SECRET} holds another anchor, {}, and is never overwritten",
                there.label()
            )),
            (_, Some(roots)) if !roots.contains(own) => Some(format!(
                "the mesh already trusts {}, and that is never overwritten: restore that anchor with --from",
                roots.labels()
            )),
            _ => None,
        }
    }

    /// Creates the objects that are missing, the Secret first. Returns the subjects of those that it created.
    pub async fn create_missing(
        &self,
        anchor: &Authority,
        cluster: &Cluster,
        namespaces: &AnchorNamespaces<'_>,
    ) -> Result<Vec<String>, String> {
        let pem = anchor.certificate().to_pem();
        let mut made = Vec::new();
        let pair =
            json!({"tls.crt": STANDARD.encode(&pem), "tls.key": STANDARD.encode(anchor.key().expose_pem())});
        let objects = [
            (
                self.anchor.is_none(),
                Collection::namespaced::<Secret>(namespaces.anchor),
                namespaces.anchor,
                SECRET,
                json!({"type": "kubernetes.io/tls", "data": pair}),
            ),
            (
                self.roots.is_none(),
                Collection::namespaced::<ConfigMap>(namespaces.linkerd),
                namespaces.linkerd,
                TRUST_ROOTS,
                json!({"data": {BUNDLE: pem}}),
            ),
        ];
        for (_, collection, namespace, name, mut object) in
            objects.into_iter().filter(|(is_missing, ..)| *is_missing)
        {
            let kind = collection.kind();
            let subject = format!("{}/{namespace}/{name}", kind.to_lowercase());
            object["apiVersion"] = "v1".into();
            object["kind"] = kind.into();
            object["metadata"] = json!({"name": name});
            let creating = async {
                cluster.ensure_namespace(namespace, json!({})).await?;
                cluster.create::<Value>(&collection, name, &object).await
            };
            if creating.await.map_err(|error| format!("cannot create {subject}: {error}"))?["data"]
                != object["data"]
            {
                return Err(format!(
                    "something else has just created {subject}, and keelwatch never overwrites it"
                ));
            }
            made.push(subject);
        }
        Ok(made)
    }
}

fn in_secret(secret: &Value) -> Result<Authority, String> {
    let [certificate, key] = ["tls.crt", "tls.key"]
        .map(|key| secret_entry(secret, key).unwrap_or(Err(format!("it has no {key}"))));
    Authority::read(&[certificate?, key?].join(&b'\n'))
}
