//! Changes the bundle of trust anchors, or says how to where something else owns it.

use k8s_openapi::api::core::v1::ConfigMap;
use keelwatch_input::manifests::{self, secret_entry};
use keelwatch_kube::{Collection, ObjectRef};
use keelwatch_rotation_driver::{Error, cannot};
use keelwatch_x509::Bundle;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::{
    MeshAnchorActions,
    actions::{Run, pause},
    install::{BUNDLE_KEY, Owner, TRUST_ROOTS},
};

/// `linkerd upgrade` renders the chart again from this Secret, so it must follow every change.
const CLI_VALUES: &str = "linkerd-config-overrides";

/// `linkerd inject --manual` gives proxies the bundle from this ConfigMap's `values`.
const CONFIG: &str = "linkerd-config";
const BUNDLE_VALUE: &str = "identityTrustAnchorsPEM";

impl MeshAnchorActions {
    /// In a mesh that is down, the new anchor takes the old one's place at once.
    pub(crate) async fn publish_both(&self, run: &Run<'_>) -> Result<(), Error> {
        let issuer = self.install().issuer().await?.chain;
        run.update(|record| record.credentials.notice_recovery(&issuer, run.now())).await?;
        let anchors = run.credentials()?;
        let dropped = if anchors.was_down { anchors.dropped() } else { Bundle::default() };
        self.publish(run, &anchors.needed(), &dropped).await
    }

    /// Other anchors in the bundle, such as those of linked clusters, stay.
    pub(crate) async fn publish(
        &self,
        run: &Run<'_>,
        needed: &Bundle,
        dropped: &Bundle,
    ) -> Result<(), Error> {
        let roots = self.install().trust_roots().await?;
        let wanted = roots.anchors.without(dropped).with(needed);
        if wanted == roots.anchors {
            return self.require_bundle_not_to_follow_the_signer(run, roots.owner, wanted).await;
        }
        if let Some(owner) = roots.owner {
            return pause(run, instruction(&owner), Some(wanted)).await;
        }
        self.update_cli_values(&[(BUNDLE_VALUE, wanted.to_pem())]).await?;
        self.update_config(&wanted).await?;
        let patch =
            json!({"metadata": {"resourceVersion": roots.version}, "data": {BUNDLE_KEY: wanted.to_pem()}});
        let patched = self.cluster.patch::<IgnoredAny>(&self.install().trust_roots_ref(), &patch).await;
        patched.map(drop).map_err(cannot("change Linkerd's bundle"))
    }

    /// Whatever owns the bundle writes these too.
    pub(crate) async fn update_copies_of_bundle(&self, run: &Run<'_>) -> Result<(), Error> {
        let roots = self.install().trust_roots().await?;
        if roots.owner.is_some() || run.credentials()?.issuer_only {
            return Ok(());
        }
        self.update_cli_values(&[(BUNDLE_VALUE, roots.anchors.to_pem())]).await?;
        self.update_config(&roots.anchors).await
    }

    /// If trust-manager takes the old anchor from the signing Secret, the switch of the issuer would drop it too early.
    async fn require_bundle_not_to_follow_the_signer(
        &self,
        run: &Run<'_>,
        owner: Option<Owner>,
        wanted: Bundle,
    ) -> Result<(), Error> {
        let (Some(owner @ Owner::TrustManager(name)), false) = (&owner, run.credentials()?.issuer_only)
        else {
            return Ok(());
        };
        let Some((_, signing_secret)) = self.install().signer().await?.secret else { return Ok(()) };
        let bundles = self
            .install()
            .list(&Collection::custom("trust.cert-manager.io", "v1alpha1", "Bundle", None))
            .await?;
        let own = bundles.iter().filter(|bundle| bundle["metadata"]["name"] == **name);
        let mut sources = own.flat_map(|bundle| bundle["spec"]["sources"].as_array()).flatten();
        // A selector may match the Secret at any time.
        match sources.any(|it| it["secret"]["name"] == signing_secret || it["secret"]["selector"].is_object())
        {
            true => pause(run, instruction(owner), Some(wanted)).await,
            false => Ok(()),
        }
    }

    async fn update_config(&self, bundle: &Bundle) -> Result<(), Error> {
        let reference = ObjectRef::namespaced::<ConfigMap>(&self.options.linkerd_namespace, CONFIG);
        let config: Option<Value> =
            self.cluster.get(&reference).await.map_err(cannot("read Linkerd's settings"))?;
        let config = config.unwrap_or_default();
        let unreadable = |cause| Error::Failed(format!("the ConfigMap {CONFIG} cannot be updated: {cause}"));
        let mut values = manifests::only_document(config["data"]["values"].as_str().unwrap_or("{}"))
            .map_err(unreadable)?;
        if values[BUNDLE_VALUE].as_str().is_none_or(str::is_empty) {
            return Ok(());
        }
        values[BUNDLE_VALUE] = bundle.to_pem().into();
        let patch = json!({
            "metadata": {"resourceVersion": config["metadata"]["resourceVersion"]},
            "data": {"values": manifests::to_yaml(&values).map_err(unreadable)?},
        });
        self.cluster
            .patch::<IgnoredAny>(&reference, &patch)
            .await
            .map(drop)
            .map_err(cannot("change Linkerd's settings"))
    }

    /// Each path is a Helm value, with dots. An install that was not made by the `linkerd` CLI has no such Secret.
    pub(crate) async fn update_cli_values(&self, values: &[(&str, String)]) -> Result<(), Error> {
        let namespace = &self.options.linkerd_namespace;
        let Some(secret) = self.install().secret(namespace, CLI_VALUES).await? else { return Ok(()) };
        let unreadable = |cause| Error::Failed(format!("the Secret {CLI_VALUES} cannot be updated: {cause}"));
        let bytes = secret_entry(&secret, CLI_VALUES).unwrap_or(Ok(b"{}".to_vec())).map_err(unreadable)?;
        let mut stored = manifests::only_document(&String::from_utf8_lossy(&bytes)).map_err(unreadable)?;
        for (path, value) in values {
            *path.split('.').fold(&mut stored, field_of) = value.as_str().into();
        }
        let yaml = manifests::to_yaml(&stored).map_err(unreadable)?;
        self.write_secret((namespace, CLI_VALUES), &[(CLI_VALUES, yaml.into_bytes())]).await
    }
}

fn field_of<'a>(parent: &'a mut Value, key: &str) -> &'a mut Value {
    if !parent.is_object() {
        *parent = json!({});
    }
    &mut parent[key]
}

pub fn instruction(owner: &Owner) -> String {
    let change = match owner {
        Owner::Helm(_) => {
            "Set its value `identityTrustAnchorsPEM` to the bundle that `keelwatch rotate status` prints, and sync it"
        }
        Owner::TrustManager(_) => {
            "Replace its `spec.sources` with one `inLine` source: the bundle that `keelwatch rotate status` prints"
        }
        Owner::GitOps(_) => {
            "In its source, set `ca-bundle.crt`, or the chart's `identityTrustAnchorsPEM`, to the bundle that `keelwatch rotate status` prints"
        }
    };
    format!(
        "{} owns the ConfigMap {TRUST_ROOTS}, and would undo a direct change. {change}. Then run the same command again",
        owner.name()
    )
}
