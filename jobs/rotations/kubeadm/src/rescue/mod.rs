//! `keelwatch rescue`: brings back a cluster whose certificates have expired. docs/rescue.md is the user's runbook.
//!
//! No Job can start, so each host runs `host::rescue` through a command such as ssh. Only certificates travel: the keys
//! stay where they are, and one control-plane host signs for all.

mod own_kubeconfig;
pub(crate) mod plan;
pub(crate) mod protocol;
mod via;

use std::{fmt::Write, path::PathBuf};

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use keelwatch_results::text::{printable, time};
use keelwatch_x509::{Bundle, issue::BACKDATE};
use serde::Serialize;

use self::{
    own_kubeconfig::OwnKubeconfig,
    plan::{CA_MARGIN, Expired, HostPlan, RescuePlan, SeenHost, clock_problem, expired_on},
    protocol::{RescueAnswer, RescueOrder},
    via::{Connection, Payload},
};
use crate::task::Signing;

/// sshd starts refusing beyond ten connections that have not logged in yet, and a jump host sees them all.
const HOSTS_AT_ONCE: usize = 8;
const RESTART_SECONDS: u64 = 150;
/// At a console, the usual reason for a wait is that the other hosts have not been rescued yet.
const CONSOLE_RESTART_SECONDS: u64 = 60;
const AT_A_WORKERS_CONSOLE: &str = "This is a worker, and only the control plane can sign. Run `keelwatch rescue` on a \
    control-plane host first. It prints the command to run here.";
const AT_THE_FIRST_CONSOLE: &str = "If the cluster has other control-plane hosts, run `keelwatch rescue` on each of them now: etcd \
    needs a majority. The last one prints what to run on the workers.";

pub struct RescueOptions {
    /// With none, it is this machine that is rescued.
    pub hosts: Vec<String>,
    pub via: String,
    pub kubeconfig_out: Option<PathBuf>,
    pub lifetime: Option<std::time::Duration>,
    /// The bootstrap token that a rescue at a control-plane host's console has printed.
    pub token: Option<String>,
    pub trust_clocks: bool,
}

pub struct Rescue {
    options: RescueOptions,
    connections: Vec<Connection>,
    seen: Vec<SeenHost>,
    plan: RescuePlan,
    pub summary: RescueSummary,
}

#[derive(Default, Serialize)]
pub struct RescueSummary {
    pub expired: Vec<Expired>,
    /// What the rescue does, in order. There are none on a cluster that needs no rescue.
    pub steps: Vec<String>,
    /// All the steps were carried out.
    pub rescued: bool,
    pub backups: Vec<String>,
    pub notes: Vec<String>,
    /// Why the cluster does not work yet, and what to do.
    pub left_to_do: Vec<String>,
}

impl Rescue {
    /// It contacts no host.
    pub fn new(options: RescueOptions) -> Result<Self, String> {
        let mut connections: Vec<Connection> = Vec::new();
        for host in &options.hosts {
            if connections.iter().all(|known| known.name != *host) {
                connections.push(Connection::through(&options.via, host)?);
            }
        }
        if connections.is_empty() {
            connections.push(Connection::to_this_machine()?);
        }
        Ok(Self {
            options,
            connections,
            seen: Vec::new(),
            plan: RescuePlan::default(),
            summary: RescueSummary::default(),
        })
    }

    /// Reads every host, and fills in what has expired and what to do. It changes no certificate and no process.
    pub async fn examine(&mut self) -> Result<(), String> {
        let payload = Payload::default();
        let look = async |connection: &mut Connection| {
            connection.prepare(&payload).await?;
            let asked = Timestamp::now();
            let state = connection.ask(RescueOrder::Look).await?.state;
            Ok::<_, String>(SeenHost {
                name: connection.name.clone(),
                state,
                asked_between: [asked, Timestamp::now()],
            })
        };
        self.seen =
            stream::iter(self.connections.iter_mut().map(look)).buffered(HOSTS_AT_ONCE).try_collect().await?;
        if let Some(problem) = clock_problem(&self.seen).filter(|_| !self.options.trust_clocks) {
            return Err(format!(
                "{problem}. Set the wrong clock right first, or give --trust-clocks if the hosts' are right"
            ));
        }
        if self.is_at_a_workers_console() {
            self.plan_to_rejoin();
            return Ok(());
        }
        self.plan = RescuePlan::of(&self.seen)?;
        self.own_kubeconfig()?;
        self.summary.steps = self.plan.steps();
        self.summary.expired = std::mem::take(&mut self.plan.expired);
        Ok(())
    }

    /// A step that fails on a host is no error: the summary has it, and the same command continues.
    pub async fn carry_out(&mut self) -> Result<(), String> {
        let done = match (&self.options.token, self.summary.steps.is_empty()) {
            (_, true) => return self.confirm_health().await,
            (Some(token), _) if self.is_at_a_workers_console() => self.rejoin(token.clone()).await,
            _ => self.rescue().await,
        };
        self.summary.left_to_do.extend(done.err());
        self.summary.rescued = self.summary.left_to_do.is_empty();
        if self.summary.rescued {
            self.ask_each(|_| Some(RescueOrder::Forget), HOSTS_AT_ONCE).await?;
        }
        Ok(())
    }

    pub async fn remove_copies(&self) {
        stream::iter(&self.connections).for_each_concurrent(HOSTS_AT_ONCE, Connection::remove_copy).await;
    }

    async fn rescue(&mut self) -> Result<(), String> {
        let signed = self.sign().await?;
        self.back_up_and_replace(&signed).await?;
        self.restart_control_plane().await?;
        tracing::info!("Restarting the workers' kubelets");
        self.ask_each(
            |host| (!host.is_control_plane && host.is_changed()).then_some(self.restart()),
            HOSTS_AT_ONCE,
        )
        .await?;
        self.finish().await
    }

    async fn sign(&mut self) -> Result<Bundle, String> {
        let signer = &self.seen[self.plan.signer].state;
        let mut signing = Signing {
            certificates: self.plan.hosts.iter().flat_map(|host| host.leaves.to_vec()).collect(),
            not_before: signer.now - BACKDATE,
            lifetime: self.options.lifetime,
            extend_cas_before: Some(if self.plan.is_needed() {
                signer.now + CA_MARGIN
            } else {
                Timestamp::UNIX_EPOCH
            }),
            request: None,
        };
        let own = self.own_kubeconfig()?;
        own.iter().try_for_each(|own| own.add_to(&mut signing, signer.now))?;
        let signed = self.connections[self.plan.signer].ask(RescueOrder::Sign(signing)).await?.signed;
        if own.map(|own| own.write(&signed)).transpose()? == Some(true) {
            self.summary.notes.extend(
                self.options
                    .kubeconfig_out
                    .iter()
                    .map(|path| format!("{} has the new certificates.", path.display())),
            );
        }
        Ok(signed)
    }

    /// Every host has its new files before any is restarted, so that none meets a peer that it would reject.
    async fn back_up_and_replace(&mut self, signed: &Bundle) -> Result<(), String> {
        tracing::info!("Backing up, and replacing the certificates");
        let replace = |host: &HostPlan| {
            let is_its_own = |new: &&_| host.leaves.iter().any(|old| old.has_identity_of(new));
            let own = signed.iter().filter(|new| is_its_own(new) || new.is_ca && host.has_old_ca);
            host.is_changed().then(|| RescueOrder::Replace {
                certificates: own.cloned().collect(),
                restart_servers: host.restart_servers,
                restart_pods: self.plan.restart_pods,
            })
        };
        let answers = self.ask_each(replace, HOSTS_AT_ONCE).await?;
        self.summary.backups.extend(
            answers.into_iter().filter_map(|(name, answer)| Some(format!("{} on {name}", answer.backup?))),
        );
        Ok(())
    }

    /// The hosts that are down restart together, because none works until a majority of etcd does. Those that still
    /// work go one at a time.
    async fn restart_control_plane(&self) -> Result<(), String> {
        tracing::info!("Restarting the control plane");
        let restart = async {
            self.ask_each(
                |host| (host.is_control_plane && host.is_down).then_some(self.restart()),
                usize::MAX,
            )
            .await?;
            self.ask_each(|host| (host.is_control_plane && !host.is_down).then_some(self.restart()), 1).await
        };
        restart.await.map(drop).map_err(|cause| {
            if self.is_at_a_console() { format!("{cause}. {AT_THE_FIRST_CONSOLE}") } else { cause }
        })
    }

    async fn finish(&mut self) -> Result<(), String> {
        tracing::info!("Waiting for the nodes and the workloads, and for a new pod on every node");
        let order = RescueOrder::Finish {
            restart_pods: self.plan.restart_pods,
            at_a_console: self.is_at_a_console(),
        };
        let answer = self.connections[self.plan.signer].ask(order).await?;
        self.summary.notes.extend(answer.notes);
        self.summary.left_to_do.extend(answer.left_to_do);
        Ok(())
    }

    /// Nothing has expired, which is not the same as working.
    async fn confirm_health(&mut self) -> Result<(), String> {
        if !self.summary.left_to_do.is_empty() {
            return Ok(());
        } else if self.own_kubeconfig()?.is_some() {
            self.sign().await?;
        }
        for connection in &self.connections {
            let problems = connection.ask(RescueOrder::CheckHealth).await?.health_problems;
            self.summary.left_to_do.extend(problems.first().map(|problem| {
                format!("On {}, {problem}. No expired certificate explains that.", connection.name)
            }));
        }
        // A node that was not named may be the one that has expired.
        if self.summary.left_to_do.is_empty() && self.seen[self.plan.signer].state.is_control_plane {
            let order = RescueOrder::FindSilentNodes { at_a_console: self.is_at_a_console() };
            self.summary.left_to_do = self.connections[self.plan.signer].ask(order).await?.left_to_do;
        }
        Ok(())
    }

    fn plan_to_rejoin(&mut self) {
        let host = &self.seen[0];
        self.summary.expired = expired_on(host, host.state.now);
        match &self.options.token {
            _ if self.summary.expired.is_empty() && host.state.unfinished.is_none() => {}
            None => self.summary.left_to_do.push(AT_A_WORKERS_CONSOLE.to_owned()),
            Some(_) => {
                let steps = [
                    "Back up the certificates and kubeconfigs",
                    "Fetch the CA, and accept it if it has this host's CA's key",
                    "Restart the kubelet, which requests a certificate with the token",
                ];
                self.summary.steps = steps.map(str::to_owned).into();
            }
        }
    }

    async fn rejoin(&mut self, token: String) -> Result<(), String> {
        let answer = self.connections[0].ask(RescueOrder::Rejoin { token }).await?;
        self.summary.backups.extend(answer.backup);
        self.summary.notes.push(
            "Once every worker is done, run `keelwatch rescue` on the control-plane host again, to finish."
                .to_owned(),
        );
        Ok(())
    }

    fn own_kubeconfig(&self) -> Result<Option<OwnKubeconfig>, String> {
        let Some(path) = &self.options.kubeconfig_out else { return Ok(None) };
        let signer = Some(&self.seen[self.plan.signer].state).filter(|state| state.is_control_plane);
        OwnKubeconfig::read(path, signer.ok_or("--kubeconfig-out needs a control-plane host")?).map(Some)
    }

    /// Every host that has an order finishes it, even if another fails.
    async fn ask_each(
        &self,
        order_for: impl Fn(&HostPlan) -> Option<RescueOrder>,
        at_once: usize,
    ) -> Result<Vec<(String, RescueAnswer)>, String> {
        let nothing = HostPlan::default();
        let plans = self.plan.hosts.iter().chain(std::iter::repeat(&nothing));
        let orders = Vec::from_iter(
            self.connections
                .iter()
                .zip(plans)
                .filter_map(|(connection, plan)| Some((connection, order_for(plan)?))),
        );
        let at_once = at_once.min(orders.len()).max(1);
        let ask = async |(connection, order): (&Connection, RescueOrder)| {
            Ok((connection.name.clone(), connection.ask(order).await?))
        };
        let answers: Vec<Result<_, String>> =
            stream::iter(orders.into_iter().map(ask)).buffered(at_once).collect().await;
        let failures = Vec::from_iter(answers.iter().filter_map(|answer| answer.as_ref().err().cloned()));
        if failures.is_empty() { answers.into_iter().collect() } else { Err(failures.join("; ")) }
    }

    fn restart(&self) -> RescueOrder {
        RescueOrder::Restart {
            seconds: if self.is_at_a_console() { CONSOLE_RESTART_SECONDS } else { RESTART_SECONDS },
        }
    }

    fn is_at_a_console(&self) -> bool {
        self.options.hosts.is_empty()
    }

    fn is_at_a_workers_console(&self) -> bool {
        self.is_at_a_console() && self.seen.iter().all(|host| !host.state.is_control_plane)
    }
}

impl RescueSummary {
    /// What has expired, and what a rescue will do.
    pub fn plan_text(&self) -> String {
        let mut text = String::new();
        for on_one_host in self.expired.chunk_by(|a, b| a.host == b.host) {
            let _ = writeln!(text, "Expired on {}:", on_one_host[0].host);
            for Expired { path, subject, not_after, .. } in on_one_host {
                let _ = writeln!(text, "  {}  {}  {}", time(*not_after), printable(path), printable(subject));
            }
        }
        text += match (self.expired.is_empty(), self.steps.is_empty()) {
            (true, true) => "Nothing has expired on the hosts that were read.\n",
            (true, false) => "An earlier rescue did not finish. This one will:\n",
            (false, false) => "\nThe rescue will:\n",
            (false, true) => "",
        };
        text.extend(
            self.steps.iter().zip(1..).map(|(step, number)| format!("  {number}. {}\n", printable(step))),
        );
        text
    }

    pub fn outcome_text(&self) -> String {
        let backups = self.backups.iter().map(|place| format!("Backup: {place}"));
        let ending = match (self.rescued, self.steps.is_empty()) {
            (true, _) => Some("Rescued. The backups hold keys, so delete them once you no longer need them."),
            (false, false) => Some("The rescue is not finished. The same command continues it."),
            (false, true) => None,
        };
        let lines =
            backups.chain(self.notes.clone()).chain(self.left_to_do.clone()).chain(ending.map(str::to_owned));
        lines.map(|line| printable(&line) + "\n").collect()
    }
}
