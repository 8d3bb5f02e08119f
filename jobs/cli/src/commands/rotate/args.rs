//! The flags of `keelwatch rotate`. None has a variable or a config key, so that nothing is approved by inheritance.

use std::{num::NonZeroUsize, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand, ValueEnum};
use jiff::civil::Date;
use keelwatch_input::files::read_document;
use keelwatch_input::{ObjectName, Span};
use keelwatch_kubeadm::{Exclusions, NewCa, RotationOptions};
use keelwatch_mesh_anchor::{MeshAnchor, MeshStage, NewAnchor};
use keelwatch_results::Name;
use keelwatch_rotation_driver::{Kind, Request, Window};
use keelwatch_x509::Subject;

use crate::settings::AgentSettings;

const DEFAULT_TIMEOUT: &str = "15m";

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum KindName {
    #[default]
    RootCa,
    Leaves,
    EtcdCa,
    FrontProxyCa,
    ServiceAccountKey,
    MeshAnchor,
}

#[derive(Subcommand)]
pub enum RotateCommand {
    /// Show what a rotation would change, and change nothing
    Plan {
        #[arg(default_value = "root-ca")]
        kind: KindName,

        /// The last stage to plan [default: complete]
        #[arg(long, value_name = "STAGE")]
        until: Option<String>,

        /// Also read each host's real files, with a Job on each; needs --image
        #[arg(long)]
        hosts: bool,

        #[command(flatten)]
        pace: Box<PaceArgs>,

        #[command(flatten, next_help_heading = "What is new")]
        new: Box<NewCredentialArgs>,

        #[command(flatten, next_help_heading = "Jobs on the hosts")]
        agents: Box<AgentSettings>,
    },
    /// Start a rotation, or continue it
    Run {
        #[arg(default_value = "root-ca")]
        kind: KindName,

        /// The rotation's name. Only leaves can do without one
        #[arg(long, value_name = "NAME")]
        id: Option<Name>,

        /// Stop after this stage [default: the last that no outside client notices]
        #[arg(long, value_name = "STAGE")]
        until: Option<String>,

        /// Renew leaves only if one expires this soon, such as 60d
        #[arg(long, value_name = "DURATION")]
        if_expiring_within: Option<Span>,

        /// Start even if the health checks fail
        #[arg(long)]
        force: bool,

        #[command(flatten)]
        run_args: Box<RunArgs>,

        #[command(flatten, next_help_heading = "What is new")]
        new: Box<NewCredentialArgs>,
    },
    /// Show where the rotation stands
    Status {
        /// [default: that of the latest rotation]
        kind: Option<KindName>,
    },
    /// Go back to the old credential, through the same stages
    Rollback {
        /// [default: that of the latest rotation]
        kind: Option<KindName>,

        /// The rotation's name, as a check
        #[arg(long, value_name = "NAME")]
        id: Option<Name>,

        /// Stop after this stage [default: complete]
        #[arg(long, value_name = "STAGE")]
        until: Option<String>,

        #[command(flatten)]
        run_args: Box<RunArgs>,
    },
    /// Stop after the running step, with the cluster working and both keys kept
    Abort {
        /// [default: that of the latest rotation]
        kind: Option<KindName>,

        /// The rotation's name, as a check
        #[arg(long, value_name = "NAME")]
        id: Option<Name>,

        /// Accepted for scripts; an abort never asks
        #[arg(short, long, hide = true)]
        yes: bool,
    },
    /// On a host, with no API server: undo that host's last step
    Restore,
}

#[derive(Args)]
pub struct RunArgs {
    /// Do not ask for confirmation
    #[arg(short, long)]
    pub yes: bool,

    /// Keep this kubeconfig working. It may be the one in use
    #[arg(long, value_name = "FILE")]
    pub kubeconfig_out: Option<PathBuf>,

    /// Do the next stage of hosts on this node only
    #[arg(long, value_name = "NODE")]
    host: Option<ObjectName>,

    /// For mesh-anchor: linked clusters are ready for this stage
    #[arg(long, value_name = "STAGE", hide_short_help = true)]
    linked_clusters_ready_for: Option<String>,

    /// Start steps only within this time, such as "Sat,Sun 22:00-04:00 +01:00"
    #[arg(long, allow_hyphen_values = true)]
    window: Option<Window>,

    #[command(flatten)]
    pub pace: PaceArgs,

    #[command(flatten, next_help_heading = "Jobs on the hosts")]
    pub agents: AgentSettings,
}

#[derive(Args)]
pub struct PaceArgs {
    /// How many workers to change at once
    #[arg(long, value_name = "N", default_value = "1")]
    max_parallel: NonZeroUsize,

    /// How many workloads to restart at once
    #[arg(long, value_name = "N", default_value = "1")]
    max_parallel_workloads: NonZeroUsize,

    /// How long one workload's restart may make no progress
    #[arg(long, value_name = "DURATION", default_value = DEFAULT_TIMEOUT, hide_short_help = true)]
    workload_timeout: Span,

    /// How long to wait for Jobs that started before a change
    #[arg(long, value_name = "DURATION", default_value = DEFAULT_TIMEOUT, hide_short_help = true)]
    job_timeout: Span,

    /// Also search Secrets for the old CA and its certificates
    #[arg(long)]
    secrets: bool,

    /// Leave these alone, such as 'secret/argocd/*'
    #[arg(long, value_name = "SUBJECT", value_delimiter = ',')]
    exclude: Vec<String>,

    /// Restart these workloads although that ships a held-back change
    #[arg(long, value_name = "SUBJECT", value_delimiter = ',', hide_short_help = true)]
    allow_held_back: Vec<String>,

    /// Leave everything in these namespaces alone
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    exclude_namespace: Vec<ObjectName>,

    /// Leave objects with one of these labels alone
    #[arg(long, value_name = "KEY[=VALUE]", value_delimiter = ',')]
    exclude_label: Vec<String>,
}

#[derive(Args, Default)]
pub struct NewCredentialArgs {
    /// The new CA's last day [default: the old CA's lifetime]
    #[arg(long, value_name = "YYYY-MM-DD")]
    expiry_date: Option<Date>,

    /// Such as "C=CA ST=ON L=Ottawa O=company OU=sale CN=kubernetes" [default: the old CA's, where that is safe]
    #[arg(long)]
    subject: Option<Subject>,

    /// Use this CA in place of a generated one: PEM of its certificate and key
    #[arg(long, value_name = "FILE", conflicts_with_all = ["expiry_date", "subject", "ca_secret"])]
    ca_file: Option<PathBuf>,

    /// Use the CA in this TLS Secret in the rotation's namespace
    #[arg(long, value_name = "NAME", conflicts_with_all = ["expiry_date", "subject"])]
    ca_secret: Option<ObjectName>,

    /// Give every reissued certificate a new key, as after a compromise
    #[arg(long)]
    new_keys: bool,

    /// For mesh-anchor: renew Linkerd's issuer, and keep its trust anchor
    #[arg(long, conflicts_with_all = ["expiry_date", "subject"], hide_short_help = true)]
    pub issuer_only: bool,

    /// How long new leaves last [default: a year, or as long as the old ones if that is longer]
    #[arg(long, value_name = "DURATION")]
    lifetime: Option<Span>,
}

pub fn stage_named<K: Kind>(name: Option<&str>, default: K::StageName) -> Result<K::StageName> {
    let Some(name) = name else { return Ok(default) };
    let all = || K::STAGES.iter().map(|stage| stage.name);
    all().find(|stage| stage.to_string() == name).with_context(|| {
        let names = Vec::from_iter(all().map(|stage| stage.to_string()));
        format!("--until {name:?} is not a stage of {}, whose stages are {}", K::NAME, names.join(", "))
    })
}

impl RotateCommand {
    /// It is `None` if the kind on record is meant.
    pub fn kind(&self) -> Option<KindName> {
        match self {
            Self::Plan { kind, .. } | Self::Run { kind, .. } => Some(*kind),
            Self::Status { kind } | Self::Rollback { kind, .. } | Self::Abort { kind, .. } => *kind,
            Self::Restore => None,
        }
    }

    /// Refuses a flag that the kind would ignore.
    pub fn validate(&self) -> Result<()> {
        let (Self::Plan { kind, new, .. } | Self::Run { kind, new, .. }) = self else { return Ok(()) };
        let is_leaves = *kind == KindName::Leaves;
        let is_a_ca = !is_leaves && *kind != KindName::ServiceAccountKey;
        let for_cas = [
            ("--expiry-date", new.expiry_date.is_some()),
            ("--subject", new.subject.is_some()),
            ("--ca-file", new.ca_file.is_some()),
            ("--ca-secret", new.ca_secret.is_some()),
            ("--new-keys", new.new_keys),
        ];
        let for_leaves = [
            ("--lifetime", new.lifetime.is_some()),
            ("--if-expiring-within", matches!(self, Self::Run { if_expiring_within: Some(_), .. })),
        ];
        let is_mesh = *kind == KindName::MeshAnchor;
        let names_linked_clusters =
            self.run_args().is_some_and(|args| args.linked_clusters_ready_for.is_some());
        for (flag, is_given) in
            [("--issuer-only", new.issuer_only), ("--linked-clusters-ready-for", names_linked_clusters)]
        {
            ensure!(is_mesh || !is_given, "{flag} is for mesh-anchor");
        }
        for (flag, is_given) in
            [("--new-keys", new.new_keys), ("--hosts", matches!(self, Self::Plan { hosts: true, .. }))]
        {
            ensure!(
                !is_mesh || !is_given,
                "{flag} is not for mesh-anchor, which changes no host and always makes new keys"
            );
        }
        for (flag, is_given) in for_cas {
            ensure!(is_a_ca || !is_given, "{flag} is for the rotation of a CA");
        }
        for (flag, is_given) in for_leaves {
            ensure!(is_leaves || !is_given, "{flag} is for `keelwatch rotate run leaves`");
        }
        ensure!(is_leaves || !matches!(self, Self::Run { id: None, .. }), "name the rotation with --id NAME");
        Ok(())
    }

    pub fn options(&self) -> Result<RotationOptions> {
        match self {
            Self::Plan { pace, new, .. } => pace.options(new),
            Self::Run { run_args, new, force, .. } => run_args.options(new, *force),
            Self::Rollback { run_args, .. } => run_args.options(&NewCredentialArgs::default(), false),
            _ => bail!("this command runs no stage"),
        }
    }

    pub fn mesh_options(&self, linkerd_namespace: String) -> Result<keelwatch_mesh_anchor::Options> {
        let RotationOptions { force, new_ca, exclusions, workload_timeout, job_timeout, .. } =
            self.options()?;
        let ready_for = self.run_args().and_then(|args| args.linked_clusters_ready_for.as_deref());
        let ready_for =
            ready_for.map(|name| stage_named::<MeshAnchor>(Some(name), MeshStage::Start)).transpose();
        Ok(keelwatch_mesh_anchor::Options {
            linkerd_namespace,
            issuer_only: matches!(self, Self::Plan { new, .. } | Self::Run { new, .. } if new.issuer_only),
            anchor: match new_ca {
                NewCa::Generate { expiry, subject } => NewAnchor::Generate { expiry, subject },
                NewCa::File(name, pem) => NewAnchor::File(name, pem),
                NewCa::Secret(name) => NewAnchor::Secret(name),
            },
            linked_clusters_ready_for: ready_for
                .ok()
                .context("--linked-clusters-ready-for takes the stage that the pause names")?,
            force,
            exclusions,
            workload_timeout,
            job_timeout,
        })
    }

    pub fn agents(&self) -> Option<&AgentSettings> {
        match self {
            Self::Plan { agents, .. } => Some(agents),
            _ => self.run_args().map(|args| &args.agents),
        }
    }

    pub fn run_args(&self) -> Option<&RunArgs> {
        match self {
            Self::Run { run_args, .. } | Self::Rollback { run_args, .. } => Some(run_args),
            _ => None,
        }
    }
}

impl RunArgs {
    pub fn request<K: Kind>(&self, id: Option<&Name>, until: K::StageName) -> Request<K> {
        Request {
            id: id.cloned(),
            only_host: self.host.as_ref().map(ObjectName::to_string),
            window: self.window.clone(),
            flags: self.flags_to_repeat(),
            ..self.pace.request(until)
        }
    }

    fn options(&self, new_ca: &NewCredentialArgs, force: bool) -> Result<RotationOptions> {
        Ok(RotationOptions {
            force,
            kubeconfig_out: self.kubeconfig_out.clone(),
            ..self.pace.options(new_ca)?
        })
    }

    /// Those that differ from their defaults.
    fn flags_to_repeat(&self) -> Vec<String> {
        let pace = &self.pace;
        let number = |given: NonZeroUsize| if given.get() == 1 { String::new() } else { given.to_string() };
        let span = |given: &Span| match DEFAULT_TIMEOUT.parse::<Span>() {
            Ok(default) if default.0 == given.0 => String::new(),
            _ => format!("{}s", given.0.as_secs().max(1)),
        };
        let values = [
            (
                "--kubeconfig-out",
                String::from_iter(self.kubeconfig_out.iter().map(|path| path.display().to_string())),
            ),
            ("--window", String::from_iter(self.window.iter().map(Window::to_string))),
            ("--max-parallel", number(pace.max_parallel)),
            ("--max-parallel-workloads", number(pace.max_parallel_workloads)),
            ("--workload-timeout", span(&pace.workload_timeout)),
            ("--job-timeout", span(&pace.job_timeout)),
            ("--exclude", pace.exclude.join(",")),
            ("--exclude-namespace", pace.exclusions().namespaces.join(",")),
            ("--exclude-label", pace.exclude_label.join(",")),
            ("--allow-held-back", pace.allow_held_back.join(",")),
        ];
        let given = values.into_iter().filter(|(_, value)| !value.is_empty());
        given
            .flat_map(|(flag, value)| [flag.to_owned(), value])
            .chain(pace.secrets.then(|| "--secrets".to_owned()))
            .collect()
    }
}

impl PaceArgs {
    pub fn request<K: Kind>(&self, until: K::StageName) -> Request<K> {
        Request {
            id: None,
            rollback: false,
            until,
            only_host: None,
            window: None,
            parallel_workers: self.max_parallel,
            parallel_workloads: self.max_parallel_workloads,
            flags: Vec::new(),
        }
    }

    fn options(&self, args: &NewCredentialArgs) -> Result<RotationOptions> {
        let new_ca = match (&args.ca_file, &args.ca_secret) {
            (Some(file), _) => NewCa::File(file.display().to_string(), read_document(file)?),
            (_, Some(secret)) => NewCa::Secret(secret.to_string()),
            _ => NewCa::Generate { expiry: args.expiry_date, subject: args.subject.clone() },
        };
        Ok(RotationOptions {
            force: false,
            new_ca,
            kubeconfig_out: None,
            new_keys: args.new_keys,
            lifetime: args.lifetime.map(|span| span.0),
            search_secrets: self.secrets,
            workload_timeout: self.workload_timeout.0,
            job_timeout: self.job_timeout.0,
            exclusions: self.exclusions(),
        })
    }

    fn exclusions(&self) -> Exclusions {
        let own_namespace =
            std::fs::read_to_string("/var/run/secrets/kubernetes.io/serviceaccount/namespace").ok();
        Exclusions {
            namespaces: self.exclude_namespace.iter().map(ObjectName::to_string).collect(),
            labels: self.exclude_label.clone(),
            subjects: self.exclude.clone(),
            allowed_held_back: self.allow_held_back.clone(),
            own_pod: own_namespace
                .map(|namespace| (namespace, gethostname::gethostname().to_string_lossy().into_owned())),
        }
    }
}
