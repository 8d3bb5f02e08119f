//! Runs the real driver and the real root CA rotation against a `World`, and keeps a copy of it after every write.

use std::{
    fs,
    future::pending,
    num::NonZeroUsize,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use keelwatch_kube::{Cluster, ConnectOptions, Connector, Node};
use keelwatch_results::{Finding, Name, rotation::Forecast};
use keelwatch_rotation_driver::{Driver, Error, History, Request, RotationEnd, RotationStore};
use keelwatch_testkit::memory;
use keelwatch_x509::{Bundle, Certificate};
use tempfile::TempDir;

use super::world::World;
use crate::{
    Exclusions, NewCa, Plans, RotationOptions,
    hosts::{Answers, AuditResults, Delivery, Hosts},
    protocol::Order,
    root_ca::{RootCa, RootCaActions, RootCaStage},
};

/// The world as a runner would have left it, had it been killed at that moment.
pub struct Cut {
    pub moment: String,
    pub world: World,
}

struct Recording {
    world: World,
    cuts: Vec<Cut>,
    folder: TempDir,
}

#[derive(Clone)]
pub struct Harness(Arc<Mutex<Recording>>);

impl Recording {
    fn kubeconfig_path(&self) -> std::path::PathBuf {
        self.folder.path().join("kubeconfig")
    }

    /// The runner writes this file itself, between its other writes.
    fn notice_kubeconfig(&mut self) {
        let content = fs::read_to_string(self.kubeconfig_path()).unwrap();
        if content != self.world.kubeconfig {
            self.world.kubeconfig = content;
            self.cut_after("the kubeconfig");
        }
    }

    fn cut_after(&mut self, write: &str) {
        self.cuts.push(Cut {
            moment: format!("after write {} ({write})", self.cuts.len() + 1),
            world: self.world.clone(),
        });
    }
}

impl Harness {
    pub fn new(world: World) -> Self {
        let recording = Recording { world, cuts: Vec::new(), folder: TempDir::new().unwrap() };
        fs::write(recording.kubeconfig_path(), &recording.world.kubeconfig).unwrap();
        Self(Arc::new(Mutex::new(recording)))
    }

    pub async fn run(&self, request: &Request<RootCa>) -> Result<RotationEnd, Error> {
        self.run_with(request, |_| {}).await
    }

    pub async fn run_with(
        &self,
        request: &Request<RootCa>,
        flags: impl FnOnce(&mut RotationOptions),
    ) -> Result<RotationEnd, Error> {
        let (driver, actions) = self.connect(flags).await?;
        driver.run(request, &actions, pending()).await
    }

    pub async fn plan(
        &self,
        with_hosts: bool,
        flags: impl FnOnce(&mut RotationOptions),
    ) -> Result<(Forecast, Vec<Finding>), Error> {
        let (driver, actions) = self.connect(flags).await?;
        let record = driver.store.record().await?;
        let outcome = actions
            .forecast(&driver.store, record.as_ref(), &forward(RootCaStage::Complete), with_hosts)
            .await?;
        Ok((serde_json::from_value(outcome.data["plan"].clone()).unwrap(), outcome.findings))
    }

    async fn connect(
        &self,
        flags: impl FnOnce(&mut RotationOptions),
    ) -> Result<(Driver, RootCaActions<Self>), Error> {
        let kubeconfig = self.recording().kubeconfig_path();
        let connect = ConnectOptions { kubeconfig: Some(kubeconfig.clone()), ..ConnectOptions::default() };
        let cluster = Cluster::connect_through(Arc::new(self.clone()), &connect).await.unwrap();
        let driver = Driver {
            store: RotationStore::open(&cluster, None).await?,
            history: History::new(Name::resembling("test"), None),
            runner: format!("runner-{}", jiff::Timestamp::now()),
            show_progress: |_| {},
        };
        let mut options = RotationOptions {
            force: false,
            new_ca: NewCa::Generate { expiry: None, subject: None },
            kubeconfig_out: Some(kubeconfig),
            new_keys: false,
            lifetime: None,
            search_secrets: false,
            workload_timeout: Duration::from_secs(60),
            job_timeout: Duration::from_secs(300),
            exclusions: Exclusions::default(),
        };
        flags(&mut options);
        let actions = RootCaActions::new(driver.store.cluster(), self.clone(), options);
        Ok((driver, actions))
    }

    pub fn world(&self) -> World {
        self.recording().world.clone()
    }

    pub fn change(&self, change: impl FnOnce(&mut World)) {
        change(&mut self.recording().world);
    }

    pub fn take_cuts(&self) -> Vec<Cut> {
        std::mem::take(&mut self.recording().cuts)
    }

    fn recording(&self) -> MutexGuard<'_, Recording> {
        let mut recording = self.0.lock().unwrap();
        recording.notice_kubeconfig();
        recording
    }
}

/// As TLS would, it refuses a client that does not trust every API server, or that one of them does not trust.
impl Connector for Harness {
    fn client(&self, config: kube::Config) -> Result<kube::Client, kube::Error> {
        let trusted: Bundle =
            config.root_cert.iter().flatten().map(|der| Certificate::from_der(der).unwrap()).collect();
        let client =
            Bundle::read(&STANDARD.decode(config.auth_info.client_certificate_data.unwrap()).unwrap())
                .unwrap()[0]
                .clone();
        let harness = self.clone();
        Ok(memory::client(move |call| {
            let mut recording = harness.recording();
            if call.resource != "leases" && !recording.world.accepts(&trusted, Some(&client)) {
                return recording.world.api.refuse(401, "Unauthorized");
            }
            let reply = recording.world.handle(&call);
            let is_a_renewal = call.resource == "leases" && call.method == "PUT";
            if call.is_write() && reply.code < 300 && !is_a_renewal {
                recording.cut_after(&format!("{} {}", call.method, call.resource));
            }
            reply
        }))
    }
}

impl Hosts for Harness {
    async fn send(&self, nodes: &[&Node], delivery: Delivery<'_>) -> Result<Answers, Error> {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let mut recording = self.recording();
        let mut answers = Answers::new();
        for name in nodes.iter().map(|node| node.name()) {
            let mut host = recording.world.hosts[name].clone();
            answers.insert(name.to_owned(), host.execute(&delivery, |ca| recording.world.stored_key(ca)));
            if !matches!(delivery.order, Order::Survey { .. }) {
                // A kubeconfig holds both, so either change makes it newer.
                let before = &recording.world.hosts[name];
                if (&host.leaf, &host.trusted) != (&before.leaf, &before.trusted) {
                    host.leaf_changed = recording.world.api.now();
                }
                recording.world.hosts.insert(name.to_owned(), host);
                recording.world.run_controllers();
                recording.cut_after(name);
            }
        }
        Ok(answers)
    }

    async fn running_step(&self) -> Result<Option<String>, Error> {
        Ok(None)
    }

    async fn audit(&self, _: bool) -> AuditResults {
        Vec::new()
    }
}

pub fn forward(until: RootCaStage) -> Request<RootCa> {
    Request {
        id: Some(Name::resembling("r1")),
        rollback: false,
        until,
        only_host: None,
        window: None,
        parallel_workers: NonZeroUsize::MIN,
        parallel_workloads: NonZeroUsize::MIN,
        flags: Vec::new(),
    }
}

pub fn rollback() -> Request<RootCa> {
    Request { rollback: true, ..forward(RootCaStage::Complete) }
}
