//! Decides what each file is for: by its name in kubeadm's layout, or otherwise by its content.

use keelwatch_node_files::{Entry, EntryPart, Kubeconfig, paths};
use keelwatch_x509::{Bundle, Certificate};

use crate::observation::{
    CaGroup, CaKind, CertLocation, CertSource, Observation, Rank, Renewal, Role, TlsSide, UnfinishedRotation,
};

/// One node's files, or a copy of them.
pub struct KubeadmLayout<'a> {
    pub copy_folder: &'a str,
    pub node: Option<&'a str>,
    /// The path of the pki folder. It is `None` for files that are not in kubeadm's layout.
    pub pki: Option<&'a str>,
}

impl KubeadmLayout<'_> {
    pub fn add(&self, entries: &[Entry], place_of: impl Fn(&str) -> CertLocation, seen: &mut Observation) {
        let is_control_plane =
            entries.iter().any(|entry| self.within_pki(&entry.path) == Some("apiserver.crt"));
        let is_listed = |named: &String| {
            entries.iter().any(|other| {
                other.part == EntryPart::Whole && paths::file_name(&other.path) == paths::file_name(named)
            })
        };
        // A copy may have been made without its keys. A node reports the files that it lacks.
        let has_keys = self.node.is_none()
            && entries.iter().any(|entry| entry.key.is_some() && self.purpose_of(entry).is_some());
        // kubelet.conf refers to the kubelet's certificate file, which is checked only once, as a file.
        for entry in entries
            .iter()
            .filter(|entry| self.pki.is_none() || !entry.stored_in.as_ref().is_some_and(is_listed))
        {
            let mut cert_source = self.cert_source(entry, place_of(&entry.path)).used_as(self.use_of(entry));
            if cert_source.role == Role::Issuer && !is_control_plane {
                cert_source.role = Role::Trust;
                cert_source.place.rank = Rank::Copy;
            }
            if paths::file_name(&entry.path) == paths::SIGNER_NAME && seen.rotation.is_none() {
                let description = format!("{} shows that a root CA rotation is under way", cert_source.place);
                seen.rotation = Some(UnfinishedRotation {
                    description,
                    ca_kind: Some(CaKind::Cluster),
                    cas: Bundle::default(),
                });
            }
            let needs_key = has_keys && matches!(self.purpose_of(entry), Some((Role::Identity, _)));
            if needs_key && entry.key.is_none() && entry.problem.is_none() {
                seen.unreadable(&cert_source.place, "its key is missing");
            }
            seen.add(entry.clone(), cert_source);
        }
    }

    pub fn ca_group(&self, ca_kind: CaKind) -> Option<CaGroup> {
        self.pki.map(|_| CaGroup {
            copy_folder: self.copy_folder.to_owned(),
            ca_kind,
            node: self.node.map(str::to_owned),
        })
    }

    fn cert_source(&self, entry: &Entry, place: CertLocation) -> CertSource {
        let name = paths::file_name(&entry.path);
        let in_kubeconfig =
            self.ca_group(CaKind::Cluster).filter(|_| Kubeconfig::KUBEADM_FILES.contains(&name));
        match (&entry.part, self.purpose_of(entry)) {
            (EntryPart::Cluster(cluster), _) => CertSource::new(
                CertLocation { rank: Rank::Copy, ..place.at(format!("cluster {cluster}")) },
                Role::Trust,
                in_kubeconfig,
            ),
            (EntryPart::User(user), _) => {
                CertSource::new(place.at(format!("user {user}")), Role::Identity, in_kubeconfig)
            }
            (_, Some((Role::Issuer, ca_kind))) => CertSource::new(
                CertLocation { rank: Rank::Origin, ..place },
                Role::Issuer,
                self.ca_group(ca_kind),
            ),
            (_, Some((role, ca_kind))) => CertSource::new(place, role, self.ca_group(ca_kind)),
            _ if [paths::KUBELET_CLIENT, paths::KUBELET_SERVER].map(paths::file_name).contains(&name) => {
                CertSource {
                    renewal: entry.leaf().map_or(Renewal::ByHand, kubelet_renewal),
                    ..CertSource::new(place, Role::Identity, self.ca_group(CaKind::Cluster))
                }
            }
            _ if name == paths::file_name(paths::KUBELET_SELF_SIGNED)
                && is_kubelet_self_signed(&entry.certificates) =>
            {
                CertSource { renewal: Renewal::NotNeeded, ..CertSource::new(place, Role::Identity, None) }
            }
            _ => CertSource::new(place, role_by_content(entry), None),
        }
    }

    fn use_of(&self, entry: &Entry) -> &'static [TlsSide] {
        let is_called = |path| paths::file_name(path) == paths::file_name(&entry.path);
        match (self.within_pki(&entry.path), self.purpose_of(entry)) {
            (Some("apiserver.crt" | "etcd/server.crt"), _) => &[TlsSide::Server],
            (Some("etcd/peer.crt"), _) => &[TlsSide::Server, TlsSide::Client],
            (_, Some((Role::Identity, _))) => &[TlsSide::Client],
            _ if matches!(entry.part, EntryPart::User(_)) || is_called(paths::KUBELET_CLIENT) => {
                &[TlsSide::Client]
            }
            _ if is_called(paths::KUBELET_SERVER) => &[TlsSide::Server],
            _ => &[],
        }
    }

    fn purpose_of(&self, entry: &Entry) -> Option<(Role, CaKind)> {
        self.within_pki(&entry.path).and_then(purpose)
    }

    fn within_pki<'a>(&self, path: &'a str) -> Option<&'a str> {
        path.strip_prefix(self.pki?)?.strip_prefix('/')
    }
}

fn purpose(within_pki: &str) -> Option<(Role, CaKind)> {
    Some(match within_pki.strip_suffix(".crt")? {
        "ca" => (Role::Issuer, CaKind::Cluster),
        "apiserver" | "apiserver-kubelet-client" => (Role::Identity, CaKind::Cluster),
        "front-proxy-ca" => (Role::Issuer, CaKind::FrontProxy),
        "front-proxy-client" => (Role::Identity, CaKind::FrontProxy),
        "etcd/ca" => (Role::Issuer, CaKind::Etcd),
        "etcd/server" | "etcd/peer" | "etcd/healthcheck-client" | "apiserver-etcd-client" => {
            (Role::Identity, CaKind::Etcd)
        }
        _ => return None,
    })
}

/// A kubelet renews at 70 to 90% of a certificate's life.
fn kubelet_renewal(own: &Certificate) -> Renewal {
    Renewal::Automatic {
        by: "The kubelet".to_owned(),
        due: own.not_before + own.not_after.duration_since(own.not_before) / 10 * 9,
    }
}

/// A kubelet generates a temporary CA and serves it with its certificate. Both names contain `@` and the
/// time.
pub fn is_kubelet_self_signed(chain: &[Certificate]) -> bool {
    chain.iter().any(Certificate::is_self_signed)
        && chain.iter().all(|own| own.subject.values("CN").any(|name| name.contains('@')))
}

/// The certificates are an identity if they look like a chain. Otherwise they are treated as a bundle of
/// independent CAs.
pub fn role_by_content(entry: &Entry) -> Role {
    let all = &entry.certificates;
    let has_chain =
        all.iter().any(|leaf| !leaf.is_ca && all.iter().any(|ca| ca != leaf && leaf.issuer == ca.subject));
    let has_own_key = entry.key.is_some() && entry.leaf().is_some_and(|leaf| !leaf.is_ca);
    if all.len() == 1 || has_chain || has_own_key { Role::Identity } else { Role::Trust }
}
