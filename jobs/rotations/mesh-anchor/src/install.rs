//! Reads how Linkerd is set up: its bundle, its issuer, who signs that, and who owns each.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Secret, Service};
use keelwatch_input::manifests::secret_entry;
use keelwatch_kube::{Cluster, Collection, ObjectRef};
use keelwatch_rotation_driver::{Error, cannot};
use keelwatch_workloads::data_changed;
use keelwatch_x509::{Bundle, Certificate, issue::Authority};
use serde_json::Value;

pub const TRUST_ROOTS: &str = "linkerd-identity-trust-roots";
pub const BUNDLE_KEY: &str = "ca-bundle.crt";
pub const ISSUER: &str = "linkerd-identity-issuer";
/// Where `keelwatch mesh init` keeps the anchor.
pub const ANCHOR: &str = "linkerd-trust-anchor";
/// cert-manager's default for the Secrets of a ClusterIssuer.
const CLUSTER_RESOURCE_NAMESPACE: &str = "cert-manager";

/// What would undo a direct change to an object.
#[derive(Debug, Clone, PartialEq)]
pub enum Owner {
    Helm(String),
    TrustManager(String),
    /// The name of the tool.
    GitOps(&'static str),
}

pub struct TrustRoots {
    pub anchors: Bundle,
    /// By the API server's clock. It is `None` if the object has no managedFields to tell.
    pub changed: Option<Timestamp>,
    pub owner: Option<Owner>,
    pub version: Value,
}

/// It holds a key, so it has no `Debug`.
pub struct Issuer {
    /// The issuer first.
    pub chain: Vec<Certificate>,
    /// The names of its certificate and its key in the Secret, and their content.
    pub entries: [(&'static str, Vec<u8>); 2],
    pub owner: Option<Owner>,
}

/// Who signs the issuer.
pub struct Signer {
    /// cert-manager's Certificate for the issuer. Without one, the issuer is made by hand.
    pub certificate: Option<Value>,
    /// The namespace and name of the Secret for the anchor. It is `None` if cert-manager signs through Vault or the like.
    pub secret: Option<(String, String)>,
    pub exists: bool,
    pub authority: Option<Authority>,
    pub owner: Option<Owner>,
    /// A cert-manager Certificate that makes the anchor's Secret.
    pub made_by: Option<String>,
}

impl Signer {
    /// Whether cert-manager is seen to sign with one of these anchors, or with a CA under one.
    pub fn signs_under(&self, anchors: &Bundle) -> bool {
        let own = self.authority.as_ref().filter(|_| self.certificate.is_some()).map(Authority::certificate);
        own.is_some_and(|own| {
            anchors.contains(own) || own.subject != own.issuer && anchors.verifies(own, &[])
        })
    }
}

pub struct Install<'a> {
    pub cluster: &'a Cluster,
    pub namespace: &'a str,
}

impl Install<'_> {
    pub async fn trust_roots(&self) -> Result<TrustRoots, Error> {
        let roots: Option<ConfigMap> =
            self.cluster.get(&self.trust_roots_ref()).await.map_err(cannot("read Linkerd's bundle"))?;
        let roots = roots.ok_or_else(|| self.missing("ConfigMap", TRUST_ROOTS))?;
        let pem = roots.data.as_ref().and_then(|data| data.get(BUNDLE_KEY)).map_or("", String::as_str);
        let metadata = serde_json::json!(roots.metadata);
        Ok(TrustRoots {
            anchors: Bundle::read(pem.as_bytes()).map_err(|cause| {
                Error::Failed(format!("{TRUST_ROOTS} has no usable {BUNDLE_KEY}: {cause}"))
            })?,
            changed: data_changed(&roots.metadata),
            owner: Owner::of(&metadata),
            version: metadata["resourceVersion"].clone(),
        })
    }

    pub async fn issuer(&self) -> Result<Issuer, Error> {
        let secret =
            self.secret(self.namespace, ISSUER).await?.ok_or_else(|| self.missing("Secret", ISSUER))?;
        let names = if secret["data"]["crt.pem"].is_string() {
            ["crt.pem", "key.pem"]
        } else {
            ["tls.crt", "tls.key"]
        };
        let entries =
            names.map(|name| (name, secret_entry(&secret, name).and_then(Result::ok).unwrap_or_default()));
        let chain = Bundle::read(&entries[0].1)
            .map_err(|cause| Error::Failed(format!("{ISSUER} has no usable {}: {cause}", names[0])))?;
        Ok(Issuer { chain: chain.to_vec(), entries, owner: Owner::of(&secret["metadata"]) })
    }

    pub async fn signer(&self) -> Result<Signer, Error> {
        let certificate = self.certificate_for(self.namespace, ISSUER).await?;
        let secret = match &certificate {
            None => Some((self.namespace.to_owned(), ANCHOR.to_owned())),
            Some(certificate) => self.ca_secret_of(&certificate["spec"]["issuerRef"]).await?,
        };
        let (mut object, mut made_by) = (None, None);
        if let Some((namespace, name)) = &secret {
            object = self.secret(namespace, name).await?;
            let maker = self.certificate_for(namespace, name).await?;
            made_by = maker
                .map(|it| format!("{namespace}/{}", it["metadata"]["name"].as_str().unwrap_or_default()));
        }
        let pair = |object: &Value| {
            let [certificate, key] = ["tls.crt", "tls.key"].map(|key| secret_entry(object, key)?.ok());
            Authority::read(&[certificate?, key?].join(&b'\n')).ok()
        };
        Ok(Signer {
            exists: object.is_some(),
            authority: object.as_ref().and_then(pair),
            owner: object.and_then(|object| Owner::of(&object["metadata"])),
            certificate,
            secret,
            made_by,
        })
    }

    /// Links to other clusters, gateways through which others may be linked to this one, and meshed machines.
    pub async fn links(&self) -> Result<Vec<String>, Error> {
        let links = ["v1alpha3", "v1alpha2", "v1alpha1"]
            .map(|version| Collection::custom("multicluster.linkerd.io", version, "Link", None));
        let machines = ["v1beta1", "v1alpha1"]
            .map(|version| Collection::custom("workload.linkerd.io", version, "ExternalWorkload", None));
        let exported = [
            "mirror.linkerd.io/multicluster-gateway",
            "mirror.linkerd.io/exported",
            "mirror.linkerd.io/federated",
        ];
        let mut found = std::collections::BTreeSet::new();
        for collection in links
            .into_iter()
            .chain(machines)
            .chain(exported.map(|label| Collection::all::<Service>().with_labels(label)))
        {
            for object in self.list(&collection).await? {
                let [namespace, name] =
                    ["namespace", "name"].map(|key| object["metadata"][key].as_str().unwrap_or_default());
                found.insert(format!("{}/{namespace}/{name}", collection.kind().to_lowercase()));
            }
        }
        Ok(found.into_iter().collect())
    }

    pub fn trust_roots_ref(&self) -> ObjectRef {
        ObjectRef::namespaced::<ConfigMap>(self.namespace, TRUST_ROOTS)
    }

    pub async fn secret(&self, namespace: &str, name: &str) -> Result<Option<Value>, Error> {
        let secret = self.cluster.get(&ObjectRef::namespaced::<Secret>(namespace, name)).await;
        secret.map_err(cannot(format!("read the Secret {namespace}/{name}")))
    }

    /// A kind that the cluster does not have is empty.
    pub async fn list(&self, collection: &Collection) -> Result<Vec<Value>, Error> {
        match self.cluster.list(collection).await {
            Err(error) if error.is_status(404) => Ok(Vec::new()),
            listed => Ok(listed.map_err(cannot(format!("list {}s", collection.kind())))?.0),
        }
    }

    async fn certificate_for(&self, namespace: &str, secret: &str) -> Result<Option<Value>, Error> {
        let all = self.list(&cert_manager("Certificate", Some(namespace))).await?;
        Ok(all.into_iter().find(|certificate| certificate["spec"]["secretName"] == secret))
    }

    async fn ca_secret_of(&self, reference: &Value) -> Result<Option<(String, String)>, Error> {
        let (issuers, namespace) = match reference["kind"].as_str().unwrap_or("Issuer") {
            _ if reference["group"]
                .as_str()
                .is_some_and(|group| !["", "cert-manager.io"].contains(&group)) =>
            {
                return Ok(None);
            }
            "ClusterIssuer" => (cert_manager("ClusterIssuer", None), CLUSTER_RESOURCE_NAMESPACE),
            _ => (cert_manager("Issuer", Some(self.namespace)), self.namespace),
        };
        let issuer =
            self.list(&issuers).await?.into_iter().find(|it| it["metadata"]["name"] == reference["name"]);
        let issuer = issuer.ok_or_else(|| {
            Error::Failed(format!("cert-manager's issuer {} does not exist", reference["name"]))
        })?;
        Ok(issuer["spec"]["ca"]["secretName"].as_str().map(|name| (namespace.to_owned(), name.to_owned())))
    }

    fn missing(&self, kind: &str, name: &str) -> Error {
        Error::Refused(format!(
            "there is no {kind} {}/{name}. If Linkerd is in another namespace, name it with --linkerd-namespace",
            self.namespace
        ))
    }
}

pub fn cert_manager(kind: &str, namespace: Option<&str>) -> Collection {
    Collection::custom("cert-manager.io", "v1", kind, namespace)
}

impl Owner {
    pub fn of(metadata: &Value) -> Option<Self> {
        let find = |key: &str| {
            metadata["labels"][key].as_str().or(metadata["annotations"][key].as_str()).map(str::to_owned)
        };
        let controller = metadata["ownerReferences"].as_array().into_iter().flatten().next();
        // Before 3.0, Argo CD marks its objects only with a label that many other tools set too.
        let mut managers = metadata["managedFields"].as_array().into_iter().flatten();
        let is_argos =
            find("argocd.argoproj.io/tracking-id").or(find("argocd.argoproj.io/instance")).is_some()
                || managers.any(|it| it["manager"].as_str().is_some_and(|name| name.starts_with("argocd-")));
        find("trust.cert-manager.io/bundle")
            .map(Self::TrustManager)
            .or(find("meta.helm.sh/release-name").map(Self::Helm))
            .or(is_argos.then_some(Self::GitOps("Argo CD")))
            .or(find("kustomize.toolkit.fluxcd.io/name").map(|_| Self::GitOps("Flux")))
            .or(controller
                .filter(|it| it["kind"] != "Certificate")
                .map(|_| Self::GitOps("Another controller")))
    }

    pub fn name(&self) -> String {
        match self {
            Self::Helm(release) => format!("The Helm release {release}"),
            Self::TrustManager(bundle) => format!("trust-manager's Bundle {bundle}"),
            Self::GitOps(tool) => (*tool).to_owned(),
        }
    }
}
