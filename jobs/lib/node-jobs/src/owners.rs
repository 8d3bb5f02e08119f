//! The Jobs that own a run's DaemonSets and Service, so that Kubernetes removes them if the run is killed.
//!
//! The owner of the host network's agents is named after their port, which makes it a lock on that port.

use std::time::Duration;

use keelwatch_kube::Owner;
use keelwatch_results::network::Network;
use tokio::time::{Instant, sleep};

use crate::{Error, Fleet, cannot, pod};

/// An owner expires this long after its last renewal.
const EXPIRY: Duration = Duration::from_secs(60);
/// The agents of a watch must outlast a restart of the API server.
const STANDING_EXPIRY: Duration = Duration::from_secs(300);
const RENEWAL: Duration = Duration::from_secs(10);
/// This allows time for the owner of a killed sweep to be deleted after its deadline.
const TURN_MARGIN: Duration = Duration::from_secs(40);

#[derive(Clone)]
pub struct NetworkOwner {
    network: Network,
    job: Owner,
    created: Instant,
    lifetime: Duration,
}

pub fn port_lock(port: u16) -> String {
    format!("keelwatch-agent-port-{port}")
}

impl Fleet {
    /// Keeps the agents from expiring while `work` runs.
    pub async fn keep_alive_during<T>(&self, work: impl Future<Output = T>) -> T {
        let renewing = async {
            loop {
                sleep(RENEWAL).await;
                let owners = self.owners.borrow().clone();
                for owner in &owners {
                    self.renew(owner).await;
                }
            }
        };
        tokio::select! {
            result = work => result,
            never = renewing => never,
        }
    }

    /// Waits for another sweep to release the port for as long as this sweep could take.
    pub(crate) async fn create_owner(
        &self,
        network: Network,
        lifetime: Duration,
        progress: &dyn Fn(&str),
    ) -> Result<Owner, Error> {
        let port = self.options.port;
        let name = match network {
            Network::Host => port_lock(port),
            Network::Pod => self.object_name("owner"),
        };
        let jobs = self.jobs_on(network);
        let give_up = Instant::now() + lifetime + TURN_MARGIN;
        let mut has_waited = false;
        let job = loop {
            let labels = pod::labels(&self.options, network, false);
            let pod = self.agent_pod(network, lifetime);
            match jobs.create_owner(&name, labels, pod, lifetime).await {
                Ok(job) => break job,
                Err(cause) if !cause.is_status(409) => return Err(cannot("create Jobs", jobs)(cause)),
                Err(cause) if Instant::now() >= give_up => {
                    let action =
                        "get the agents' port from another sweep (choose a different one with --agent-port)";
                    return Err(cannot(action, jobs)(cause));
                }
                Err(_) => {
                    if !std::mem::replace(&mut has_waited, true) {
                        progress(&format!("Waiting for another sweep to release port {port}"));
                    }
                    sleep(Duration::from_secs(2)).await;
                }
            }
        };
        let owner = NetworkOwner { network, job: job.clone(), created: Instant::now(), lifetime };
        self.renew(&owner).await;
        self.owners.borrow_mut().push(owner);
        Ok(job)
    }

    pub(crate) fn owner_of(&self, network: Network) -> Option<Owner> {
        self.owners.borrow().iter().find(|owner| owner.network == network).map(|owner| owner.job.clone())
    }

    /// Without the right to patch Jobs, the owner keeps the whole lifetime with which it was created.
    async fn renew(&self, NetworkOwner { network, job, created, lifetime }: &NetworkOwner) {
        let expiry = if self.is_standing { STANDING_EXPIRY } else { EXPIRY };
        let lifetime = (created.elapsed() + expiry).min(*lifetime);
        if let Err(error) = self.jobs_on(*network).set_lifetime(job, lifetime).await {
            tracing::debug!("cannot renew the agents' owner: {error}");
        }
    }
}
