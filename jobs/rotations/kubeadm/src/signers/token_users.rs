//! What holds a token from the old ServiceAccount key, or may verify tokens with a copy of that key.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keelwatch_ca_holders::Unsearched;
use keelwatch_kube::{Cluster, Collection};
use keelwatch_node_files::Flags;
use keelwatch_results::rotation::ROTATION_RECORD;
use keelwatch_rotation_driver::{Error, cannot};
use keelwatch_workloads::{Exclusions, Pod};
use keelwatch_x509::{PublicKey, with_base64_decoded};
use serde_json::Value;

use super::{
    SignerActions,
    actions::SignerRotation,
    holders::{Dependant, Holders},
    record::Signers,
    runbooks::Runbook,
};
use crate::{
    credential::{Credential, Signer},
    flags::API_SERVER,
    holder_search::file_subject,
    host_client::Reports,
    task::Phase,
    tokens::TokenFacts,
};

pub const VERIFIER: &str = "verifier/";
const LEGACY_TOKEN: &str = "kubernetes.io/service-account-token";
const LAST_USED: &str = "kubernetes.io/legacy-token-last-used";
/// Whoever receives these tokens asks the API server about them.
const REVIEWED_AUDIENCES: [&str; 4] = ["", "istio-ca", "identity.l5d.io", "system:konnectivity-server"];
const VAULTS: [&str; 2] = ["vault", "openbao"];

impl<R: Runbook> SignerActions<R> {
    /// A runner in a pod gets itself a new token. A kubeconfig's could not be replaced for whoever else has it.
    pub(super) fn require_access_that_lasts(&self, rotation: &SignerRotation<'_, R>) -> Result<(), Error> {
        let cluster = rotation.cluster();
        let is_a_service_account =
            cluster.expose_token().is_some_and(|token| TokenFacts::of(&token).is_some());
        match R::CREDENTIAL == Credential::ServiceAccountKey && is_a_service_account && cluster.context().is_some() {
            true => Err(Error::Refused(
                "your kubeconfig has a ServiceAccount's token, which this rotation would revoke: log in another way".to_owned(),
            )),
            false => Ok(()),
        }
    }

    /// The kubelet would replace the pod's own token only after most of an hour.
    pub(super) async fn replace_own_token(&self, rotation: &SignerRotation<'_, R>) -> Result<(), Error> {
        let cluster = rotation.cluster();
        let own = cluster.expose_token().and_then(|token| TokenFacts::of(&token));
        let Some((TokenFacts { account: (namespace, account), .. }, (_, pod))) =
            own.zip(self.client.options.exclusions.own_pod.as_ref())
        else {
            return Ok(());
        };
        let token = cluster
            .token_for_pod(&namespace, &account, pod)
            .await
            .map_err(cannot("get this runner a token from the new key"))?;
        cluster.change_token(&token).await.map_err(cannot("connect with a token from the new key"))
    }
}

/// Searches ConfigMaps and Secrets. Only the verdict on each is kept.
pub async fn search(
    cluster: &Cluster,
    signers: &Signers,
    exclusions: &Exclusions,
    now: Timestamp,
) -> Holders {
    let mut holders = Holders::default();
    let old = signers.old();
    for collection in
        [Collection::all::<ConfigMap>(), Collection::all::<Secret>().with_fields("type!=helm.sh/release.v1")]
    {
        let kind = collection.kind().to_lowercase();
        if exclusions.has_subject(&format!("{kind}/*")) {
            continue;
        }
        let judge = |object: Value| in_object(&kind, &object, &old, signers.new_one(), exclusions, now);
        match cluster.list_as(&collection, judge).await {
            Ok((found, _)) => holders.found.extend(found.into_iter().flatten()),
            Err(cause) => holders.unsearched.push(Unsearched { kind, cause }),
        }
    }
    holders
}

fn in_object(
    kind: &str,
    object: &Value,
    old: &[Signer],
    new: Option<&Signer>,
    exclusions: &Exclusions,
    now: Timestamp,
) -> Vec<Dependant> {
    let [namespace, name] =
        ["namespace", "name"].map(|key| object["metadata"][key].as_str().unwrap_or_default());
    let subject = format!("{kind}/{namespace}/{name}");
    let labels: BTreeMap<String, String> =
        serde_json::from_value(object["metadata"]["labels"].clone()).unwrap_or_default();
    if name == ROTATION_RECORD || exclusions.has_object(&subject, namespace, &labels) {
        return Vec::new();
    }
    let is_legacy = object["type"] == LEGACY_TOKEN;
    let mut found = Vec::new();
    let mut all_text = String::new();
    for (field, value) in object["data"].as_object().into_iter().flatten() {
        let value = value.as_str().unwrap_or_default();
        let content =
            if kind == "secret" { STANDARD.decode(value).unwrap_or_default() } else { value.into() };
        // Elsewhere, a token with no `kid` is as likely to be another cluster's.
        let is_old = |token: &TokenFacts| token.depends_on(old, now) && (is_legacy || !token.kid.is_empty());
        if let Some(TokenFacts { account: (namespace, account), .. }) =
            TokenFacts::all_in(&content).into_iter().find(is_old)
        {
            let used = labels.get(LAST_USED).map_or(String::new(), |day| format!(", last used on {day}"));
            let reason = match is_legacy {
                true => format!("it is a legacy token from the old key{used}"),
                false => format!("its data.{field} holds a token of {namespace}/{account} from the old key"),
            };
            found.push(Dependant { subject: subject.clone(), reason, breaks_at: Phase::TrustNew });
        }
        all_text += &with_base64_decoded(&content);
    }
    let public_keys = [PublicKey::all_in(&all_text), PublicKey::in_pkcs1_form(&all_text)].concat();
    let holds =
        |key: &Signer| all_text.contains(&key.id()) || public_keys.iter().any(|own| own.id == *key.key_id());
    if old.iter().any(holds) && !new.is_some_and(holds) {
        found.push(Dependant {
            subject,
            reason: "it has a copy of the old public key, and not of the new one".to_owned(),
            breaks_at: Phase::Switch,
        });
    }
    found
}

pub fn on_hosts(reports: &Reports, signers: &Signers, now: Timestamp) -> Vec<Dependant> {
    let old = signers.old();
    let files =
        reports.iter().flat_map(|(node, report)| report.token_files.iter().map(move |file| (node, file)));
    let with_old_token = files.filter(|(_, (_, token))| !token.kid.is_empty() && token.depends_on(&old, now));
    let dependant = |(node, (path, TokenFacts { account: (namespace, account), .. })): (
        &String,
        &(String, TokenFacts),
    )| Dependant {
        subject: file_subject(node, path),
        reason: format!("it holds a token of {namespace}/{account} from the old key"),
        breaks_at: Phase::TrustNew,
    };
    with_old_token.map(dependant).collect()
}

/// Signs of a verifier that may have its own copy of the key. Only the user can tell that it has been updated.
pub fn verifiers(pods: &[Pod]) -> Vec<Dependant> {
    let api_servers = pods.iter().filter(|pod| pod.component() == Some(API_SERVER));
    let flags = Vec::from_iter(api_servers.map(|pod| Flags::of(&pod.arguments)));
    let own_names = Vec::from_iter(
        flags
            .iter()
            .flat_map(Flags::iter)
            .filter(|(name, _)| ["service-account-issuer", "api-audiences"].contains(name))
            .flat_map(|(_, list)| list.split(',')),
    );
    let mut found = BTreeMap::new();
    for (flag, value) in flags.iter().flat_map(Flags::iter) {
        let is_outside = flag == "service-account-issuer" && !value.contains("kubernetes.default.svc");
        if is_outside || flag == "service-account-jwks-uri" {
            found.insert(
                "issuer".to_owned(),
                format!("tokens name {value}, where a copy of the keys may be published"),
            );
        }
    }
    for pod in pods.iter().filter(|pod| !pod.is_finished) {
        let owner = pod.owner_subject().unwrap_or(pod.subject());
        let is_outside = |audience: &&String| {
            !REVIEWED_AUDIENCES.contains(&audience.as_str()) && !own_names.contains(&audience.as_str())
        };
        for audience in pod.token_audiences.iter().filter(is_outside) {
            found.insert(
                format!("audience/{audience}"),
                format!("{owner} gets tokens for it, and it may verify them by itself"),
            );
        }
        let image = pod.image.rsplit('/').next().and_then(|name| name.split([':', '@']).next());
        let names = [image, pod.owner.as_ref().map(|(_, name)| name.as_str())];
        if names.into_iter().flatten().any(|name| VAULTS.contains(&name)) {
            found.insert(owner, "Vault may have the key in pem_keys or jwt_validation_pubkeys, and a token in token_reviewer_jwt".to_owned());
        }
    }
    let dependant =
        |(name, reason)| Dependant { subject: format!("{VERIFIER}{name}"), reason, breaks_at: Phase::Switch };
    found.into_iter().map(dependant).collect()
}

#[cfg(test)]
mod tests {
    use keelwatch_x509::{KeyType, PrivateKey};
    use serde_json::json;

    use super::*;
    use crate::tokens::unsigned_token;

    fn key() -> Signer {
        Signer::Key(PrivateKey::generate(KeyType::Ecdsa(256)).unwrap().public_key().unwrap())
    }

    #[test]
    fn tokens_and_copies_of_the_old_key_are_found_until_they_are_replaced() {
        let [old, new] = [key(), key()];
        let token = |kid: &str| unsigned_token(kid, json!({"sub": "system:serviceaccount:ci:deployer"}));
        let jwks = |keys: &[&Signer]| {
            json!({"keys": Vec::from_iter(keys.iter().map(|key| json!({"kid": key.id()})))}).to_string()
        };
        for (secret_type, content, expected) in [
            (LEGACY_TOKEN, token(&old.id()), Some(Phase::TrustNew)),
            (LEGACY_TOKEN, token(""), Some(Phase::TrustNew)),
            (LEGACY_TOKEN, token(&new.id()), None),
            ("Opaque", json!({"bearerToken": token(&old.id())}).to_string(), Some(Phase::TrustNew)),
            ("Opaque", token("another-cluster"), None),
            ("Opaque", jwks(&[&old]), Some(Phase::Switch)),
            ("Opaque", jwks(&[&old, &new]), None),
            ("Opaque", format!("jwks: {}", STANDARD.encode(jwks(&[&old, &old, &old]))), Some(Phase::Switch)),
            (
                "kubernetes.io/dockerconfigjson",
                json!({"auths": {"r": {"auth": STANDARD.encode(format!("sa:{}", token(&old.id())))}}})
                    .to_string(),
                Some(Phase::TrustNew),
            ),
            ("Opaque", json!({"pem_keys": [old.to_pem()]}).to_string(), Some(Phase::Switch)),
            ("Opaque", old.to_pem() + &new.to_pem(), None),
        ] {
            let secret = json!({"metadata": {"namespace": "a", "name": "b"}, "type": secret_type, "data": {"x": STANDARD.encode(&content)}});
            let found = in_object(
                "secret",
                &secret,
                std::slice::from_ref(&old),
                Some(&new),
                &Exclusions::default(),
                Timestamp::now(),
            );
            assert_eq!(
                Vec::from_iter(found.iter().map(|it| it.breaks_at)),
                Vec::from_iter(expected),
                "{content}"
            );
            assert!(found.iter().all(|it| !it.reason.contains("eyJ")));
        }
    }

    #[test]
    fn only_the_record_and_what_was_excluded_may_keep_an_old_token() {
        let old = [key()];
        let token = unsigned_token(&old[0].id(), json!({"sub": "system:serviceaccount:ci:deployer"}));
        let exclusions = Exclusions { namespaces: vec!["excluded".to_owned()], ..Exclusions::default() };
        for (namespace, name, expected) in [("ci", "a", 1), ("excluded", "a", 0), ("ci", ROTATION_RECORD, 0)]
        {
            let object = json!({"metadata": {"namespace": namespace, "name": name}, "data": {"x": token}});
            let found = in_object("configmap", &object, &old, None, &exclusions, Timestamp::now());
            assert_eq!(found.len(), expected, "{namespace}/{name}");
        }
    }

    #[test]
    fn an_outside_issuer_an_outside_audience_and_vault_are_verifiers_and_a_plain_cluster_has_none() {
        let api_server = |issuer: &str| Pod {
            static_uid: Some(String::new()),
            labels: [("component".to_owned(), API_SERVER.to_owned())].into(),
            arguments: vec![format!("--service-account-issuer={issuer}")],
            ..Pod::default()
        };
        let asking_for =
            |audience: &str| Pod { token_audiences: vec![audience.to_owned()], ..Pod::default() };
        let subjects = |pods: &[Pod]| Vec::from_iter(verifiers(pods).into_iter().map(|it| it.subject));
        let usual = "https://kubernetes.default.svc.cluster.local";
        assert!(
            subjects(&[api_server(usual), asking_for(""), asking_for(usual), asking_for("istio-ca")])
                .is_empty()
        );
        let published =
            Pod { arguments: vec!["--service-account-jwks-uri=https://a".to_owned()], ..api_server(usual) };
        assert_eq!(subjects(&[published]), ["verifier/issuer"]);
        let vault = Pod {
            namespace: "a".to_owned(),
            name: "b".to_owned(),
            image: "hashicorp/vault:1.20".to_owned(),
            ..Pod::default()
        };
        assert_eq!(
            subjects(&[api_server("https://oidc.example.com"), asking_for("sts.amazonaws.com"), vault]),
            ["verifier/audience/sts.amazonaws.com", "verifier/issuer", "verifier/pod/a/b"]
        );
    }
}
