//! Keeps a rotation's hosts in line with the cluster's nodes, which join and leave while it runs.

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use keelwatch_kube::Node;
use keelwatch_results::text::some_of;
use tokio::{sync::Mutex, time::Instant};

use crate::{Actions, Error, Kind, Record, Rotation, Stage, Targets, Wait, cannot};

/// A node is briefly not Ready after its kubelet restarts.
const READY_TIME: Duration = Duration::from_secs(45);
/// A node that has just joined must first start its network plugin.
const JOIN_TIME: Duration = Duration::from_secs(600);

pub(crate) struct NodeTracker<K: Kind> {
    checked: Cell<Option<Instant>>,
    /// A stage that is not yet on record as done, but that every listed host has finished.
    verifying: Cell<Option<K::StageName>>,
    /// Nodes that are being removed, and whose Jobs have failed.
    given_up: RefCell<BTreeSet<String>>,
    /// Workers are changed side by side, and only one of those steps may take in new nodes.
    taking_in: Mutex<()>,
}

impl<K: Kind> Default for NodeTracker<K> {
    fn default() -> Self {
        Self {
            checked: Cell::default(),
            verifying: Cell::default(),
            given_up: RefCell::default(),
            taking_in: Mutex::default(),
        }
    }
}

impl<K: Kind> Rotation<'_, K> {
    /// Returns the nodes, once all are Ready. Any that has joined is first taken through the stages so far.
    pub async fn current_nodes(&self, actions: &impl Actions<K>) -> Result<Vec<Node>, Error> {
        let _turn = self.nodes.taking_in.lock().await;
        let nodes = self.ready_nodes().await?;
        let is_unknown = |host: &&String| nodes.iter().all(|node| node.name() != *host);
        if let Some(host) = self.request.only_host.as_ref().filter(is_unknown) {
            return Err(Error::Refused(format!(
                "--host: there is no node {host} for this rotation to change"
            )));
        }
        let joined = self.update(|record| record.sync_hosts(&nodes)).await?;
        if !joined.is_empty() {
            tracing::info!(
                "These nodes have joined, and are taken through the stages so far: {}",
                some_of(&joined)
            );
        }
        let reached = self.nodes.verifying.get().max(Some(self.read(|record| record.done)?));
        for stage in
            K::STAGES.iter().filter(|stage| stage.targets == Targets::Hosts && Some(stage.name) <= reached)
        {
            let behind = |record: &Record<K>| {
                Vec::from_iter(record.hosts_waiting_for(stage.name).map(|(name, _)| name.clone()))
            };
            for name in self.read(behind)? {
                Box::pin(self.change_host(actions, stage, &name)).await.map_err(|error| match error {
                    Error::Failed(cause) => {
                        Error::Failed(format!("{name} has joined, and failed {}: {cause}", stage.name))
                    }
                    other => other,
                })?;
            }
        }
        self.nodes.checked.set(Some(Instant::now()));
        self.read(|record| nodes.into_iter().filter(|node| record.hosts.contains_key(node.name())).collect())
    }

    /// Call it when a host's Job has failed. If its node is gone or going, the rotation continues without it.
    pub async fn drop_host_if_leaving(&self, name: &str) -> Result<bool, Error> {
        let node = self.cluster().node(name).await.map_err(cannot(format!("read the node {name}")))?;
        let is_leaving = node.is_none_or(|node| node.is_being_removed());
        if is_leaving {
            tracing::info!("{name} is leaving the cluster, so the rotation continues without it");
            self.nodes.given_up.borrow_mut().insert(name.to_owned());
            if self.has_record() {
                self.update(|record| record.drop_host(name)).await?;
            }
        }
        Ok(is_leaving)
    }

    pub(crate) async fn change_host(
        &self,
        actions: &impl Actions<K>,
        stage: &Stage<K>,
        name: &str,
    ) -> Result<(), Error> {
        if !self.read(|record| record.hosts.contains_key(name))? {
            return Ok(());
        }
        self.update(|record| record.begin(stage, Some(name), self.whole_seconds())).await?;
        self.report_begun(Some(name));
        self.log_progress();
        match actions.change(self, stage.change, name).await {
            Ok(()) => self.update(|record| record.finish_host(stage, name, self.whole_seconds())).await,
            Err(Error::Failed(_)) if self.drop_host_if_leaving(name).await? => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub(crate) fn has_checked_nodes_within(&self, age: Duration) -> bool {
        self.nodes.checked.get().is_some_and(|checked| checked.elapsed() <= age)
    }

    pub(crate) fn set_verifying(&self, stage: Option<K::StageName>) {
        self.nodes.verifying.set(stage);
    }

    /// A node that is being removed counts only while it still works. One that joins during the wait is left for the
    /// next call, so that a steady stream of them cannot hold the rotation up.
    async fn ready_nodes(&self) -> Result<Vec<Node>, Error> {
        let first_listed = OnceCell::new();
        let down_since = RefCell::new(BTreeMap::new());
        self.wait_for(JOIN_TIME, async || {
            let mut nodes = self.cluster().nodes(None).await.map_err(cannot("list nodes"))?;
            let first_listed = first_listed
                .get_or_init(|| BTreeSet::from_iter(nodes.iter().map(|node| node.uid().to_owned())));
            let is_gone = |node: &Node| {
                node.is_being_removed()
                    && (!node.is_ready() || self.nodes.given_up.borrow().contains(node.name()))
            };
            nodes.retain(|node| first_listed.contains(node.uid()) && !is_gone(node));
            nodes.retain(|node| K::CHANGES_WORKERS || node.is_control_plane());
            if !nodes.iter().any(Node::is_control_plane) {
                return Err(Error::Failed("the API server lists no control-plane node".to_owned()));
            }
            let down: Vec<_> = nodes.iter().filter(|node| !node.is_ready()).collect();
            if down.is_empty() {
                return Ok(Wait::Ready(nodes));
            }
            let names = Vec::from_iter(down.iter().map(|node| node.name()));
            let problem = format!("these nodes are down, and would be locked out: {}", some_of(&names));
            let mut down_since = down_since.borrow_mut();
            down_since.retain(|name: &String, _| names.contains(&name.as_str()));
            for node in down {
                let since = down_since.entry(node.name().to_owned()).or_insert_with(Instant::now);
                let is_joining = node.created().is_some_and(|created| created + JOIN_TIME > self.now());
                if since.elapsed() > READY_TIME && !is_joining {
                    return Err(Error::Failed(format!("after {} s, {problem}", READY_TIME.as_secs())));
                }
            }
            Ok(Wait::Waiting(problem))
        })
        .await
    }
}
