//! A made-up kind of rotation, and a cluster in memory to run it on.

use std::{
    cell::RefCell,
    fmt,
    future::pending,
    num::NonZeroUsize,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use jiff::Timestamp;
use keelwatch_kube::{Cluster, ConnectOptions, Connector};
use keelwatch_results::{
    Name, Run,
    rotation::{ROTATION_RECORD, RotationData},
};
use keelwatch_testkit::memory::{self, Call, MemoryApi, Reply};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::*;

#[derive(Clone)]
pub struct Password;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PasswordStage {
    Start,
    HostsAcceptBoth,
    PodsUseNew,
    Complete,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Generations {
    from: u32,
    to: u32,
}

impl fmt::Display for PasswordStage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

const fn stage(name: PasswordStage, targets: Targets, change: &'static str) -> Stage<Password> {
    Stage { name, gate: &[], prepare: &[], targets, change, verify: &[], finish: &[] }
}

impl Kind for Password {
    const NAME: &'static str = "password";
    const STAGES: &'static [Stage<Self>] = &[
        stage(PasswordStage::Start, Targets::Cluster, "start"),
        Stage {
            gate: &["gate"],
            prepare: &["prepare"],
            verify: &["verify"],
            finish: &["finish"],
            ..stage(PasswordStage::HostsAcceptBoth, Targets::Hosts, "accept")
        },
        stage(PasswordStage::PodsUseNew, Targets::Workloads, "restart"),
        Stage { gate: &["last-gate"], ..stage(PasswordStage::Complete, Targets::Cluster, "drop") },
    ];

    type StageName = PasswordStage;
    type Check = &'static str;
    type Change = &'static str;
    type Credentials = Generations;

    fn turn_back(record: &mut Record<Self>, _: Timestamp) -> Result<PasswordStage, Error> {
        std::mem::swap(&mut record.credentials.from, &mut record.credentials.to);
        Ok(PasswordStage::Start)
    }

    fn describe(record: &Record<Self>, data: &mut RotationData) {
        data.to_id = Some(record.credentials.to.to_string());
    }
}

type Hook<'a> = Box<dyn Fn(&str) -> Result<(), Error> + 'a>;

/// Writes down each call as "WHAT TARGET", and passes it to a hook that may fail it.
pub struct Script<'a> {
    pub calls: RefCell<Vec<String>>,
    pub workloads: usize,
    hook: Hook<'a>,
}

impl<'a> Script<'a> {
    pub fn new(hook: impl Fn(&str) -> Result<(), Error> + 'a) -> Self {
        Self { calls: RefCell::default(), workloads: 1, hook: Box::new(hook) }
    }

    pub fn plain() -> Self {
        Self::new(|_| Ok(()))
    }

    pub fn failing_at(call: &'a str, error: fn(String) -> Error) -> Self {
        Self::new(move |made| if made == call { Err(error("planted".to_owned())) } else { Ok(()) })
    }

    fn call(&self, call: String) -> Result<(), Error> {
        self.calls.borrow_mut().push(call.clone());
        (self.hook)(&call)
    }
}

impl Actions<Password> for Script<'_> {
    async fn validate(&self, _: &Rotation<'_, Password>, _: &Decision) -> Result<(), Error> {
        Ok(())
    }

    async fn resume(&self, _: &Rotation<'_, Password>) -> Result<(), Error> {
        self.call("resume".to_owned())
    }

    async fn check(&self, _: &Rotation<'_, Password>, check: &'static str) -> Result<(), Error> {
        self.call(check.to_owned())
    }

    async fn change(
        &self,
        rotation: &Rotation<'_, Password>,
        change: &'static str,
        target: &str,
    ) -> Result<(), Error> {
        tokio::time::sleep(Duration::from_secs(3)).await;
        self.call(format!("{change} {target}"))?;
        if change == "start" {
            rotation.store.store_key("old", b"secret").await?;
            rotation.create_record(
                Generations { from: 1, to: 2 },
                &rotation.cluster().nodes(None).await.unwrap(),
            );
        }
        Ok(())
    }

    async fn workloads(&self, _: &Rotation<'_, Password>) -> Result<Vec<String>, Error> {
        Ok((0..self.workloads).map(|number| format!("app-{number}")).collect())
    }

    async fn last_hosts(&self) -> Vec<String> {
        vec!["cp1".to_owned()]
    }
}

thread_local! {
    /// Each progress line that a driver on this thread has shown.
    pub static SHOWN: RefCell<Vec<String>> = RefCell::default();
}

type Intercept = Box<dyn FnMut(&mut MemoryApi, &Call) -> Option<Reply> + Send>;

#[derive(Clone, Default)]
pub struct TestCluster {
    api: Arc<Mutex<MemoryApi>>,
    intercept: Arc<Mutex<Option<Intercept>>>,
}

impl Connector for TestCluster {
    fn client(&self, _: kube::Config) -> Result<kube::Client, kube::Error> {
        let cluster = self.clone();
        Ok(memory::client(move |call| {
            let mut api = cluster.api();
            let intercepted =
                cluster.intercept.lock().unwrap().as_mut().and_then(|intercept| intercept(&mut api, &call));
            intercepted.unwrap_or_else(|| api.handle(&call))
        }))
    }
}

impl TestCluster {
    /// Two control-plane nodes, and this many workers.
    pub fn new(workers: usize) -> Self {
        let cluster = Self::default();
        ["cp1", "cp2"].iter().for_each(|name| cluster.api().add_node(name, true));
        (1..=workers).for_each(|number| cluster.api().add_node(&format!("w{number}"), false));
        cluster
    }

    pub fn api(&self) -> MutexGuard<'_, MemoryApi> {
        self.api.lock().unwrap()
    }

    pub fn intercept(&self, intercept: impl FnMut(&mut MemoryApi, &Call) -> Option<Reply> + Send + 'static) {
        *self.intercept.lock().unwrap() = Some(Box::new(intercept));
    }

    /// The data of the rotation's ConfigMap.
    pub fn stored(&self) -> Value {
        self.api()
            .get("configmaps", ROTATION_RECORD, ROTATION_RECORD)
            .map_or(Value::Null, |object| object["data"].clone())
    }

    pub fn edit_stored(&self, data: Value) {
        self.api().put("configmaps", ROTATION_RECORD, ROTATION_RECORD, json!({"data": data}));
    }

    pub fn has_keys(&self) -> bool {
        self.api().get("secrets", ROTATION_RECORD, ROTATION_RECORD).is_some()
    }

    pub async fn driver(&self) -> Driver {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, memory::kubeconfig(json!({}), json!({})).to_string()).unwrap();
        let options =
            ConnectOptions { kubeconfig: Some(file.path().to_owned()), ..ConnectOptions::default() };
        let cluster = Cluster::connect_through(Arc::new(self.clone()), &options).await.unwrap();
        Driver {
            store: RotationStore::open(&cluster, None).await.unwrap(),
            history: History::new(Name::resembling("test"), None),
            runner: format!("runner-{}", fastrand::u64(..)),
            show_progress: |line| SHOWN.with_borrow_mut(|shown| shown.push(line())),
        }
    }

    pub async fn run(&self, request: &Request<Password>, script: &Script<'_>) -> Result<RotationEnd, Error> {
        self.driver().await.run(request, script, pending()).await
    }

    pub async fn run_until(&self, until: PasswordStage) {
        assert_eq!(self.run(&request(until), &Script::plain()).await.unwrap().ending, Ending::Reached);
    }
}

pub fn request(until: PasswordStage) -> Request<Password> {
    Request {
        id: Some(Name::resembling("r1")),
        rollback: false,
        until,
        only_host: None,
        window: None,
        parallel_workers: NonZeroUsize::MIN,
        parallel_workloads: NonZeroUsize::MIN,
        flags: vec!["--exclude".to_owned(), "secret/a/*".to_owned()],
    }
}

pub async fn saved_history(driver: &Driver) -> Vec<Run> {
    let saved = RefCell::new(Vec::new());
    let commit = async |runs| {
        saved.borrow_mut().extend(runs);
        Ok::<_, String>(())
    };
    driver.history.save(&commit).await.unwrap();
    saved.take()
}
