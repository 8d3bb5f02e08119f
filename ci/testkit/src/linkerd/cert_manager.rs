//! Renews the issuer when it is due or has `Issuing=True`. As with cert-manager, a change of the CA's Secret is no reason to.

use std::time::{Duration, SystemTime};

use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, KeyUsagePurpose};
use serde_json::json;

use super::{Failure, ISSUER, NAMESPACE, POLL, end_of, pair_in, sign};

pub async fn run() {
    let client = Client::try_default().await.unwrap();
    loop {
        if let Err(error) = reconcile(&client).await {
            eprintln!("cert-manager: {error}");
        }
        tokio::time::sleep(POLL).await;
    }
}

async fn reconcile(client: &Client) -> Result<(), Failure> {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("cert-manager.io", "v1", "Certificate"));
    let certificates = Api::<DynamicObject>::namespaced_with(client.clone(), NAMESPACE, &kind);
    let Some(certificate) = certificates.get_opt(ISSUER).await? else { return Ok(()) };
    let span = |field: &str| {
        Ok::<Duration, Failure>(
            certificate.data["spec"][field]
                .as_str()
                .ok_or("no span")?
                .parse::<jiff::SignedDuration>()?
                .try_into()?,
        )
    };
    let (life, renew_before) = (span("duration")?, span("renewBefore")?);
    let end = pair_in(client, ISSUER).await.and_then(|[pem, _]| end_of(&pem));
    let mut conditions = certificate.data["status"]["conditions"].as_array().into_iter().flatten();
    if end.is_ok_and(|end| SystemTime::now() + renew_before < end)
        && !conditions.any(|it| it["type"] == "Issuing" && it["status"] == "True")
    {
        return Ok(());
    }
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "identity.linkerd.cluster.local");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let anchor = pair_in(client, "linkerd-trust-anchor").await?;
    // An issuance takes a moment, in which the CA may be replaced.
    tokio::time::sleep(POLL * 3).await;
    let [pem, key] = sign(params, life, &anchor)?;
    let secret = json!({
        "apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/tls",
        "metadata": {"name": ISSUER, "annotations": {"cert-manager.io/certificate-name": ISSUER}},
        "stringData": {"tls.crt": pem, "tls.key": key, "ca.crt": anchor[0]},
    });
    Api::<Secret>::namespaced(client.clone(), NAMESPACE)
        .patch(ISSUER, &PatchParams::apply("cert-manager").force(), &Patch::Apply(secret))
        .await?;
    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    certificates.patch_status(ISSUER, &PatchParams::default(), &Patch::Merge(ready)).await?;
    Ok(())
}
