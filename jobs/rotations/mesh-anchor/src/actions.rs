//! Carries out each check and change of the runbook.

use jiff::Timestamp;
use keelwatch_kube::Cluster;
use keelwatch_results::text::some_of;
use keelwatch_rotation_driver::{
    Actions, Decision, Error, Record, Rotation, RotationStore, cannot, status::listed,
};
use keelwatch_workloads::Blocker;
use keelwatch_x509::Bundle;

use crate::{
    MeshAnchor, MeshStage, Options,
    install::Install,
    preflight,
    runbook::{Anchors, Change, Check, Side},
};

const PAUSED: &str = "Paused. ";

pub type Run<'a> = Rotation<'a, MeshAnchor>;

pub struct MeshAnchorActions {
    pub(crate) cluster: Cluster,
    pub(crate) options: Options,
}

impl Actions<MeshAnchor> for MeshAnchorActions {
    async fn validate(&self, run: &Run<'_>, decision: &Decision) -> Result<(), Error> {
        let refuse = |reason: &str| Err(Error::Refused(reason.to_owned()));
        match decision {
            _ if run.request.only_host.is_some() => {
                refuse("--host is not for mesh-anchor, which changes no host")
            }
            Decision::Begin => self.at_the_start(run.store, run.now()).await.map(drop),
            Decision::Resume
                if !run.request.rollback && run.credentials()?.issuer_only != self.options.issuer_only =>
            {
                refuse("--issuer-only must be as it was when this rotation began")
            }
            _ => Ok(()),
        }
    }

    async fn resume(&self, run: &Run<'_>) -> Result<(), Error> {
        run.amend(|record| {
            record.notes.retain(|note| !note.starts_with(PAUSED));
            record.credentials.awaited_bundle = None;
        })
    }

    async fn check(&self, run: &Run<'_>, check: Check) -> Result<(), Error> {
        match check {
            Check::Passed(stage) => {
                self.require_bundle_of(run, stage).await?;
                self.require_no_proxy_behind(run, stage).await
            }
            Check::ControlPlaneIsReady => self.require_control_plane_ready(run).await,
            Check::IssuerIsNew if self.is_switch_in_place(run).await? => {
                self.require_usable_issuer(run).await
            }
            Check::IssuerIsNew => {
                send_back(
                    run,
                    MeshStage::UpdateIssuer,
                    "the issuer, or the Secret that signs it, is not of the new anchor",
                )
                .await
            }
            Check::LinkedClustersAreReady(stage) => self.require_linked_clusters(run, stage).await,
        }
    }

    async fn change(&self, run: &Run<'_>, change: Change, target: &str) -> Result<(), Error> {
        if let Change::PassPreflightAndRecord = change {
            return self.start(run).await;
        }
        let anchors = run.credentials()?;
        match change {
            Change::StoreKeys => self.store_keys(run).await,
            Change::PublishBothAnchors => self.publish_both(run).await,
            Change::DropOldAnchor => {
                self.publish(run, &Bundle::from(&anchors.to.anchor), &anchors.dropped()).await
            }
            Change::SwitchIssuerIfMeshIsDown if !anchors.was_down => Ok(()),
            Change::SwitchIssuer | Change::SwitchIssuerIfMeshIsDown => self.switch_issuer(run).await,
            Change::RestartIdentity => self.restart_identity(run, current_stage(run)?).await,
            Change::Restart => self.restart(run, current_stage(run)?, target).await,
            Change::UpdateCopiesOfBundle => self.update_copies_of_bundle(run).await,
            Change::PassPreflightAndRecord => Ok(()),
        }
    }

    async fn workloads(&self, run: &Run<'_>) -> Result<Vec<String>, Error> {
        self.workloads_behind(run, current_stage(run)?).await
    }

    async fn last_hosts(&self) -> Vec<String> {
        Vec::new()
    }
}

impl MeshAnchorActions {
    pub fn new(cluster: &Cluster, options: Options) -> Self {
        Self { cluster: cluster.clone(), options }
    }

    pub(crate) fn install(&self) -> Install<'_> {
        Install { cluster: &self.cluster, namespace: &self.options.linkerd_namespace }
    }

    /// It is in whole seconds, as a pod's creation time is.
    pub(crate) async fn api_servers_time(&self, run: &Run<'_>) -> Result<Timestamp, Error> {
        Ok(self.cluster.date().await.map_err(cannot("read the API server's clock"))?.unwrap_or(run.now()))
    }

    /// Returns what the record starts with, or refuses the rotation. It changes nothing.
    pub(crate) async fn at_the_start(&self, store: &RotationStore, now: Timestamp) -> Result<Anchors, Error> {
        let install = self.install();
        let (roots, issuer, signer) =
            (install.trust_roots().await?, install.issuer().await?, install.signer().await?);
        let issuer_only = self.options.issuer_only;
        let anchor = preflight::anchor_in_use(&roots.anchors, &issuer.chain).map_err(Error::Refused)?;
        preflight::signer_obstacle(&signer, issuer_only).map_or(Ok(()), |it| Err(Error::Refused(it)))?;
        let key = signer.authority.as_ref().filter(|it| *it.certificate() == anchor);
        self.anchor_to_use(store, &anchor, key, &signer, now).await?;
        let control_plane = self.snapshot(Some(&self.options.linkerd_namespace)).await?;
        preflight::require_control_plane_included(&control_plane, &self.options.exclusions)
            .map_err(Error::Refused)?;
        let from = Side {
            name: "old".to_owned(),
            anchor,
            has_anchor_key: key.is_some(),
            issuer: (issuer_only || signer.certificate.is_none()).then(|| issuer.chain[0].clone()),
            is_generated: false,
        };
        let was_down = from.is_down(&issuer.chain, now);
        Ok(Anchors::starting_from(from, issuer_only, was_down))
    }

    /// What `--force` overrides.
    pub(crate) async fn health_problems(&self, anchors: &Anchors) -> Result<Vec<String>, Error> {
        let snapshot = self.snapshot(None).await?;
        let blockers = Vec::from_iter(
            preflight::blockers(&snapshot, &self.options.exclusions).iter().map(Blocker::to_string),
        );
        let restarts_all = !anchors.issuer_only && !anchors.was_down;
        let stuck = (restarts_all && !blockers.is_empty()).then(|| {
            format!(
                "keelwatch cannot restart these meshed pods, so fix or exclude them: {}",
                listed(&blockers)
            )
        });
        Ok(preflight::control_plane_trouble(&snapshot)
            .filter(|_| !anchors.was_down)
            .into_iter()
            .chain(stuck)
            .collect())
    }

    async fn start(&self, run: &Run<'_>) -> Result<(), Error> {
        let anchors = self.at_the_start(run.store, run.now()).await?;
        let problems = self.health_problems(&anchors).await?;
        if !problems.is_empty() && !self.options.force {
            return Err(Error::Failed(problems.join("; ")));
        }
        problems.iter().for_each(|problem| tracing::warn!("Going on because of --force, although {problem}"));
        run.create_record(anchors, &[]);
        Ok(())
    }

    /// A sync or a person may have put an earlier bundle back. New pods would then get that one.
    async fn require_bundle_of(&self, run: &Run<'_>, stage: MeshStage) -> Result<(), Error> {
        let (anchors, bundle) = (run.credentials()?, self.install().trust_roots().await?.anchors);
        let is_dropping = current_stage(run)? >= MeshStage::ControlPlaneTrustNewCa;
        let needed = if is_dropping { Bundle::from(&anchors.to.anchor) } else { anchors.needed() };
        if !needed.without(&bundle).is_empty() {
            send_back(
                run,
                MeshStage::ControlPlaneTrustBothCas,
                "the bundle has lost an anchor that is needed",
            )
            .await
        } else if stage >= MeshStage::ControlPlaneTrustNewCa && bundle.overlaps(&anchors.dropped()) {
            send_back(run, MeshStage::ControlPlaneTrustNewCa, "the bundle has the old anchor again").await
        } else {
            Ok(())
        }
    }

    /// keelwatch cannot see into the other clusters, so the user says when they are ready.
    async fn require_linked_clusters(&self, run: &Run<'_>, stage: MeshStage) -> Result<(), Error> {
        let anchors = run.credentials()?;
        let affects_them = !anchors.issuer_only && !anchors.was_down && anchors.from_is_in_use;
        if !affects_them || self.options.linked_clusters_ready_for >= Some(stage) {
            return Ok(());
        }
        let links = self.install().links().await?;
        let needed = match stage {
            _ if links.is_empty() => return Ok(()),
            MeshStage::UpdateIssuer => {
                "Every proxy there must first trust the bundle that `keelwatch rotate status` prints"
            }
            _ => "No proxy there may still have a certificate from the old anchor",
        };
        let message = format!(
            "This mesh reaches other clusters or machines ({}). {needed}. Then run the same command with `--linked-clusters-ready-for {stage}`",
            some_of(&links)
        );
        pause(run, message, (stage == MeshStage::UpdateIssuer).then(|| anchors.needed())).await
    }
}

/// Keeps the reason in the record, where `rotate status` shows it.
pub async fn pause(run: &Run<'_>, reason: String, bundle: Option<Bundle>) -> Result<(), Error> {
    let note = |record: &mut Record<MeshAnchor>| {
        record.notes.push(format!("{PAUSED}{reason}."));
        record.credentials.awaited_bundle = bundle;
    };
    run.update(note).await?;
    Err(Error::Paused(reason))
}

async fn send_back(run: &Run<'_>, stage: MeshStage, reason: &str) -> Result<(), Error> {
    run.update(|record| record.send_back(None, stage)).await?;
    Err(Error::SentBack(format!("{reason}, so {stage} is repeated")))
}

fn current_stage(run: &Run<'_>) -> Result<MeshStage, Error> {
    run.read(|record| record.next_stage().map_or(MeshStage::Complete, |stage| stage.name))
}
