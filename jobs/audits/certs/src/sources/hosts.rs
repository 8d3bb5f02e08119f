//! Reads each node's certificate files, and the certificates that it serves.

use std::{collections::BTreeMap, time::Duration};

use keelwatch_ca_holders::Holder;
use keelwatch_kube::{Cluster, Node};
use keelwatch_node_files::{Distribution, Entry, Inventory, Layout, Root, Served, TokenKeys, paths};
use keelwatch_node_jobs::{Fleet, HOST_MOUNT, NodeTask, OnNode};
use keelwatch_results::{
    Skipped,
    text::{count, some_of},
};
use keelwatch_x509::Bundle;

use super::kubeadm::{KubeadmLayout, is_kubelet_self_signed};
use crate::observation::{CaKind, CertLocation, CertSource, Observation, Rank, Renewal, Role, TlsSide};

const TASK: &str = "certs";
/// If more nodes than this fail for the same reason, they are reported in one finding.
const MAX_SEPARATE_FINDINGS: usize = 3;

/// The Job on each node runs this function.
pub fn answer_on_node(node: &OnNode) -> anyhow::Result<()> {
    let root = Root::new(HOST_MOUNT);
    let distribution = Distribution::ALL.into_iter().find(|it| it.name() == node.order).unwrap_or_default();
    if let Some(inventory) = distribution.inventory(&root) {
        return Ok(node.answer(&serde_json::to_string(&inventory)?)?);
    }
    let real = Layout::read(&root, None);
    let mut inventory = Inventory::take(&root, &real.clone().by_kubeadms_name(&root), &node.address);
    inventory.add_named_files(&root);
    inventory.token_keys = TokenKeys::read(&root, &inventory.layout);
    inventory.pki_links_to = (real != inventory.layout).then_some(real.pki);
    Ok(node.answer(&serde_json::to_string(&inventory)?)?)
}

pub async fn read(
    cluster: &Cluster,
    fleet: &Fleet,
    selector: Option<&str>,
    layout: Option<Distribution>,
    seen: &mut Observation,
) -> Result<(), String> {
    let all = cluster.nodes(selector).await.map_err(|error| format!("cannot list nodes: {error}"))?;
    let (nodes, others): (Vec<_>, Vec<_>) = all.iter().partition(|node| node.takes_node_pods());
    if nodes.is_empty() {
        return Err("there is no Linux node to read, or none matches the selector".to_owned());
    }
    let skip = |node: &Node| {
        Skipped::one("node", format!("node/{}", node.name()), "virtual, not Linux or being removed")
    };
    seen.skipped.extend(others.into_iter().map(skip));
    let distribution = layout.unwrap_or_else(|| Distribution::of_kubelet(&nodes[0].system().kubelet));
    let task = NodeTask {
        name: TASK,
        order: distribution.name().to_owned(),
        mounts: distribution.mounts(),
        working_time: Duration::from_secs(60),
        ..NodeTask::default()
    };
    let answers = fleet.run_task(&nodes, &task).await.map_err(|error| error.to_string())?;
    let pods = super::processes::pods_with_host_paths(cluster, seen).await;
    let mut unread: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let mut lacking = Vec::new();
    for (node, answer) in nodes.iter().zip(answers) {
        let unknown_form = |_| {
            "the Job's output cannot be read: use the image that matches this version of keelwatch".to_owned()
        };
        match answer.and_then(|answer| serde_json::from_str(&answer).map_err(unknown_form)) {
            Ok(inventory) => {
                add(node.name(), &inventory, seen);
                lacking.push((node.name(), kubelet_files_missing_from(&inventory)));
                super::processes::add(node.name(), &inventory, &pods, seen);
            }
            Err(reason) => unread.entry(reason).or_default().push(node.name()),
        }
    }
    // Other installers keep these files elsewhere, on every node.
    if lacking.iter().any(|(_, paths)| paths.is_empty()) {
        for (node, path) in
            lacking.iter().flat_map(|(node, paths)| paths.iter().map(move |path| (node, path)))
        {
            let place = CertLocation::new(Rank::File, format!("node/{node}/file{path}"));
            seen.unreadable(&place, "it is missing, although other nodes have it for their kubelets");
        }
    }
    if unread.is_empty() && selector.is_none() {
        seen.measured.retain(|subject| !subject.starts_with("node/"));
        seen.measured.extend(["node/*", "node/*/*"].map(str::to_owned));
    }
    if !seen.retired_cas().is_empty() {
        seen.notes.push("On the hosts, only kubeadm's folders were searched for the dropped CA. `keelwatch rotate status` names the other files that held it".to_owned());
    }
    seen.measured.push("source/hosts".to_owned());
    for (reason, names) in unread {
        if names.len() > MAX_SEPARATE_FINDINGS {
            let place = CertLocation::new(Rank::File, "source/hosts").at(format!(
                "{}: {}",
                count(names.len(), "node"),
                some_of(&names)
            ));
            seen.unreadable(&place, &reason);
        } else {
            names.iter().for_each(|name| {
                seen.unreadable(&CertLocation::new(Rank::File, format!("node/{name}")), &reason)
            });
        }
    }
    Ok(())
}

fn kubelet_files_missing_from(inventory: &Inventory) -> Vec<String> {
    let needed = [inventory.layout.ca_certificate(), format!("{}/kubelet.conf", paths::KUBERNETES)];
    needed.into_iter().filter(|path| inventory.entries.iter().all(|entry| entry.path != *path)).collect()
}

/// The second name is that of k3s and RKE2.
fn runs_an_api_server(inventory: &Inventory) -> bool {
    let mut names = inventory.entries.iter().map(|entry| paths::file_name(&entry.path));
    names.any(|name| ["apiserver.crt", "serving-kube-apiserver.crt"].contains(&name))
}

fn add(node: &str, inventory: &Inventory, seen: &mut Observation) {
    let layout = KubeadmLayout { copy_folder: "", node: Some(node), pki: Some(&inventory.layout.pki) };
    let place_of = |path: &str| CertLocation::new(Rank::File, format!("node/{node}/file{path}"));
    layout.add(&inventory.entries, place_of, seen);
    match &inventory.token_keys {
        Some(keys) => seen.add_token_keys(keys, "", place_of),
        None if runs_an_api_server(inventory) => seen.skip(
            "key",
            &CertLocation::new(Rank::File, format!("node/{node}/service-account-keys")),
            "not where keelwatch reads ServiceAccount keys",
            "Compare them by hand. They are read only from kubeadm's layout under /etc/kubernetes, by an image of \
             this version.",
        ),
        None => {}
    }
    let retired = seen.retired_cas();
    for entry in inventory.entries.iter().filter(|_| !retired.is_empty()) {
        let holder = Holder { subject: place_of(&entry.path).subject, ..Holder::default() };
        seen.holders.extend(
            holder.all_in(Bundle::from_iter(entry.certificates.clone()).to_pem().as_bytes(), &retired),
        );
    }
    for Served { by, from, chain } in &inventory.served {
        let mut cert_source = CertSource::new(
            CertLocation::new(Rank::Served, format!("node/{node}/{by}")),
            Role::Identity,
            None,
        )
        .used_as(&[TlsSide::Server]);
        cert_source.on_disk =
            inventory.file(from).and_then(Entry::leaf).map(|leaf| (from.clone(), leaf.clone()));
        match chain {
            Ok(chain) if is_kubelet_self_signed(chain) => cert_source.renewal = Renewal::NotNeeded,
            _ if by == "apiserver" => cert_source.ca_group = layout.ca_group(CaKind::Cluster),
            _ => {}
        }
        let certificates = chain.clone().unwrap_or_default();
        let problem = chain.clone().err();
        seen.add(Entry { certificates, problem, ..Entry::default() }, cert_source);
    }
    seen.measured.extend([format!("node/{node}"), format!("node/{node}/*")]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_api_server_whose_service_account_keys_were_not_read_is_listed() {
        for (file, listed) in [("apiserver.crt", 1), ("serving-kube-apiserver.crt", 1), ("kubelet.crt", 0)] {
            let entries = vec![Entry { path: format!("/pki/{file}"), ..Entry::default() }];
            let mut seen = Observation::default();
            add("cp1", &Inventory { entries, ..Inventory::default() }, &mut seen);
            let keys = seen.skipped.iter().filter(|it| it.what == "node/cp1/service-account-keys");
            assert_eq!(keys.count(), listed, "{file}");
        }
    }
}
