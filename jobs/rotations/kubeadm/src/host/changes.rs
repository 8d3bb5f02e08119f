//! Works out the writes that bring a host's files to a stage. A host that is there already needs none.
//!
//! Their order matters: after any one of them the files work together, and the rest can be worked out again.

use jiff::Timestamp;
use keelwatch_node_files::{
    Entry, EntryPart, Inventory, Kubeconfig, Root, StaticPod,
    paths::{self, CA_CERTIFICATE, CA_KEY, KUBELET_CLIENT, KUBELET_SERVER, SIGNER},
};

use keelwatch_x509::{Bundle, Certificate, Material, PrivateKey, Request, issue::Authority};

use super::{
    Ask,
    disk::{self, Content, Ownership, Write},
};
use crate::protocol::{Goal, RootCaStage, SigningRequest};

pub const SIGNING_FLAGS: [(&str, &str); 2] =
    [("cluster-signing-cert-file", CA_CERTIFICATE), ("cluster-signing-key-file", CA_KEY)];
pub const CONTROLLER_MANAGER: &str = "kube-controller-manager";

pub(super) enum Signer<'a> {
    Here(Authority),
    Runner(Ask<'a>),
}

struct Files<'a> {
    root: &'a Root,
    inventory: Inventory,
    trusted: Bundle,
    /// `None` on a worker.
    controller_manager: Option<StaticPod>,
}

pub(super) fn writes_towards(
    goal: &Goal,
    root: &Root,
    signer: &Signer,
    now: Timestamp,
) -> Result<Vec<Write>, String> {
    let files = Files::read(root)?;
    if goal.stage != RootCaStage::HostsTrustBothCas && !files.trusted.contains(&goal.target) {
        return Err(format!("{CA_CERTIFICATE} does not hold {} yet", goal.target.label()));
    }
    match goal.stage {
        RootCaStage::HostsTrustBothCas => trust_both(&files, goal),
        RootCaStage::HostsUpdateCerts => update_certs(&files, goal, signer, now),
        RootCaStage::HostsTrustNewCa => trust_new(&files, goal, signer),
        other => Err(format!("{other} is not a stage of hosts")),
    }
}

fn trust_both(files: &Files, goal: &Goal) -> Result<Vec<Write>, String> {
    let mut writes = files.retrust_kubeconfigs(goal, |cas| cas.with(&goal.both))?;
    let trusted = files.trusted.with(&goal.both);
    // The controller manager will not sign from a file of two CAs, so it gets a file of its own first.
    if files.controller_manager.is_some() && trusted.len() > 1 {
        if !files.root.has(SIGNER) {
            writes.push(Write::file(
                SIGNER,
                authority_on_disk(files.root)?.expose_pem(),
                Ownership::of(files.root, CA_KEY)?,
            ));
        }
        writes.extend(files.sign_with([SIGNER, SIGNER])?);
    }
    writes.extend(files.trust(&trusted)?);
    Ok(writes)
}

fn update_certs(files: &Files, goal: &Goal, signer: &Signer, now: Timestamp) -> Result<Vec<Write>, String> {
    let mut writes = Vec::new();
    if files.root.has(SIGNER) && files.inventory.file(SIGNER).and_then(Entry::leaf) != Some(&goal.target) {
        writes.push(files.replace(SIGNER, signer.authority()?.expose_pem())?);
    }
    for (entry, old) in files.due(goal) {
        let with_new_key = || {
            let key = PrivateKey::generate(old.key_type)?;
            signer.reissue(old, &key, goal, now).map(|certificate| (certificate, key))
        };
        match &entry.part {
            EntryPart::User(user) => {
                // A kubeconfig with several users is written once for each, on top of the write before.
                let earlier =
                    writes.iter().rfind(|write| write.path == entry.path).map(|write| &write.content);
                let mut kubeconfig = match earlier {
                    Some(Content::File(bytes, _)) => Kubeconfig::read(bytes)?,
                    _ => files.kubeconfig(&entry.path)?,
                };
                let (certificate, key) = with_new_key()?;
                kubeconfig.set_client(user, &certificate, &key);
                writes.push(files.replace(&entry.path, kubeconfig.expose_yaml()?)?);
            }
            _ if [KUBELET_CLIENT, KUBELET_SERVER].contains(&entry.path.as_str()) => {
                let (certificate, key) = with_new_key()?;
                let dated = entry.path.replace("current", &format!("keelwatch-{}", &certificate.sha256[..8]));
                writes.push(Write::file(
                    &dated,
                    certificate.to_pem() + &key.expose_pem(),
                    Ownership::of(files.root, &entry.path)?,
                ));
                writes.push(Write { path: entry.path.clone(), content: Content::Link(dated.into()) });
            }
            // Two files cannot be replaced at once, so the key stays and only the certificate changes.
            _ => {
                let own = Material::read_whole(&read(files.root, &entry.path)?)?.keys.pop();
                let beside = || {
                    Material::read_whole(&read(
                        files.root,
                        &format!("{}key", &entry.path[..entry.path.len() - 3]),
                    )?)?
                    .keys
                    .pop()
                    .ok_or_else(String::new)
                };
                let key = own
                    .clone()
                    .map_or_else(beside, Ok)
                    .map_err(|cause: String| format!("{} has no key: {cause}", entry.path))?;
                let pem = signer.reissue(old, &key, goal, now)?.to_pem()
                    + &own.map(|key| key.expose_pem()).unwrap_or_default();
                writes.push(files.replace(&entry.path, pem)?);
            }
        }
    }
    Ok(writes)
}

fn trust_new(files: &Files, goal: &Goal, signer: &Signer) -> Result<Vec<Write>, String> {
    if let Some((entry, _)) = files.due(goal).next() {
        return Err(format!("{} is still from the old CA", entry.path));
    }
    let mut writes = files
        .retrust_kubeconfigs(goal, |cas| cas.without(&goal.old).with(std::slice::from_ref(&goal.target)))?;
    let has_its_key = files.inventory.file(CA_CERTIFICATE).and_then(|entry| entry.key.as_ref())
        == Some(&goal.target.key_id);
    let only_target = files.trust(&Bundle::from(&goal.target))?;
    if files.controller_manager.is_none() || has_its_key {
        writes.extend(only_target);
    } else {
        // For a moment there is no key, which nothing needs, so that there is never a wrong one.
        let ownership = Ownership::of(files.root, CA_KEY).or_else(|_| Ownership::of(files.root, SIGNER))?;
        writes.extend(files.root.has(CA_KEY).then(|| Write::removal(CA_KEY)));
        writes.extend(only_target);
        writes.push(Write::file(CA_KEY, signer.authority()?.key().expose_pem(), ownership));
    }
    writes.extend(files.sign_with([CA_CERTIFICATE, CA_KEY])?);
    Ok(writes)
}

/// Removes the files that only a rotation needs.
pub fn leftovers(root: &Root) -> Result<Vec<Write>, String> {
    if StaticPod::read(root, CONTROLLER_MANAGER)?
        .is_some_and(|pod| pod.flags().any(|(_, value)| value == SIGNER))
    {
        return Err(format!("the controller manager still signs with {SIGNER}"));
    }
    let folders =
        [paths::KUBERNETES, paths::PKI, paths::KUBELET_PKI, &format!("{}/manifests", paths::KUBERNETES)];
    let all = folders.iter().flat_map(|folder| root.list(folder).unwrap_or_default());
    Ok(all.filter(|path| path == SIGNER || disk::is_draft(path)).map(|path| Write::removal(&path)).collect())
}

pub fn authority_on_disk(root: &Root) -> Result<Authority, String> {
    let key =
        Material::read_whole(&read(root, CA_KEY)?).map_err(|cause| format!("{CA_KEY}: {cause}"))?.keys.pop();
    let key = key.ok_or(format!("{CA_KEY} holds no key"))?;
    let cas = Bundle::read(&read(root, CA_CERTIFICATE)?)?;
    let own = cas
        .iter()
        .find(|ca| ca.key_id == key.id)
        .ok_or(format!("{CA_KEY} does not match {CA_CERTIFICATE}"))?;
    Authority::new(own.clone(), key)
}

/// The leaves of an old CA that this host is to have reissued. A worker gets only its own identity.
pub fn leaves_due<'a>(
    inventory: &'a Inventory,
    old: &'a Bundle,
    is_control_plane: bool,
) -> impl Iterator<Item = (&'a Entry, &'a Certificate)> {
    let held = inventory.entries.iter().filter(|entry| entry.stored_in.is_none() && entry.key.is_some());
    held.filter_map(|entry| Some((entry, entry.leaf()?))).filter(move |(_, leaf)| {
        !leaf.is_ca
            && old.iter().any(|ca| leaf.is_issued_by(ca))
            && (is_control_plane || is_node_identity(leaf, None))
    })
}

/// With no `node`, any node's identity counts.
pub fn is_node_identity(leaf: &Certificate, node: Option<&str>) -> bool {
    let names: Vec<_> = leaf.subject.values("CN").map(|name| name.strip_prefix("system:node:")).collect();
    leaf.subject.values("O").eq(["system:nodes"])
        && matches!(names[..], [Some(name)] if node.is_none_or(|node| node == name))
}

impl Signer<'_> {
    fn authority(&self) -> Result<&Authority, String> {
        match self {
            Self::Here(authority) => Ok(authority),
            Self::Runner(_) => {
                Err("the rotation's Secret does not hold the key of the CA to change to".to_owned())
            }
        }
    }

    fn reissue(
        &self,
        old: &Certificate,
        key: &PrivateKey,
        goal: &Goal,
        now: Timestamp,
    ) -> Result<Certificate, String> {
        let request = Request::new(&old.subject, key)?;
        let new = match self {
            Self::Here(authority) => Some(authority.reissue_on_request(old, &request, now)?),
            Self::Runner(ask) => ask(Some(&SigningRequest { current: old.clone(), request }))?,
        };
        let is_right = |new: &Certificate| {
            new.is_issued_by(&goal.target)
                && new.is_valid_at(now)
                && new.key_id == key.id
                && (new.subject.as_bytes(), &new.sans) == (old.subject.as_bytes(), &old.sans)
        };
        new.filter(is_right).ok_or(format!(
            "the new certificate for {} does not verify, or is not valid by this host's clock",
            old.subject
        ))
    }
}

impl<'a> Files<'a> {
    fn read(root: &'a Root) -> Result<Self, String> {
        let inventory = Inventory::on_disk(root);
        if let Some(problem) = super::facts::unreadable(&inventory).next() {
            return Err(problem);
        }
        let trusted = Bundle::read(&read(root, CA_CERTIFICATE)?)
            .map_err(|cause| format!("{CA_CERTIFICATE}: {cause}"))?;
        Ok(Self { root, inventory, trusted, controller_manager: StaticPod::read(root, CONTROLLER_MANAGER)? })
    }

    fn due<'b>(&'b self, goal: &'b Goal) -> impl Iterator<Item = (&'b Entry, &'b Certificate)> {
        leaves_due(&self.inventory, &goal.old, self.controller_manager.is_some())
    }

    fn kubeconfig(&self, path: &str) -> Result<Kubeconfig, String> {
        Kubeconfig::read(&read(self.root, path)?).map_err(|cause| format!("{path}: {cause}"))
    }

    fn replace(&self, path: &str, content: String) -> Result<Write, String> {
        Ok(Write::file(path, content, Ownership::of(self.root, path)?))
    }

    fn trust(&self, cas: &Bundle) -> Result<Option<Write>, String> {
        (*cas != self.trusted).then(|| self.replace(CA_CERTIFICATE, cas.to_pem())).transpose()
    }

    /// A cluster that shares no CA with the rotation is another cluster. One that names `ca.crt` follows that file.
    fn retrust_kubeconfigs(
        &self,
        goal: &Goal,
        change: impl Fn(&Bundle) -> Bundle,
    ) -> Result<Vec<Write>, String> {
        let mut writes = Vec::new();
        for entries in self.inventory.entries.chunk_by(|a, b| a.path == b.path) {
            let mut changed = None;
            for entry in entries.iter().filter(|entry| entry.stored_in.as_deref() != Some(CA_CERTIFICATE)) {
                let (EntryPart::Cluster(name), cas) =
                    (&entry.part, Bundle::from_iter(entry.certificates.clone()))
                else {
                    continue;
                };
                if (cas.overlaps(&goal.old) || cas.contains(&goal.target)) && change(&cas) != cas {
                    let mut kubeconfig = changed.take().map_or_else(|| self.kubeconfig(&entry.path), Ok)?;
                    kubeconfig.set_authority(name, &change(&cas));
                    changed = Some(kubeconfig);
                }
            }
            writes.extend(
                changed
                    .map(|kubeconfig| self.replace(&entries[0].path, kubeconfig.expose_yaml()?))
                    .transpose()?,
            );
        }
        Ok(writes)
    }

    /// It edits the text, so that the rest of the manifest stays as its owner wrote it.
    fn sign_with(&self, wanted: [&str; 2]) -> Result<Option<Write>, String> {
        let Some(pod) = &self.controller_manager else { return Ok(None) };
        let mut text = pod.text.clone();
        for ((flag, _), path) in SIGNING_FLAGS.iter().zip(wanted) {
            let written = format!("--{flag}={}", pod.flag(flag).unwrap_or_default());
            if !text.contains(&written) {
                return Err(format!("{} has no plain --{flag}=PATH", pod.path));
            }
            text = text.replace(&written, &format!("--{flag}={path}"));
        }
        (text != pod.text).then(|| self.replace(&pod.path, text)).transpose()
    }
}

fn read(root: &Root, path: &str) -> Result<Vec<u8>, String> {
    root.read(path).map_err(|error| format!("cannot read {path}: {error}"))
}
