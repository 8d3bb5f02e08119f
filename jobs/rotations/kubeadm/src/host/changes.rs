//! Works out the writes that bring a host's files to a stage. A host that is there already needs none.
//!
//! Their order matters: after any one of them the files work together, and the rest can be worked out again.

use jiff::Timestamp;
use keelwatch_node_files::{
    Entry, EntryPart, Inventory, Kubeconfig, Layout, Root, StaticPod,
    paths::{self, KUBELET_CLIENT, KUBELET_SERVER, SIGNER_NAME},
};
use keelwatch_x509::{Bundle, Certificate, Material, PrivateKey, Request, issue::Authority};

use super::{
    Ask, Filesystem,
    disk::{self, Content, Ownership, Write},
    key_swap::KeySwap,
    refusals::unreadable,
};
use crate::{
    credential::Credential,
    files::leaves_due,
    flags::{CONTROLLER_MANAGER, SIGNING_CERTIFICATE, SIGNING_KEY},
    protocol::{Goal, RootCaStage, SigningRequest},
};

pub(super) enum Signer<'a> {
    Here(Authority),
    Runner(Ask<'a>),
}

struct Files<'a> {
    filesystem: &'a Filesystem,
    root: &'a Root,
    layout: &'a Layout,
    inventory: Inventory,
    trusted: Bundle,
    /// `None` on a worker.
    controller_manager: Option<StaticPod>,
}

pub(super) fn writes_towards(
    goal: &Goal,
    filesystem: &Filesystem,
    signer: &Signer,
    now: Timestamp,
) -> Result<Vec<Write>, String> {
    let files = Files::read(filesystem)?;
    if goal.stage != RootCaStage::HostsTrustBothCas && !files.trusted.contains(&goal.target) {
        return Err(format!("{} does not hold {} yet", files.layout.ca_certificate(), goal.target.label()));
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
        if !files.root.has(&files.layout.signer()) {
            writes.push(Write::file(
                &files.layout.signer(),
                authority_on_disk(files.filesystem, Credential::RootCa)?.expose_pem(),
                Ownership::of(files.root, &files.layout.ca_key())?,
            ));
        }
        writes.extend(files.sign_with([SIGNER_NAME, SIGNER_NAME])?);
    }
    writes.extend(files.trust(&trusted)?);
    Ok(writes)
}

fn update_certs(files: &Files, goal: &Goal, signer: &Signer, now: Timestamp) -> Result<Vec<Write>, String> {
    let mut writes = Vec::new();
    let signer_file = files.layout.signer();
    if files.root.has(&signer_file)
        && files.inventory.file(&signer_file).and_then(Entry::leaf) != Some(&goal.target)
    {
        writes.push(files.replace(&signer_file, signer.authority()?.expose_pem())?);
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
                writes.extend(kubelet_pair(files.root, &entry.path, &certificate, &key)?);
            }
            _ => {
                let issue = |key: &PrivateKey| signer.reissue(old, key, goal, now);
                writes.extend(reissue_file(files.root, &entry.path, old, goal.new_keys, &issue)?)
            }
        }
    }
    let reissued = Vec::from_iter(files.due(goal).map(|(entry, _)| entry));
    writes.extend(finish_key_swaps(files.root, &files.inventory, &reissued)?);
    Ok(writes)
}

fn trust_new(files: &Files, goal: &Goal, signer: &Signer) -> Result<Vec<Write>, String> {
    if let Some((entry, _)) = files.due(goal).next() {
        return Err(format!("{} is still from the old CA", entry.path));
    }
    let mut writes = files
        .retrust_kubeconfigs(goal, |cas| cas.without(&goal.old).with(std::slice::from_ref(&goal.target)))?;
    let ca_key = files.layout.ca_key();
    let has_its_key =
        files.inventory.file(&files.layout.ca_certificate()).and_then(|entry| entry.key.as_ref())
            == Some(&goal.target.key_id);
    let only_target = files.trust(&Bundle::from(&goal.target))?;
    if files.controller_manager.is_none() || has_its_key {
        writes.extend(only_target);
    } else {
        // For a moment there is no key, which nothing needs, so that there is never a wrong one.
        let ownership = Ownership::of(files.root, &ca_key)
            .or_else(|_| Ownership::of(files.root, &files.layout.signer()))?;
        writes.extend(files.root.has(&ca_key).then(|| Write::removal(&ca_key)));
        writes.extend(only_target);
        writes.push(Write::file(&ca_key, signer.authority()?.key().expose_pem(), ownership));
    }
    writes.extend(files.sign_with(["ca.crt", "ca.key"])?);
    Ok(writes)
}

/// Removes the files that only a rotation needs.
pub(super) fn leftovers(Filesystem { root, layout, .. }: &Filesystem) -> Result<Vec<Write>, String> {
    let uses_the_signer =
        |pod: StaticPod| pod.flags.iter().any(|(_, value)| paths::file_name(value) == SIGNER_NAME);
    if StaticPod::read(root, CONTROLLER_MANAGER)?.is_some_and(uses_the_signer) {
        return Err(format!("the controller manager still signs with {}", layout.signer()));
    }
    let mut removals = Vec::new();
    let manifests = format!("{}/manifests", paths::KUBERNETES);
    for folder in [paths::KUBERNETES, &layout.pki, &layout.file("etcd"), paths::KUBELET_PKI, &manifests] {
        let listed = root.list(folder).map_err(|error| format!("cannot list {folder}: {error}"))?;
        let ours = listed.iter().filter(|path| **path == layout.signer() || disk::is_draft(path));
        removals.extend(ours.map(|path| Write::removal(path)));
    }
    Ok(removals)
}

/// One of the three CAs, with its key.
pub(super) fn authority_on_disk(files: &Filesystem, ca: Credential) -> Result<Authority, String> {
    let ca_file = ca.trust_file(&files.layout);
    let key_file = ca.key_file(&files.layout);
    let key = key_in(&files.root, &key_file)?.ok_or(format!("{key_file} holds no key"))?;
    let cas = Bundle::read(&files.read(&ca_file)?)?;
    let own = cas.iter().filter(|ca| ca.key_id == key.id).max_by_key(|ca| ca.not_after);
    Authority::new(own.ok_or(format!("{key_file} does not match {ca_file}"))?.clone(), key)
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
    fn read(filesystem: &'a Filesystem) -> Result<Self, String> {
        let Filesystem { root, layout, .. } = filesystem;
        let inventory = Inventory::on_disk(root, layout);
        if let Some(problem) = unreadable(&inventory).next() {
            return Err(problem);
        }
        let ca = layout.ca_certificate();
        let trusted = Bundle::read(&read(root, &ca)?).map_err(|cause| format!("{ca}: {cause}"))?;
        let controller_manager = StaticPod::read(root, CONTROLLER_MANAGER)?;
        Ok(Self { filesystem, root, layout, inventory, trusted, controller_manager })
    }

    fn due<'b>(&'b self, goal: &'b Goal) -> impl Iterator<Item = (&'b Entry, &'b Certificate)> {
        leaves_due(&self.inventory, &goal.old, self.controller_manager.is_some())
    }

    fn kubeconfig(&self, path: &str) -> Result<Kubeconfig, String> {
        Kubeconfig::read(&read(self.root, path)?).map_err(|cause| format!("{path}: {cause}"))
    }

    fn replace(&self, path: &str, content: String) -> Result<Write, String> {
        Write::over(self.root, path, content)
    }

    fn trust(&self, cas: &Bundle) -> Result<Option<Write>, String> {
        (*cas != self.trusted).then(|| self.replace(&self.layout.ca_certificate(), cas.to_pem())).transpose()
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
            for entry in entries.iter().filter(|entry| entry.stored_in != Some(self.layout.ca_certificate()))
            {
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

    /// It edits the text, so that the rest of the manifest stays as its owner wrote it. The folder stays too.
    fn sign_with(&self, file_names: [&str; 2]) -> Result<Option<Write>, String> {
        let Some(pod) = &self.controller_manager else { return Ok(None) };
        let mut text = pod.text.clone();
        for (flag, name) in [SIGNING_CERTIFICATE, SIGNING_KEY].into_iter().zip(file_names) {
            let current = pod.flags.get(flag).unwrap_or_default();
            let path = format!("{}/{name}", current.rsplit_once('/').unwrap_or_default().0);
            let written = format!("--{flag}={current}");
            if !text.contains(&written) {
                return Err(format!("{} has no plain --{flag}=PATH", pod.path));
            }
            text = text.replace(&written, &format!("--{flag}={path}"));
        }
        (text != pod.text).then(|| self.replace(&pod.path, text)).transpose()
    }
}

/// Writes the pair as the kubelet does: to a file of its own, to which `link` then points.
pub(super) fn kubelet_pair(
    root: &Root,
    link: &str,
    certificate: &Certificate,
    key: &PrivateKey,
) -> Result<[Write; 2], String> {
    let dated = link.replace("current", &format!("keelwatch-{}", &certificate.sha256[..8]));
    Ok([
        Write::file(&dated, certificate.to_pem() + &key.expose_pem(), Ownership::of(root, link)?),
        Write { path: link.to_owned(), content: Content::Link(dated.into()) },
    ])
}

/// The key stays, unless `new_keys` asks for another.
pub(super) fn reissue_file(
    root: &Root,
    path: &str,
    old: &Certificate,
    new_keys: bool,
    issue: &dyn Fn(&PrivateKey) -> Result<Certificate, String>,
) -> Result<Vec<Write>, String> {
    let swap = KeySwap::of(path);
    let key_in_same_file = key_in(root, path)?;
    let old_key = key_in_same_file.clone().map_or_else(|| key_beside(root, path), Ok)?;
    let key = if new_keys { PrivateKey::generate(old.key_type)? } else { old_key.clone() };
    let certificate = issue(&key)?;
    if key_in_same_file.is_some() {
        Ok(vec![Write::over(root, path, certificate.to_pem() + &key.expose_pem())?])
    } else if new_keys || swap.has_begun(root) {
        swap.writes(root, (old, &old_key), (&certificate, &key))
    } else {
        Ok(vec![Write::over(root, path, certificate.to_pem())?])
    }
}

/// A swap that was cut off may have left a certificate that needs no reissue.
pub(super) fn finish_key_swaps(
    root: &Root,
    inventory: &Inventory,
    reissued: &[&Entry],
) -> Result<Vec<Write>, String> {
    let mut writes = Vec::new();
    for entry in inventory.entries.iter().filter(|entry| !reissued.contains(entry)) {
        let swap = KeySwap::of(&entry.path);
        if let Some(leaf) = entry.leaf().filter(|_| swap.has_begun(root)) {
            writes.extend(swap.last_writes(root, (leaf, &key_beside(root, &entry.path)?))?);
        }
    }
    Ok(writes)
}

fn key_beside(root: &Root, certificate: &str) -> Result<PrivateKey, String> {
    key_in(root, &paths::key_beside(certificate))?.ok_or(format!("{certificate} has no key"))
}

pub(super) fn key_in(root: &Root, path: &str) -> Result<Option<PrivateKey>, String> {
    Ok(Material::read_whole(&read(root, path)?).map_err(|cause| format!("{path}: {cause}"))?.keys.pop())
}

fn read(root: &Root, path: &str) -> Result<Vec<u8>, String> {
    root.read(path).map_err(|error| format!("cannot read {path}: {error}"))
}
