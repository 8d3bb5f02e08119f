//! The certificates that keelwatch itself uses: those in its kubeconfig, and the one that the API server
//! serves to it.

use std::collections::BTreeSet;

use futures::future::join_all;
use jiff::Timestamp;
use keelwatch_kube::{Cluster, Error};
use keelwatch_node_files::Entry;
use keelwatch_x509::Certificate;

use super::endpoints::HANDSHAKES;
use crate::observation::{CaGroup, CaKind, CertLocation, CertSource, Observation, Rank, Role, TlsSide};

const KUBECONFIG: &str = "kubeconfig";
pub const API_SERVER: &str = "apiserver";

/// Returns the error if the API cannot be used. That happens when a certificate has expired, and the expiry
/// is then the finding.
pub async fn read(cluster: &Cluster, seen: &mut Observation) -> Result<Option<Error>, String> {
    let cannot = |error: Error| format!("cannot audit the certificates of {}: {error}", cluster.address());
    // This request comes first, because it is retried while the API server restarts.
    let refusal = match cluster.uid().await {
        Err(error @ (Error::CertificateDates(_) | Error::Untrusted(_) | Error::Unauthorized)) => Some(error),
        Ok(_) | Err(Error::Forbidden(_)) => None,
        // A load balancer takes an API server out once that has expired, and one that restarts may not come back.
        Err(error) if error.is_transient() && has_expired(cluster) => Some(error),
        Err(error) => return Err(cannot(error)),
    };
    let place = CertLocation::new(Rank::Served, KUBECONFIG);
    let cas = cluster.trusted();
    let mut served = CertSource::new(CertLocation::new(Rank::Served, API_SERVER), Role::Identity, None)
        .used_as(&[TlsSide::Server]);
    // A proxy in front of the API server has its own CA, so this chain is checked only against the
    // kubeconfig.
    served.given_cas = (!cas.is_empty()).then(|| (cas.clone(), true));
    match served_chains(cluster).await {
        Ok(chains) => {
            for certificates in chains {
                seen.add(Entry { certificates, ..Entry::default() }, served.clone());
            }
        }
        Err(error) => seen.unreadable(&served.place, &error.to_string()),
    }
    if cluster.context().is_some() {
        let own = CertLocation { rank: Rank::Copy, ..place.at("certificate-authority") };
        let trust = CertSource::new(own, Role::TrustOrSeparate, CaGroup::live(CaKind::Cluster));
        seen.add(Entry { certificates: cas.to_vec(), ..Entry::default() }, trust);
    }
    if let Some(client) = cluster.expose_client_certificate() {
        let client = Entry::of("", client.certificate).with_key(client.key);
        seen.add(
            client,
            CertSource::new(place.at("client-certificate"), Role::Identity, None).used_as(&[TlsSide::Client]),
        );
    }
    seen.measured.extend([KUBECONFIG, API_SERVER].map(str::to_owned));
    seen.notes.extend(refusal.as_ref().map(|error| format!("Nothing was read through the API: {error}")));
    Ok(refusal)
}

/// Each replica behind a load balancer has a certificate of its own. One that is down has none to judge.
async fn served_chains(cluster: &Cluster) -> Result<BTreeSet<Vec<Certificate>>, Error> {
    let first = cluster.served_chain().await?;
    let others = join_all((1..HANDSHAKES).map(|_| cluster.served_chain())).await;
    Ok(others.into_iter().flatten().chain([first]).collect())
}

/// Whether the kubeconfig's client certificate, or every CA in it, has expired.
fn has_expired(cluster: &Cluster) -> bool {
    let client = cluster.expose_client_certificate().map(|client| Entry::of("", client.certificate));
    let ends = [
        client.and_then(|client| Some(client.leaf()?.not_after)),
        cluster.trusted().iter().map(|ca| ca.not_after).max(),
    ];
    ends.into_iter().flatten().any(|end| end < Timestamp::now())
}
