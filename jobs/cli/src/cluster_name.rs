//! Which folder of the results repo is a cluster's, when `--cluster` does not say. A cluster is known by its UID.

use std::time::Duration;

use anyhow::Result;
use keelwatch_kube::Cluster;
use keelwatch_results::Name;
use keelwatch_store::{Error, Owners};
use tokio::time::timeout;

use crate::{settings::Settings, storage::Storage};

/// Git or a cluster that is down must not hold up an audit or a rotation for long.
const LOOKUP_TIME: Duration = Duration::from_secs(15);
/// The context that kubeadm, and k3s or RKE2, give to every cluster.
const SHARED_NAMES: [&str; 2] = ["kubernetes-admin-kubernetes", "default"];

struct Evidence {
    uid: String,
    of_context: Name,
    of_chart: Option<Name>,
    owners: Owners,
}

pub async fn find(cluster: &Cluster, settings: &Settings, storage: &Storage) -> Result<Name> {
    let usual = settings.cluster_name(cluster)?;
    let found = timeout(LOOKUP_TIME, Evidence::gather(&usual, cluster, settings, storage)).await;
    Ok(found.ok().flatten().map_or(usual, |evidence| evidence.name()))
}

/// A run must find the journal that it left, so a folder with the context's name is kept, and Git is waited for.
pub async fn for_journal(cluster: &Cluster, settings: &Settings, storage: &Storage) -> Result<Name> {
    let usual = settings.cluster_name(cluster)?;
    let evidence = Evidence::gather(&usual, cluster, settings, storage).await;
    Ok(evidence.filter(|it| it.owners.get(&usual) != Some(&it.uid)).map_or(usual, |evidence| evidence.name()))
}

impl Evidence {
    async fn gather(
        of_context: &Name,
        cluster: &Cluster,
        settings: &Settings,
        storage: &Storage,
    ) -> Option<Self> {
        if settings.cluster.is_some() || settings.no_store == Some(true) && !settings.needs_baseline() {
            return None;
        }
        let uid = cluster.uid().await.ok()??;
        let owners = storage.call(|store| match store.snapshot() {
            Err(Error::Missing | Error::NoBranch(_)) => Ok(Owners::new()),
            snapshot => snapshot?.owners(),
        });
        let (owners, installed) = tokio::join!(owners, settings.installed(cluster));
        let owners = owners
            .inspect_err(|error| tracing::debug!("no folders are known: {error:#}"))
            .unwrap_or_default();
        let of_chart = installed.and_then(|chart| Some(chart.cluster?.0));
        Some(Self { uid, of_context: of_context.clone(), of_chart, owners })
    }

    fn name(self) -> Name {
        let is_shared = |name: &Name| SHARED_NAMES.contains(&name.as_str());
        let is_taken = |name: &Name| self.owners.get(name).is_some_and(|uid| *uid != self.uid);
        let own = self.owners.iter().filter(|(_, uid)| **uid == self.uid).map(|(name, _)| name);
        let best = own.max_by_key(|name| {
            (Some(*name) == self.of_chart.as_ref(), !is_shared(name), **name == self.of_context)
        });
        let of_chart = self.of_chart.as_ref().filter(|name| !is_taken(name));
        match best.filter(|name| !is_shared(name)).or(of_chart).or(best) {
            Some(name) => name.clone(),
            None if is_shared(&self.of_context) && is_taken(&self.of_context) => Name::resembling(&format!(
                "{}-{}",
                self.of_context,
                String::from_iter(self.uid.chars().take(8))
            )),
            None => self.of_context,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_goes_to_the_folder_that_it_has_and_never_to_anothers() {
        const KUBEADM: &str = SHARED_NAMES[0];
        for (context, chart, folders, expected) in [
            (KUBEADM, None, vec![], KUBEADM),
            (KUBEADM, None, vec![("prod", "ours"), (KUBEADM, "ours")], "prod"),
            (KUBEADM, Some("prod"), vec![(KUBEADM, "ours")], "prod"),
            (KUBEADM, Some("prod"), vec![("prod", "other")], KUBEADM),
            (KUBEADM, None, vec![(KUBEADM, "other")], "kubernetes-admin-kubernetes-ours"),
            ("eu", Some("prod"), vec![("eu", "ours")], "eu"),
            ("eu", Some("prod"), vec![("eu", "ours"), ("prod", "ours")], "prod"),
            ("eu", None, vec![("eu", "ours"), ("prod", "ours")], "eu"),
            // The store refuses it: the user must say whether the cluster was rebuilt.
            ("eu", None, vec![("eu", "other")], "eu"),
        ] {
            let owners =
                folders.iter().map(|(name, uid)| (Name::resembling(name), uid.to_string())).collect();
            let of_context = Name::resembling(context);
            let evidence = Evidence {
                uid: "ours".to_owned(),
                of_context,
                of_chart: chart.map(Name::resembling),
                owners,
            };
            assert_eq!(evidence.name().as_str(), expected, "{context} {chart:?} {folders:?}");
        }
    }
}
