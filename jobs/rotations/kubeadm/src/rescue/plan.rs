//! What has expired, and what to do about it. It does no I/O.

use jiff::{SignedDuration, Timestamp};
use keelwatch_node_files::paths;
use keelwatch_results::text::{count, duration, printable, some_of, time};
use keelwatch_x509::{Bundle, Certificate, issue::BACKDATE};
use serde::Serialize;

use super::protocol::HostState;
use crate::{
    credential::Credential,
    files::{all_cas, cas_of, leaves_due},
    leaves::due::cas_with_keys,
};

/// Hosts that joined later expire later, and must not need a second rescue.
pub const LEAF_MARGIN: SignedDuration = SignedDuration::from_hours(30 * 24);
/// Extending a CA restarts pods, so one that has longer than this is left to a rotation.
pub const CA_MARGIN: SignedDuration = SignedDuration::from_hours(24);
/// A hardware clock may be in local time.
const HARDWARE_CLOCK_MARGIN: SignedDuration = SignedDuration::from_hours(15);

pub struct SeenHost {
    pub name: String,
    pub state: HostState,
    /// The times on this machine's clock between which the host read its own.
    pub asked_between: [Timestamp; 2],
}

#[derive(Debug, Default)]
pub struct RescuePlan {
    pub expired: Vec<Expired>,
    /// In the order of the hosts that were seen.
    pub hosts: Vec<HostPlan>,
    /// The position of the control-plane host that signs.
    pub signer: usize,
    pub extended_cas: Bundle,
    pub restart_pods: bool,
}

#[derive(Debug, Serialize)]
pub struct Expired {
    pub host: String,
    pub path: String,
    pub subject: String,
    pub not_after: Timestamp,
}

#[derive(Debug, Default)]
pub struct HostPlan {
    pub name: String,
    pub is_control_plane: bool,
    pub leaves: Bundle,
    /// It has a copy of a CA from before that was extended.
    pub has_old_ca: bool,
    /// Something on it has expired, or its rescue was cut off.
    pub is_down: bool,
    pub restart_servers: bool,
}

impl HostPlan {
    pub fn is_changed(&self) -> bool {
        self.is_down || self.has_old_ca || !self.leaves.is_empty()
    }
}

/// Every certificate of the host's CAs that has expired by `now`, and every copy of those CAs.
pub fn expired_on(host: &SeenHost, now: Timestamp) -> Vec<Expired> {
    let HostState { inventory, is_control_plane, .. } = &host.state;
    let cas = all_cas(inventory);
    // An expired CA beside a valid one, as after an aborted rotation, breaks nothing.
    let stores = inventory.entries.iter().filter(|entry| {
        entry.stored_in.is_none() && entry.certificates.iter().all(|own| own.not_after < now)
    });
    let is_the_clusters = |own: &&Certificate| cas.iter().any(|ca| ca.has_identity_of(own));
    let copies = stores.filter_map(|entry| Some((entry, entry.certificates.iter().find(is_the_clusters)?)));
    let expired =
        copies.chain(leaves_due(inventory, &cas, *is_control_plane)).filter(|(_, own)| own.not_after < now);
    expired
        .map(|(entry, own)| Expired {
            host: host.name.clone(),
            path: entry.path.clone(),
            subject: own.subject.to_string(),
            not_after: own.not_after,
        })
        .collect()
}

/// New certificates would not help, and ones from a clock in the future would do harm.
pub fn clock_problem(hosts: &[SeenHost]) -> Option<String> {
    let problem = |host: &SeenHost| {
        let HostState { now, hardware_clock, inventory, .. } = &host.state;
        let name = &host.name;
        let [asked, answered] = host.asked_between;
        let apart = |other: Timestamp| duration(now.duration_since(other).abs().as_millis() as i64);
        let latest_issue =
            inventory.entries.iter().flat_map(|entry| &entry.certificates).map(|own| own.not_before).max();
        let explains_it = |hardware: &Timestamp| {
            now.duration_since(*hardware) > HARDWARE_CLOCK_MARGIN
                && Some(*hardware) >= latest_issue
                && expired_on(host, *hardware).len() < expired_on(host, *now).len()
        };
        if *now > answered + BACKDATE || *now < asked - BACKDATE {
            Some(format!(
                "the clock of {name} says {}, which is {} from this machine's",
                time(*now),
                apart(asked)
            ))
        } else if let Some(issued) = latest_issue.filter(|issued| issued > now) {
            Some(format!(
                "the clock of {name} says {}, but it has a certificate that starts on {}",
                time(*now),
                time(issued)
            ))
        } else {
            let hardware = hardware_clock.filter(explains_it)?;
            Some(format!(
                "the clock of {name} says {}, but its hardware clock says {}",
                time(*now),
                time(hardware)
            ))
        }
    };
    let problems = Vec::from_iter(hosts.iter().filter_map(problem));
    (!problems.is_empty()).then(|| some_of(&problems))
}

impl RescuePlan {
    pub fn of(hosts: &[SeenHost]) -> Result<Self, String> {
        let problems = Vec::from_iter(
            hosts.iter().filter_map(|host| Some(format!("{}: {}", host.name, host.state.problems.first()?))),
        );
        if !problems.is_empty() {
            return Err(format!("these hosts cannot be rescued: {}", some_of(&problems)));
        }
        let expired = Vec::from_iter(hosts.iter().flat_map(|host| expired_on(host, host.state.now)));
        let unfinished = || hosts.iter().filter_map(|host| host.state.unfinished.as_ref());
        // A rescue that was cut off has extended the CAs on some hosts only. The signer must be one of those.
        let lasting = |host: &SeenHost| {
            cas_with_keys(&host.state.inventory)
                .iter()
                .map(|ca| i128::from(ca.not_after.as_second()))
                .sum::<i128>()
        };
        let control_plane = hosts.iter().enumerate().rev().filter(|(_, host)| host.state.is_control_plane);
        let signer = control_plane.max_by_key(|(_, host)| lasting(host));
        if expired.is_empty() && unfinished().next().is_none() {
            let unchanged = |host: &SeenHost| HostPlan {
                name: host.name.clone(),
                is_control_plane: host.state.is_control_plane,
                ..HostPlan::default()
            };
            return Ok(Self {
                hosts: hosts.iter().map(unchanged).collect(),
                signer: signer.map_or(0, |(at, _)| at),
                ..Self::default()
            });
        }
        let (signer, SeenHost { state: signing, .. }) =
            signer.ok_or("only a control-plane host can sign, so name one with --host too")?;
        let cas = cas_with_keys(&signing.inventory);
        let plans = hosts.iter().map(|host| plan_for(host, &cas)).collect::<Result<Vec<_>, _>>()?;
        let is_ending = |ca: &Certificate| ca.not_after < signing.now + CA_MARGIN;
        let root = cas_of(&signing.inventory, Credential::RootCa);
        Ok(Self {
            extended_cas: cas.iter().filter(|ca| is_ending(ca)).cloned().collect(),
            restart_pods: cas.iter().any(|ca| root.contains(ca) && is_ending(ca))
                || unfinished().any(|it| it.restart_pods),
            expired,
            hosts: plans,
            signer,
        })
    }

    pub fn is_needed(&self) -> bool {
        self.hosts.iter().any(HostPlan::is_changed)
    }

    /// What it will do, in order.
    pub fn steps(&self) -> Vec<String> {
        let names = |is_wanted: &dyn Fn(&HostPlan) -> bool| {
            let names = Vec::from_iter(
                self.hosts.iter().filter(|host| is_wanted(host)).map(|host| printable(&host.name)),
            );
            Some(some_of(&names)).filter(|_| !names.is_empty())
        };
        let leaves = self.hosts.iter().map(|host| host.leaves.len()).sum();
        let with_servers = names(&|host| host.restart_servers);
        let steps = [
            names(&HostPlan::is_changed)
                .map(|names| format!("Back up the certificates and kubeconfigs on {names}")),
            with_servers.as_ref().map(|names| format!("Back up etcd's data on {names}")),
            (!self.extended_cas.is_empty()).then(|| {
                format!(
                    "Extend these CAs by ten years, with the same keys and subjects: {}",
                    self.extended_cas.labels()
                )
            }),
            (leaves > 0).then(|| {
                format!(
                    "Reissue {}, for the same keys, on {}",
                    count(leaves, "certificate"),
                    names(&|host| !host.leaves.is_empty()).unwrap_or_default()
                )
            }),
            with_servers.map(|names| format!("Restart etcd and the API server on {names}")),
            names(&HostPlan::is_changed).map(|names| {
                format!("Restart the kubelet, and the static pods that read a changed file, on {names}")
            }),
            self.restart_pods.then(|| {
                "Publish the extended CA, and restart the workloads that were given the old one".to_owned()
            }),
            self.is_needed().then(|| "Start a new pod on every node, and delete it once it runs".to_owned()),
        ];
        steps.into_iter().flatten().collect()
    }
}

/// `cas` are those that the signer has the keys of.
fn plan_for(host: &SeenHost, cas: &Bundle) -> Result<HostPlan, String> {
    let HostState { now, inventory, is_control_plane, unfinished, .. } = &host.state;
    let expired = expired_on(host, *now);
    let is_ours = |own: &Certificate| cas.iter().any(|ca| own.is_issued_by(ca));
    let held =
        || inventory.entries.iter().flat_map(|entry| entry.certificates.iter().map(move |own| (entry, own)));
    let is_listed = |path: &str, own: &Certificate| {
        expired.iter().any(|it| it.path == path && it.not_after == own.not_after)
    };
    if let Some((entry, own)) = held().find(|(entry, own)| is_listed(&entry.path, own) && !is_ours(own)) {
        return Err(format!(
            "{} on {} has expired, and the control plane does not have the key of {}: that CA's owner must issue a new one",
            entry.path, host.name, own.issuer
        ));
    }
    let leaves = leaves_due(inventory, cas, *is_control_plane)
        .map(|(_, leaf)| leaf)
        .filter(|leaf| leaf.not_after < *now + LEAF_MARGIN);
    let is_an_old_ca =
        |own: &Certificate| own.not_after < *now + CA_MARGIN && cas.iter().any(|ca| ca.has_identity_of(own));
    let has_old_ca = held().any(|(_, own)| is_an_old_ca(own));
    let is_a_servers = |path: &str| paths::is_within(path, &inventory.layout.pki);
    Ok(HostPlan {
        name: host.name.clone(),
        is_control_plane: *is_control_plane,
        leaves: leaves.cloned().collect(),
        has_old_ca,
        is_down: !expired.is_empty() || unfinished.is_some(),
        restart_servers: *is_control_plane
            && (held().any(|(entry, own)| is_a_servers(&entry.path) && is_an_old_ca(own))
                || expired.iter().any(|it| is_a_servers(&it.path))
                || unfinished.as_ref().is_some_and(|it| it.restart_servers)),
    })
}
