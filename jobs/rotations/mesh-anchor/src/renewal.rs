//! Has cert-manager renew the issuer.

use std::time::Duration;

use jiff::Timestamp;
use keelwatch_rotation_driver::{Error, Wait, cannot};
use keelwatch_x509::Certificate;
use serde_json::{Value, json};

use crate::{
    MeshAnchorActions,
    actions::{Run, pause},
    install::{ISSUER, Signer, cert_manager},
    runbook::Anchors,
};

const RENEWAL_TIME: Duration = Duration::from_secs(180);

impl MeshAnchorActions {
    /// An issuance that was under way may still use the old anchor, so it asks again until the issuer is new.
    pub(crate) async fn renew_through_cert_manager(&self, run: &Run<'_>) -> Result<(), Error> {
        let anchors = run.credentials()?;
        self.renew_until(run, &|chain| anchors.is_new_issuer(chain, run.now())).await
    }

    /// For a signer that keelwatch cannot change, such as Vault. Only a renewal shows which anchor it signs with: a new
    /// issuer that was put in place by hand would be gone at the next one.
    pub(crate) async fn require_cert_manager_to_use_new_anchor(
        &self,
        run: &Run<'_>,
        signer: &Signer,
    ) -> Result<(), Error> {
        let anchors = run.credentials()?;
        if !signer.signs_under(&anchors.dropped()) {
            let before = self.install().issuer().await?.chain;
            self.renew_until(run, &|chain| chain != before).await?;
            if self.is_issuer_new(run).await? {
                return Ok(());
            }
        }
        pause(run, change_the_signer(&anchors), None).await
    }

    async fn renew_until(
        &self,
        run: &Run<'_>,
        is_done: &dyn Fn(&[Certificate]) -> bool,
    ) -> Result<(), Error> {
        let look = async || {
            let certificate = self.install().signer().await?.certificate.unwrap_or_default();
            let conditions = certificate["status"]["conditions"].as_array().cloned().unwrap_or_default();
            let issuing = conditions.iter().find(|it| it["type"] == "Issuing" && it["status"] == "True");
            if issuing.is_none() && is_done(&self.install().issuer().await?.chain) {
                return Ok(Wait::Ready(()));
            } else if issuing.is_none() {
                self.ask_for_renewal(&certificate, conditions, run.now()).await?;
            }
            Ok(Wait::Waiting(
                "cert-manager has not renewed the issuer: see `kubectl describe certificate`".to_owned(),
            ))
        };
        run.wait_for(RENEWAL_TIME, look).await
    }

    /// Does what `cmctl renew` does.
    async fn ask_for_renewal(
        &self,
        certificate: &Value,
        mut conditions: Vec<Value>,
        now: Timestamp,
    ) -> Result<(), Error> {
        let metadata = &certificate["metadata"];
        conditions.retain(|condition| condition["type"] != "Issuing");
        conditions.push(json!({
            "type": "Issuing", "status": "True", "reason": "ManuallyTriggered", "message": "keelwatch is rotating the mesh's identity",
            "lastTransitionTime": now.strftime("%Y-%m-%dT%H:%M:%SZ").to_string(), "observedGeneration": metadata["generation"],
        }));
        let mut asked = certificate.clone();
        asked["status"]["conditions"] = conditions.into();
        let all = cert_manager("Certificate", Some(&self.options.linkerd_namespace));
        let status = all.object(metadata["name"].as_str().unwrap_or_default()).subresource("status");
        match self.cluster.replace(&status, &asked).await {
            Err(conflict) if conflict.is_status(409) => Ok(()),
            replaced => replaced.map_err(cannot("ask cert-manager to renew the issuer")),
        }
    }
}

fn change_the_signer(anchors: &Anchors) -> String {
    format!(
        "cert-manager does not sign {ISSUER} under {} yet, and keelwatch cannot change that here. Give the Certificate an issuer \
         that does, and run the same command again",
        anchors.to.anchor.label()
    )
}
