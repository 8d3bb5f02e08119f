//! Recording each node's Lease renewals.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use k8s_openapi::api::coordination::v1 as coordination;
use keelwatch_kube::{Cluster, Collection, Error, ListVersion, Watch, WatchEvent};
use tokio::time::{Instant, timeout_at};

use super::{Timeline, objects::LeaseObject};
use crate::observation::{Lease, Node, Renewal};

/// Even a single kubelet renews sooner than this.
const MAX_SILENCE: Duration = Duration::from_secs(12);

fn node_leases() -> Collection {
    Collection::namespaced::<coordination::Lease>("kube-node-lease")
}

pub struct LeaseLog<'a> {
    cluster: &'a Cluster,
    timeline: &'a Timeline,
    listed_at: ListVersion,
    leases: HashMap<String, Lease>,
    /// A node's Lease is deleted with the node.
    deleted: HashSet<String>,
}

impl<'a> LeaseLog<'a> {
    pub async fn list(cluster: &'a Cluster, timeline: &'a Timeline) -> Result<Self, Error> {
        let asked = Instant::now();
        let (objects, listed_at) = cluster.list(&node_leases()).await?;
        let mut log = Self { cluster, timeline, listed_at, leases: HashMap::new(), deleted: HashSet::new() };
        log.record_list(objects, asked);
        Ok(log)
    }

    /// Succeeds only if no renewal before `until` can have been missed.
    pub async fn watch_until(&mut self, until: Instant) -> Result<(), Error> {
        let began = Instant::now();
        let leases = node_leases();
        let mut watch = Watch::<LeaseObject>::new(self.cluster, &leases, self.listed_at.clone(), MAX_SILENCE);
        while let Ok(event) = timeout_at(until, watch.next()).await {
            match event? {
                WatchEvent::Changed { object, arrived } => self.record(object, arrived, began),
                WatchEvent::Deleted(object) => self.forget(object.metadata.name),
                WatchEvent::Relisted(objects) => self.record_list(objects, began),
            }
        }
        // A watch can fail silently, so the Leases are listed again before any node is reported as not
        // renewing.
        if self.leases.values().any(|lease| lease.renewals.len() == 1) {
            self.record_list(self.cluster.list(&node_leases()).await?.0, until);
        }
        Ok(())
    }

    /// Nodes that left during the watch are dropped. With `add_joiners`, those that joined are added.
    pub fn attach_to(mut self, mut nodes: Vec<Node>, add_joiners: bool) -> Vec<Node> {
        nodes.retain(|node| !self.deleted.contains(&node.name));
        for node in &mut nodes {
            node.lease = self.leases.remove(&node.name);
        }
        // A Lease that has no node and is not being renewed is left over from a deleted node.
        let joiners =
            self.leases.into_iter().filter(|(_, lease)| add_joiners && lease.renewals.iter().any(|r| r.live));
        nodes.extend(joiners.map(|(name, lease)| Node { name, lease: Some(lease), ..Default::default() }));
        nodes
    }

    fn record_list(&mut self, objects: Vec<LeaseObject>, current_at: Instant) {
        let present: HashSet<_> = objects.iter().map(|object| &object.metadata.name).collect();
        let gone: Vec<_> = self.leases.keys().filter(|name| !present.contains(name)).cloned().collect();
        gone.into_iter().for_each(|name| self.forget(name));
        objects.into_iter().for_each(|object| self.record(object, None, current_at));
    }

    fn record(&mut self, object: LeaseObject, arrived: Option<Instant>, current_at: Instant) {
        let Some(stamped) = object.stamped() else { return };
        let seen = self.timeline.at(arrived.unwrap_or_else(Instant::now));
        let renewal = Renewal { stamped, written: object.written(), seen, live: arrived.is_some() };
        let duration = object.duration();
        let checked = self.timeline.at(current_at);
        self.deleted.remove(&object.metadata.name);
        let lease = self.leases.entry(object.metadata.name).or_insert(Lease {
            duration,
            renewals: Vec::new(),
            checked,
        });
        lease.checked = lease.checked.max(checked);
        // Other changes, such as to a label, are not renewals.
        if lease.renewals.last().is_none_or(|last| last.stamped != stamped) {
            lease.renewals.push(renewal);
        }
    }

    fn forget(&mut self, name: String) {
        self.leases.remove(&name);
        self.deleted.insert(name);
    }
}
