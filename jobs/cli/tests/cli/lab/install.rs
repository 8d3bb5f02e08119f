//! The chart, installed with helmfile beside a real Gitea.

use std::process::Command;

use keelwatch_testkit::{
    gitea::Gitea,
    process::{stdout_of, wait_for},
};
use serde_json::{Value, json};

use super::{GATEWAY, admin, kubectl, source_root};
use crate::support::User;

pub struct Install {
    pub gitea: Gitea,
    pub user: User,
    pub url: String,
    /// Helm values. Later ones are laid over earlier ones.
    values: Vec<Value>,
    rotation: Value,
    pub renewal: Value,
}

pub struct FinishedJob {
    pub succeeded: bool,
    pub pods: usize,
    pub log: String,
}

impl Install {
    pub fn sync() -> Self {
        Self::with(json!({}))
    }

    pub fn with(values: Value) -> Self {
        Self::start(|_| vec![values])
    }

    /// Jobs reach Gitea through a Service, and so need the cluster's DNS to push.
    pub fn with_git_by_name(values: Value) -> Self {
        Self::start(|url| {
            expose("gitea", url.split([':', '/']).find_map(|part| part.parse().ok()).unwrap());
            vec![json!({"results": {"url": url.replace(GATEWAY, "gitea.default.svc.cluster.local")}}), values]
        })
    }

    pub fn set(&mut self, values: Value) {
        self.values.push(values);
        self.helmfile("sync");
    }

    pub fn start(values_for: impl FnOnce(&str) -> Vec<Value>) -> Self {
        let mut install = Self::prepare();
        install.values.extend(values_for(&install.url));
        install.helmfile("sync");
        install
    }

    /// What a user does before the first sync: a results repo, the namespace and the Secret.
    pub fn prepare() -> Self {
        let user = admin();
        let gitea = Gitea::start(GATEWAY, None);
        let url = gitea.create_repo("results");
        let install = Self {
            values: vec![json!({"results": {"url": url}})],
            rotation: json!({}),
            renewal: json!({}),
            url,
            gitea,
            user,
        };
        wait_for("the last install's namespaces to go", 120, || {
            kubectl("get namespaces keelwatch-agents keelwatch-host --ignore-not-found")
                .is_empty()
                .then_some(())
        });
        if kubectl("get namespace keelwatch --ignore-not-found").is_empty() {
            kubectl("create namespace keelwatch");
        }
        kubectl("label --overwrite namespace keelwatch pod-security.kubernetes.io/enforce=restricted");
        kubectl("-n keelwatch delete secret keelwatch-git --ignore-not-found");
        kubectl(&format!(
            "-n keelwatch create secret generic keelwatch-git --from-literal=token={}",
            install.gitea.token
        ));
        install
    }

    /// Later values are laid over earlier ones.
    pub fn rotate(&mut self, values: Value) {
        self.rotation.as_object_mut().unwrap().extend(values.as_object().unwrap().clone());
        self.helmfile("sync");
    }

    pub fn helmfile(&self, command: &str) {
        stdout_of(self.helmfile_command().arg(command));
    }

    /// Makes a Job from the CronJob, as a user would to run it now, and waits for its end.
    pub fn run_job(&self, audit: &str) -> FinishedJob {
        let name = format!("{audit}-{:x}", fastrand::u32(..));
        kubectl(&format!("-n keelwatch create job {name} --from=cronjob/keelwatch-{audit}"));
        let status = wait_for("the Job to end", 400, || {
            let job: Value =
                serde_json::from_str(&kubectl(&format!("-n keelwatch get job {name} -o json"))).unwrap();
            let conditions = job["status"]["conditions"].as_array()?;
            conditions
                .iter()
                .map(|condition| condition["type"].clone())
                .find(|kind| kind == "Complete" || kind == "Failed")
        });
        let pods = format!("-n keelwatch -l job-name={name}");
        let job = FinishedJob {
            succeeded: status == "Complete",
            pods: kubectl(&format!("get pods -o name {pods}")).lines().count(),
            log: kubectl(&format!("logs --tail=-1 {pods}")),
        };
        assert!(!job.log.contains(&self.gitea.token));
        kubectl(&format!("-n keelwatch delete job {name}"));
        job
    }

    /// Clones over HTTP into a new folder, whose name it returns.
    pub fn clone_results(&self) -> String {
        let folder = format!("clone-{:x}", fastrand::u32(..));
        self.user.git(".", &format!("clone {} {folder}", self.gitea.with_login(&self.url)));
        folder
    }

    fn helmfile_command(&self) -> Command {
        let mut helmfile = self.user.command("helmfile");
        helmfile.current_dir(source_root()).args(["-e", "lab"]);
        for (index, values) in self.values.iter().enumerate() {
            let file = format!("values-{index}.yaml");
            self.user.write(
                &file,
                json!({"keelwatch": values, "rotation": self.rotation, "renewal": self.renewal}).to_string(),
            );
            helmfile.arg("--state-values-file").arg(self.user.path(&file));
        }
        helmfile
    }
}

/// Makes a headless Service in `default` for a server that the test has started.
pub fn expose(name: &str, port: u16) {
    let user = User::new();
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": {"clusterIP": "None", "ports": [{"port": port}]}});
    let endpoints = json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": {"name": name}, "subsets": [{"addresses": [{"ip": GATEWAY}], "ports": [{"port": port}]}]});
    user.write("service.json", format!("{service}\n{endpoints}"));
    kubectl(&format!("apply -f {}", user.path("service.json").display()));
}

impl Drop for Install {
    fn drop(&mut self) {
        let _ = self.helmfile_command().arg("destroy").output();
    }
}
