//! Finding the cluster as kubectl would.

use std::{
    env,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock, PoisonError, RwLock, atomic::AtomicBool},
    time::Duration,
};

use async_recursion::async_recursion as boxed;
use kube::Config;

use crate::{Error, kubeconfig};

const IN_POD_VARIABLE: &str = "KUBERNETES_SERVICE_HOST";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// This is long enough for an exec plugin that has to log in through a browser.
const CREDENTIALS_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, Clone, Default)]
pub struct ConnectOptions {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub namespace: Option<String>,
}

impl ConnectOptions {
    /// Whether a cluster is selected by a flag, by a kubeconfig that exists, or by running in a pod.
    pub fn names_a_cluster(&self) -> bool {
        !self.files().is_empty() || self.context.is_some() || env::var_os(IN_POD_VARIABLE).is_some()
    }

    pub fn all_contexts(&self) -> Result<Vec<String>, Error> {
        let names = kubeconfig::context_names(&self.files()).map_err(Error::Kubeconfig)?;
        if names.is_empty() { Err(no_kubeconfig()) } else { Ok(names) }
    }

    pub fn files(&self) -> Vec<PathBuf> {
        kubeconfig_files(self.kubeconfig.as_deref())
    }
}

/// Opens connections to an API server. Tests implement it with an in-memory server.
pub trait Connector: Send + Sync {
    /// It may block, because an exec plugin runs here.
    fn client(&self, config: Config) -> Result<kube::Client, kube::Error>;
}

struct OverTheNetwork;

impl Connector for OverTheNetwork {
    fn client(&self, config: Config) -> Result<kube::Client, kube::Error> {
        crate::client::build(config)
    }
}

#[derive(Clone)]
pub struct Cluster {
    connector: Arc<dyn Connector>,
    /// The client is shared, so that new credentials reach every clone.
    pub(crate) client: Arc<RwLock<kube::Client>>,
    pub(crate) config: Config,
    pub(crate) has_answered: Arc<AtomicBool>,
    expected_outage: Arc<OnceLock<Duration>>,
    context: Option<String>,
}

impl Cluster {
    /// Reads the kubeconfig and gets credentials. It sends nothing to the cluster.
    pub async fn connect(options: &ConnectOptions) -> Result<Self, Error> {
        Self::connect_through(Arc::new(OverTheNetwork), options).await
    }

    #[boxed(?Send)]
    pub async fn connect_through(
        connector: Arc<dyn Connector>,
        options: &ConnectOptions,
    ) -> Result<Self, Error> {
        let files = options.files();
        let (mut config, context) = if files.is_empty() && options.context.is_none() {
            (in_pod_config()?, None)
        } else {
            let (config, context) = load(&files, options.context.as_deref()).await?;
            (config, Some(context))
        };
        if let Some(namespace) = &options.namespace {
            config.default_namespace.clone_from(namespace);
        }
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        // A hidden retry would look like a slow response to anything that times one.
        config.default_retry = false;
        Self::new(connector, config, context).await
    }

    /// Returns a client for the same server that sends no credentials and checks no certificate, for
    /// diagnosing TLS.
    pub async fn anonymous(&self) -> Result<Self, Error> {
        let mut config = self.config.clone();
        config.auth_info = Default::default();
        config.headers.clear();
        config.accept_invalid_certs = true;
        self.with_config(config).await
    }

    /// A separate client for the same server.
    #[boxed(?Send)]
    pub(crate) async fn with_config(&self, config: Config) -> Result<Self, Error> {
        Self::new(Arc::clone(&self.connector), config, self.context.clone()).await
    }

    async fn new(
        connector: Arc<dyn Connector>,
        config: Config,
        context: Option<String>,
    ) -> Result<Self, Error> {
        let client = build_client(Arc::clone(&connector), config.clone()).await?;
        Ok(Self {
            connector,
            client: Arc::new(client.into()),
            config,
            has_answered: Arc::default(),
            expected_outage: Arc::default(),
            context,
        })
    }

    /// Makes this client, its clones and their Leases wait this long for an API server that is being restarted.
    pub fn expect_outages_of(&self, length: Duration) {
        self.expected_outage.get_or_init(|| length);
    }

    pub fn expected_outage(&self) -> Duration {
        self.expected_outage.get().copied().unwrap_or_default()
    }

    pub fn in_namespace(&self, namespace: &str) -> Self {
        let mut moved = self.clone();
        namespace.clone_into(&mut moved.config.default_namespace);
        moved
    }

    pub fn client(&self) -> kube::Client {
        self.client.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// The kubeconfig's context. `None` in a pod, where the ServiceAccount is used.
    pub fn context(&self) -> Option<&str> {
        self.context.as_deref()
    }

    pub fn namespace(&self) -> &str {
        &self.config.default_namespace
    }

    /// The API server's host and port, with no login.
    pub fn address(&self) -> String {
        let authority = self.config.cluster_url.authority().map_or("", |authority| authority.as_str());
        authority.rsplit('@').next().unwrap_or_default().to_owned()
    }
}

/// Builds the client on its own thread, because an exec plugin runs here and blocks.
async fn build_client(connector: Arc<dyn Connector>, config: Config) -> Result<kube::Client, Error> {
    let plugin = config.auth_info.exec.as_ref().and_then(|exec| exec.command.clone());
    let building = tokio::task::spawn_blocking(move || connector.client(config).map_err(Error::from));
    match tokio::time::timeout(CREDENTIALS_TIMEOUT, building).await {
        Ok(Ok(client)) => client.map_err(|error| match error {
            Error::Transport(cause) => Error::Kubeconfig(format!("the kubeconfig cannot be used: {cause}")),
            Error::Untrusted(cause) if let Some(plugin) = plugin => {
                Error::Untrusted(format!("{cause} (the plugin is {plugin:?})"))
            }
            other => other,
        }),
        Ok(Err(error)) => Err(Error::Kubeconfig(error.to_string())),
        Err(_) => Err(Error::Kubeconfig("the kubeconfig's exec plugin did not finish in time".to_owned())),
    }
}

/// As with kubectl, a file named by the flag must exist, but the files in `KUBECONFIG` may be missing.
fn kubeconfig_files(flag: Option<&Path>) -> Vec<PathBuf> {
    let candidates: Vec<_> = match (flag, env::var_os("KUBECONFIG").filter(|list| !list.is_empty())) {
        (Some(file), _) => return vec![file.to_owned()],
        (None, Some(list)) => env::split_paths(&list).collect(),
        (None, None) => env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    };
    candidates.into_iter().filter(|file| file.exists()).collect()
}

fn in_pod_config() -> Result<Config, Error> {
    if env::var_os(IN_POD_VARIABLE).is_none() {
        return Err(no_kubeconfig());
    }
    Config::incluster()
        .map_err(|error| Error::Kubeconfig(format!("the pod's ServiceAccount cannot be used: {error}")))
}

fn no_kubeconfig() -> Error {
    Error::Kubeconfig(
        "no kubeconfig was found in KUBECONFIG or ~/.kube/config: name one with --kubeconfig".to_owned(),
    )
}

async fn load(files: &[PathBuf], context: Option<&str>) -> Result<(Config, String), Error> {
    if files.is_empty() {
        return Err(no_kubeconfig());
    }
    kubeconfig::load(files, context).await.map_err(Error::Kubeconfig)
}
