//! The checks of `linkerd check` on the trust anchors and the issuer, and the cert-manager objects behind the issuer.

use jiff::{SignedDuration, Timestamp};
use keelwatch_input::manifests::{placeholder, secret_entry, secret_placeholder};
use keelwatch_manifests::placeholder_remedy;
use keelwatch_node_files::Entry;
use keelwatch_results::{Finding, Severity, Skipped, text::time};
use keelwatch_workloads::data_changed;
use keelwatch_x509::{Bundle, Certificate, KeyType};
use serde_json::Value;

use crate::{
    Options,
    config::Config,
    objects::{ISSUER, ObjectLocation, Objects, TRUST_ROOTS, items, text},
};

const CODE: &str = "mesh.identity";
const WARN_WITHIN: SignedDuration = SignedDuration::from_hours(60 * 24);
const RENEWAL_GRACE: SignedDuration = SignedDuration::from_mins(15);
const ECDSA_SHA256: &str = "1.2.840.10045.4.3.2";
const RSA_SHA256: &str = "1.2.840.113549.1.1.11";
const SECRET_CAVEAT: &str = "This is the Secret's content, and the identity service may have loaded another";

#[derive(Default)]
pub struct MeshIdentity {
    pub anchors: Option<Bundle>,
    /// When the bundle was last written, if its ConfigMap says.
    pub anchors_changed: Option<Timestamp>,
    /// The issuer's certificate and its chain. It is empty if the issuer was not read.
    pub issuer: Vec<Certificate>,
    pub skipped: Vec<Skipped>,
}

type IdentityProblem = (Severity, String);

impl MeshIdentity {
    /// Whether a proxy with these anchors would reject the certificates of other proxies.
    pub fn is_cut_off(&self, own: &Bundle) -> bool {
        match (self.issuer.split_first(), &self.anchors) {
            (Some((issuer, chain)), _) => !own.verifies(issuer, chain),
            (None, anchors) => anchors.as_ref().is_some_and(|anchors| !own.overlaps(anchors)),
        }
    }
}

pub fn judge(
    objects: &Objects,
    config: &Config,
    options: &Options,
    now: Timestamp,
    findings: &mut Vec<Finding>,
) -> MeshIdentity {
    let home = &options.linkerd_namespace;
    let at = options.at.unwrap_or(now);
    let mut identity = MeshIdentity::default();
    let mut report = |place: &ObjectLocation, faults: Vec<IdentityProblem>, remedy: &str| {
        findings.extend(
            faults.into_iter().map(|(severity, message)| place.finding(CODE, severity, message, remedy)),
        );
    };
    let absent = |subject: String| {
        (
            objects.is_live && objects.measured.contains(&subject),
            ObjectLocation { subject, ..ObjectLocation::default() },
        )
    };

    let (is_missing, place) = absent(format!("configmap/{home}/{TRUST_ROOTS}"));
    let remedy = "Run `keelwatch rotate plan mesh-anchor`, then `keelwatch rotate run mesh-anchor --id NAME`. For a \
         new mesh, create an anchor with `keelwatch mesh init`.";
    let roots = objects
        .control
        .get(&place.subject)
        .map(|(roots, place)| (text(&roots["data"]["ca-bundle.crt"]), place));
    match roots.as_ref().map(|(pem, place)| (Bundle::read(pem.as_bytes()), *place)) {
        Some((_, place))
            if let Some(why) =
                roots.as_ref().and_then(|(pem, _)| placeholder(pem)).filter(|_| !objects.is_live) =>
        {
            identity.skipped.push(place.skipped("ConfigMap", why, placeholder_remedy(why)));
        }
        Some((Ok(anchors), place)) => {
            report(place, anchors.iter().flat_map(|anchor| anchor_faults(anchor, at)).collect(), remedy);
            identity.anchors = Some(anchors);
            let metadata = objects.control.get(&place.subject).map(|(roots, _)| roots["metadata"].clone());
            identity.anchors_changed =
                metadata.and_then(|it| data_changed(&serde_json::from_value(it).ok()?));
        }
        Some((Err(cause), place)) => report(
            place,
            vec![(Severity::Fail, format!("There is no usable trust anchor in ca-bundle.crt: {cause}"))],
            remedy,
        ),
        None if is_missing => report(
            &place,
            vec![(Severity::Fail, "Linkerd is installed, but its trust anchors are missing".to_owned())],
            remedy,
        ),
        None => {}
    }

    let is_the_issuers = |(subject, (object, _)): &(&String, &(Value, ObjectLocation))| {
        subject.starts_with(&format!("certificate/{home}/")) && object["spec"]["secretName"] == ISSUER
    };
    let managed = objects.control.iter().find(is_the_issuers).map(|(_, found)| found);
    if let Some((certificate, place)) = managed {
        let remedy = "Set `isCA: true` and `privateKey: {algorithm: ECDSA, rotationPolicy: Always}` in the \
             Certificate's spec. Run `kubectl describe` on the Certificate and on its issuer.";
        report(place, cert_manager_faults(certificate, objects, home), remedy);
    }

    let (is_missing, place) = absent(format!("secret/{home}/{ISSUER}"));
    let remedy = "Run `keelwatch rotate run mesh-anchor --issuer-only --id NAME`. If the anchor has expired too, or nobody \
         has its key, leave out `--issuer-only`.";
    match objects.control.get(&place.subject) {
        Some((secret, place)) if let Some(why) = unresolved(secret).filter(|_| !objects.is_live) => {
            identity.skipped.push(place.skipped("Secret", why, placeholder_remedy(why)));
        }
        Some((secret, place)) => {
            let renewal = managed
                .map(|(certificate, _)| certificate)
                .or(secret["metadata"]["annotations"].get("cert-manager.io/certificate-name"));
            let faults = read_issuer(secret, config).map(|issuer| {
                identity.issuer = issuer;
                issuer_faults(&identity, renewal, [at, now])
            });
            let faults = faults.unwrap_or_else(|cause| {
                vec![(Severity::Fail, format!("The issuer cannot be used: {cause}"))]
            });
            let faults: Vec<_> = faults
                .into_iter()
                .map(|(severity, fault)| (severity, format!("{fault}. {SECRET_CAVEAT}")))
                .collect();
            report(place, faults, remedy);
        }
        None if is_missing => report(
            &place,
            vec![(Severity::Fail, "Linkerd is installed, but its issuer is missing".to_owned())],
            remedy,
        ),
        // With no Linkerd, there is no issuer to read.
        None if objects.is_live && !objects.control.is_empty() => {
            let remedy =
                "To check the issuer, allow `get` on that Secret: set `mesh.readIssuer: true` in the chart.";
            identity.skipped.push(place.skipped("Secret", "it may not be read", remedy));
            report(
                &place,
                vec![(
                    Severity::Info,
                    "The issuer was not checked, since its Secret could not be read".to_owned(),
                )],
                remedy,
            );
        }
        None => {}
    }
    identity
}

fn unresolved(issuer: &Value) -> Option<&'static str> {
    ["tls.crt", "tls.key", "crt.pem", "key.pem"].iter().find_map(|key| secret_placeholder(issuer, key))
}

fn anchor_faults(anchor: &Certificate, at: Timestamp) -> Vec<IdentityProblem> {
    let is_allowed = matches!(
        (anchor.key_type, anchor.signature_oid.as_str()),
        (KeyType::Ecdsa(256), ECDSA_SHA256) | (KeyType::Rsa(2048 | 4096), RSA_SHA256)
    );
    let algorithm = (!is_allowed).then(|| {
        (
            Severity::Fail,
            format!(
                "is {}, and must be ECDSA P-256, or RSA of 2048 or 4096 bits, signed with SHA-256",
                anchor.key_type
            ),
        )
    });
    let faults = validity(anchor, at).or(expires_soon(anchor, at)).into_iter().chain(algorithm);
    faults
        .map(|(severity, fault)| (severity, format!("The trust anchor {} {fault}", anchor.label())))
        .collect()
}

/// Returns the issuer's certificate first, then its chain.
fn read_issuer(secret: &Value, config: &Config) -> Result<Vec<Certificate>, String> {
    let is_kubernetes_tls = config
        .issuer_scheme
        .as_ref()
        .map_or(secret_entry(secret, "tls.crt").is_some(), |scheme| scheme == "kubernetes.io/tls");
    let [certificate, key] = if is_kubernetes_tls { ["tls.crt", "tls.key"] } else { ["crt.pem", "key.pem"] };
    let content = secret_entry(secret, certificate)
        .ok_or(format!("it has no {certificate}, which Linkerd's identity.issuer.scheme needs"))?;
    let entry = Entry::of("", content).with_key(secret_entry(secret, key));
    match (entry.problem, entry.certificates.first()) {
        (Some(problem), _) => Err(problem),
        (None, Some(own)) if entry.key.as_ref().is_none_or(|key| *key == own.key_id) => {
            Ok(entry.certificates)
        }
        (None, _) => Err(format!("{key} is not the key of the first certificate in {certificate}")),
    }
}

/// `renewal` is the issuer's cert-manager Certificate, or any other evidence that cert-manager renews it.
fn issuer_faults(
    identity: &MeshIdentity,
    renewal: Option<&Value>,
    [at, now]: [Timestamp; 2],
) -> Vec<IdentityProblem> {
    let Some((issuer, chain)) = identity.issuer.split_first() else { return Vec::new() };
    let dates = match renewal {
        None => validity(issuer, at).or(expires_soon(issuer, at)),
        Some(certificate) => validity(issuer, now).or_else(|| {
            let due = issuer.cert_manager_renewal(text(&certificate["status"]["renewalTime"]).parse().ok());
            (now.duration_since(due) > RENEWAL_GRACE).then(|| {
                (
                    Severity::Warn,
                    format!(
                        "expires on {}, and cert-manager should have renewed it on {}",
                        time(issuer.not_after),
                        time(due)
                    ),
                )
            })
        }),
    };
    let is_allowed = issuer.key_type == KeyType::Ecdsa(256)
        && [ECDSA_SHA256, RSA_SHA256].contains(&issuer.signature_oid.as_str());
    let others = [
        (!is_allowed, format!("is {}, and must be ECDSA P-256, signed with SHA-256", issuer.key_type)),
        (!issuer.may_sign, "is not a CA".to_owned()),
        (
            identity.anchors.as_ref().is_some_and(|anchors| !anchors.verifies(issuer, chain)),
            "is not signed by any trust anchor".to_owned(),
        ),
        (
            identity
                .anchors
                .as_ref()
                .is_some_and(|it| it.verifies(issuer, chain) && !it.lets_issue(issuer, chain)),
            "is under a CA whose pathlen allows no further CA, so no proxy's certificate can be verified"
                .to_owned(),
        ),
    ];
    let faults = dates
        .into_iter()
        .chain(others.into_iter().filter(|(applies, _)| *applies).map(|(_, fault)| (Severity::Fail, fault)));
    faults.map(|(severity, fault)| (severity, format!("The issuer {} {fault}", issuer.label()))).collect()
}

fn cert_manager_faults(certificate: &Value, objects: &Objects, home: &str) -> Vec<IdentityProblem> {
    let spec = &certificate["spec"];
    let reference = &certificate["spec"]["issuerRef"];
    let kind = reference["kind"].as_str().unwrap_or("Issuer").to_lowercase();
    let signer = format!(
        "{kind}/{}{}",
        if kind == "issuer" { format!("{home}/") } else { String::new() },
        text(&reference["name"])
    );
    let is_unready = |object: &Value| {
        items(&object["status"]["conditions"])
            .any(|condition| condition["type"] == "Ready" && condition["status"] == "False")
    };
    let is_key_allowed = spec["privateKey"]["algorithm"] == "ECDSA"
        && spec["privateKey"]["size"].as_u64().is_none_or(|bits| bits == 256);
    let is_listed = objects.measured.contains(&format!("{kind}/*"));
    let faults = [
        (spec["isCA"] != true, Severity::Fail, "The issuer's Certificate does not have isCA".to_owned()),
        (
            !is_key_allowed,
            Severity::Fail,
            "The issuer's Certificate does not ask for an ECDSA P-256 key".to_owned(),
        ),
        (
            spec["privateKey"]["rotationPolicy"] == "Never",
            Severity::Warn,
            "The issuer's Certificate never rotates its private key".to_owned(),
        ),
        (is_unready(certificate), Severity::Warn, "The issuer's Certificate is not Ready".to_owned()),
        (
            objects.control.get(&signer).map_or(is_listed, |(signer, _)| is_unready(signer)),
            Severity::Fail,
            format!("{signer} is missing or not Ready, so the issuer cannot be renewed"),
        ),
    ];
    faults
        .into_iter()
        .filter(|(applies, ..)| *applies)
        .map(|(_, severity, fault)| (severity, fault))
        .collect()
}

fn validity(own: &Certificate, at: Timestamp) -> Option<IdentityProblem> {
    let fault = if at < own.not_before {
        format!("is not valid before {}", time(own.not_before))
    } else {
        format!("expired on {}", time(own.not_after))
    };
    (!own.is_valid_at(at)).then_some((Severity::Fail, fault))
}

fn expires_soon(own: &Certificate, at: Timestamp) -> Option<IdentityProblem> {
    (own.not_after.duration_since(at) < WARN_WITHIN)
        .then(|| (Severity::Warn, format!("expires within 60 days, on {}", time(own.not_after))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_anchor_or_an_issuer_that_was_looked_for_and_is_missing_is_a_failure() {
        let defaults = crate::MeshSettings::default().options(&Default::default());
        let options = Options { linkerd_namespace: "linkerd".to_owned(), ..defaults };
        for subject in
            ["configmap/linkerd/linkerd-identity-trust-roots", "secret/linkerd/linkerd-identity-issuer"]
        {
            let mut objects = Objects { is_live: true, ..Objects::default() };
            objects.measured.extend([subject.to_owned()]);
            let mut findings = Vec::new();
            judge(&objects, &Config::of(&Value::Null, &options), &options, Timestamp::now(), &mut findings);
            let found = Vec::from_iter(findings.iter().map(|it| (it.severity, it.subject.as_str())));
            assert_eq!(found, [(Severity::Fail, subject)]);
        }
    }
}
