//! Switches the issuer: through cert-manager, or by writing its Secret.

use std::time::Duration;

use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Event, Secret};
use keelwatch_kube::Collection;
use keelwatch_results::{rotation::ROTATION_RECORD, text::time};
use keelwatch_rotation_driver::{Error, Wait, cannot};
use keelwatch_x509::{Certificate, Material, issue::Authority};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::{
    MeshAnchorActions,
    actions::{Run, pause},
    install::{ISSUER, Issuer, Owner, Signer},
    keys,
    proxies::is_identity,
    runbook::{Anchors, LEAST_LIFE},
};

/// A kubelet updates a mounted Secret within about this long.
const RELOAD_TIME: Duration = Duration::from_secs(120);

/// cert-manager renews an issuer at least this long before it expires.
const RENEWAL_TIME: SignedDuration = SignedDuration::from_mins(5);

impl MeshAnchorActions {
    pub(crate) async fn switch_issuer(&self, run: &Run<'_>) -> Result<(), Error> {
        let anchors = run.credentials()?;
        if anchors.switched.is_some() && self.is_switch_in_place(run).await? {
            return Ok(());
        }
        let was_new = self.is_issuer_new(run).await?;
        run.update(|record| record.credentials.begin_switch(was_new, run.now())).await?;
        let signer = self.install().signer().await?;
        self.place_anchor(run, &anchors, &signer).await?;
        match signer.certificate {
            Some(_) => self.renew_through_cert_manager(run).await?,
            None if was_new => {}
            None => self.write_issuer(run, &anchors, self.install().issuer().await?).await?,
        }
        if let Some(began) = run.credentials()?.switch_began.filter(|_| !anchors.was_down) {
            self.wait_for_identity_to_accept(run, began).await?;
        }
        let now = self.api_servers_time(run).await?;
        run.update(|record| {
            (record.credentials.switched, record.credentials.switch_began) = (Some(now), None)
        })
        .await
    }

    /// The issuer is new, cert-manager's next renewal would not bring an old one back, and the anchor's key is in place.
    pub(crate) async fn is_switch_in_place(&self, run: &Run<'_>) -> Result<bool, Error> {
        let anchors = run.credentials()?;
        let signer = self.install().signer().await?;
        Ok(self.is_issuer_new(run).await?
            && !signer.signs_under(&anchors.dropped())
            && !lacks_anchor_key(&signer, &anchors))
    }

    pub(crate) async fn require_usable_issuer(&self, run: &Run<'_>) -> Result<(), Error> {
        let Issuer { chain, entries: [_, (_, key)], .. } = self.install().issuer().await?;
        let is_renewed = self.install().signer().await?.certificate.is_some();
        let least_life = if is_renewed || run.request.rollback { RENEWAL_TIME } else { LEAST_LIFE };
        match issuer_trouble(&chain[0], &key, run.now() + least_life) {
            Some(trouble) => {
                Err(Error::Failed(format!("the issuer in the Secret {ISSUER} {trouble}: replace it")))
            }
            None => Ok(()),
        }
    }

    pub(crate) async fn is_issuer_new(&self, run: &Run<'_>) -> Result<bool, Error> {
        Ok(run.credentials()?.is_new_issuer(&self.install().issuer().await?.chain, run.now()))
    }

    /// cert-manager signs with this Secret. Without cert-manager, it keeps a generated anchor's only key.
    async fn place_anchor(&self, run: &Run<'_>, anchors: &Anchors, signer: &Signer) -> Result<(), Error> {
        let to = &anchors.to;
        let is_there = signer.authority.as_ref().is_some_and(|it| *it.certificate() == to.anchor);
        let is_wanted = signer.certificate.is_some() || signer.exists || to.is_generated;
        if is_there || !is_wanted || anchors.issuer_only {
            return Ok(());
        }
        match (&signer.secret, &signer.owner) {
            (Some((namespace, name)), None) if to.has_anchor_key => {
                let [certificate, key] = keys::expose_pair(&anchor_key(run, anchors).await?);
                let entries = [("ca.crt", certificate.clone()), ("tls.crt", certificate), ("tls.key", key)];
                self.write_secret((namespace, name), &entries).await
            }
            (Some((namespace, name)), Some(owner)) if to.has_anchor_key => {
                let message = format!(
                    "{} owns the Secret {namespace}/{name}, and would undo a direct change. In its source, set `tls.crt` and \
                     `tls.key` to the certificate and the key from `{}`. Then run the same command again",
                    owner.name(),
                    show_entry(run, &to.anchor_entry())
                );
                pause(run, message, None).await
            }
            _ if signer.certificate.is_none() => Ok(()),
            _ => self.require_cert_manager_to_use_new_anchor(run, signer).await,
        }
    }

    async fn write_issuer(&self, run: &Run<'_>, anchors: &Anchors, present: Issuer) -> Result<(), Error> {
        let names = anchors.to.issuer_entries();
        // A rollback may come after the old issuer has expired.
        match &anchors.to.issuer {
            Some(stored) if stored.is_valid_at(run.now()) => {}
            _ if anchors.to.has_anchor_key => {
                let made = keys::new_issuer(&anchor_key(run, anchors).await?, &present.chain[0], run.now())?;
                for (name, content) in names.iter().zip(keys::expose_pair(&made)) {
                    run.store.store_key(name, &content).await?;
                }
                run.update(|record| record.credentials.to.issuer = Some(made.certificate().clone())).await?;
            }
            _ => return pause(run, have_it_signed(anchors), None).await,
        }
        if let Some(owner) = &present.owner {
            return pause(run, instruction(owner, names.map(|name| show_entry(run, &name))), None).await;
        }
        let (certificate, key) = (run.store.key(&names[0]).await?, run.store.key(&names[1]).await?);
        let [(certificate_name, _), (key_name, _)] = present.entries;
        let mut entries = vec![(certificate_name, certificate), (key_name, key)];
        if certificate_name == "crt.pem" {
            let text = |at: usize| String::from_utf8_lossy(&entries[at].1).into_owned();
            self.update_cli_values(&[
                ("identity.issuer.tls.crtPEM", text(0)),
                ("identity.issuer.tls.keyPEM", text(1)),
            ])
            .await?;
        } else {
            entries.push(("ca.crt", anchors.to.anchor.to_pem().into_bytes()));
        }
        self.write_secret((&self.options.linkerd_namespace, ISSUER), &entries).await
    }

    /// An identity service that says nothing has missed the change. It is restarted next, so that is no failure.
    async fn wait_for_identity_to_accept(&self, run: &Run<'_>, began: Timestamp) -> Result<(), Error> {
        let started = tokio::time::Instant::now();
        let latest = async |reason: &str| {
            let events = Collection::namespaced::<Event>(&self.options.linkerd_namespace)
                .with_fields(&format!("reason={reason}"));
            let time = |event: Value| {
                Some((
                    event["lastTimestamp"].as_str()?.parse::<Timestamp>().ok()?,
                    event["message"].to_string(),
                ))
            };
            let all = self.install().list(&events).await?.into_iter().filter_map(time);
            Ok::<_, Error>(all.filter(|(time, _)| time.as_second() >= began.as_second()).max())
        };
        // A pod that started after a refusal has loaded the issuer itself.
        let pods = self.snapshot(Some(&self.options.linkerd_namespace)).await?.pods;
        let oldest =
            pods.iter().filter(|pod| is_identity(pod) && !pod.is_finished).map(|pod| pod.created).min();
        let refusal = async || {
            Ok::<_, Error>(
                latest("IssuerUpdateSkipped").await?.filter(|(at, _)| oldest.is_none_or(|it| it <= *at)),
            )
        };
        let look = async || match (latest("IssuerUpdated").await?, refusal().await?) {
            (updated, Some((at, cause))) if updated.as_ref().is_none_or(|(updated, _)| *updated < at) => {
                Err(Error::Failed(format!("the identity service refuses the new issuer: {cause}")))
            }
            (None, _) if started.elapsed() < RELOAD_TIME => {
                Ok(Wait::Waiting("the identity service has not loaded the issuer".to_owned()))
            }
            (None, _) => {
                tracing::warn!("There is no IssuerUpdated event, so the identity service missed the change");
                Ok(Wait::Ready(()))
            }
            _ => Ok(Wait::Ready(())),
        };
        run.wait_for(RELOAD_TIME * 2, look).await
    }

    /// Keeps the Secret's other entries. One that is missing is created as a TLS Secret.
    pub(crate) async fn write_secret(
        &self,
        (namespace, name): (&str, &str),
        entries: &[(&str, Vec<u8>)],
    ) -> Result<(), Error> {
        let data = Value::from_iter(entries.iter().map(|(key, content)| (*key, STANDARD.encode(content))));
        let secrets = Collection::namespaced::<Secret>(namespace);
        let mut written =
            self.cluster.patch::<IgnoredAny>(&secrets.object(name), &json!({"data": data})).await;
        if written.as_ref().is_err_and(|error| error.is_status(404)) {
            let secret = json!({"apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/tls", "metadata": {"name": name}, "data": data});
            written = self.cluster.create_new(&secrets, &secret).await;
        }
        written.map(drop).map_err(cannot(format!("write the Secret {namespace}/{name}")))
    }
}

/// cert-manager cannot renew the issuer without it, and a generated anchor's key would be lost with the rotation's Secret.
fn lacks_anchor_key(signer: &Signer, anchors: &Anchors) -> bool {
    let to = &anchors.to;
    let is_needed =
        to.has_anchor_key && !anchors.issuer_only && (to.is_generated || signer.certificate.is_some());
    is_needed
        && signer.secret.is_some()
        && signer.authority.as_ref().is_none_or(|it| *it.certificate() != to.anchor)
}

pub fn issuer_trouble(issuer: &Certificate, key: &[u8], needed_until: Timestamp) -> Option<String> {
    if !Material::read(key).keys.iter().any(|key| key.id == issuer.key_id) {
        return Some("does not match the key that is stored with it".to_owned());
    }
    (issuer.not_after < needed_until).then(|| format!("expires at {}", time(issuer.not_after)))
}

async fn anchor_key(run: &Run<'_>, anchors: &Anchors) -> Result<Authority, Error> {
    Authority::read(&run.store.key(&anchors.to.anchor_entry()).await?).map_err(Error::Failed)
}

/// A command that prints an entry of the rotation's Secret. keelwatch itself never prints a key.
fn show_entry(run: &Run<'_>, name: &str) -> String {
    format!(
        "kubectl -n {} get secret {ROTATION_RECORD} -o 'jsonpath={{.data.{}}}' | base64 -d",
        run.store.namespace(),
        name.replace('.', "\\.")
    )
}

fn instruction(owner: &Owner, [certificate, key]: [String; 2]) -> String {
    format!(
        "{} owns the Secret {ISSUER}, and would undo a direct change. Set the chart's `identity.issuer.tls.crtPEM` to the output \
         of `{certificate}`, and `identity.issuer.tls.keyPEM` to that of `{key}`. Sync it, then run the same command again",
        owner.name()
    )
}

fn have_it_signed(anchors: &Anchors) -> String {
    format!(
        "keelwatch cannot sign an issuer here. Have {} sign a new one, put it in the Secret {ISSUER} by your usual means, and run \
         the same command again",
        anchors.to.anchor.label()
    )
}
