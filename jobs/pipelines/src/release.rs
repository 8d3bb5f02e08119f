//! keelwatch's own releases among a repo's rendered objects, under any name and in any namespace.

use std::collections::BTreeMap;

use keelwatch_manifests::{Input, each_object};
use serde_json::{Map, Value};

/// The flags of a rotation that a pull request may choose for its preview. None reads a file, starts a pod or names a server.
const PREVIEWED_FLAGS: [&str; 16] = [
    "--namespace",
    "--until",
    "--exclude",
    "--exclude-namespace",
    "--exclude-label",
    "--allow-held-back",
    "--max-parallel",
    "--max-parallel-workloads",
    "--workload-timeout",
    "--job-timeout",
    "--secrets",
    "--new-keys",
    "--subject",
    "--expiry-date",
    "--ca-secret",
    "--lifetime",
];

#[derive(Debug, Clone, Default)]
pub struct Release {
    pub namespace: String,
    /// What the names of its objects begin with.
    pub prefix: String,
    /// The config file of its jobs.
    pub config: Map<String, Value>,
    pub cron_jobs: Vec<String>,
    /// Whether it is the release that holds a rotation or the renewal, and no audit.
    pub rotates: bool,
    pub rotation: Option<RotationJob>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct RotationJob {
    /// It changes with the rotation's values.
    pub name: String,
    pub arguments: Vec<String>,
}

pub fn releases_in(input: &Input) -> Vec<Release> {
    let mut releases = BTreeMap::<_, Release>::new();
    each_object(input, "default", &mut |object| {
        let metadata = &object.content["metadata"];
        let label =
            |name: &str| metadata["labels"][format!("app.kubernetes.io/{name}")].as_str().unwrap_or_default();
        if label("name") != "keelwatch" {
            return;
        }
        let name = metadata["name"].as_str().unwrap_or_default();
        let release = releases
            .entry((object.unit, object.namespace.to_owned(), label("instance").to_owned()))
            .or_default();
        release.namespace = object.namespace.to_owned();
        match (object.kind, label("component")) {
            ("ConfigMap", component @ ("config" | "rotation-config")) => {
                release.prefix = name.strip_suffix("-config").unwrap_or(name).to_owned();
                release.config = config_in(object.content).unwrap_or_default();
                release.rotates = component != "config";
            }
            ("CronJob", _) => release.cron_jobs.push(name.to_owned()),
            ("Job", "rotation") => {
                let arguments = object.content["spec"]["template"]["spec"]["containers"][0]["args"].clone();
                let arguments = serde_json::from_value(arguments).unwrap_or_default();
                release.rotation = Some(RotationJob { name: name.to_owned(), arguments });
            }
            _ => {}
        }
    });
    releases.into_values().filter(|release| release.cluster().is_some()).collect()
}

pub fn config_in(config_map: &Value) -> Option<Map<String, Value>> {
    serde_json::from_str(config_map["data"]["config.yaml"].as_str()?).ok()
}

/// The release that audits this cluster; or, with no name, the only one.
pub fn auditing<'a>(
    releases: impl IntoIterator<Item = &'a Release>,
    cluster: Option<&str>,
) -> Option<&'a Release> {
    let is_wanted =
        |release: &&Release| !release.rotates && cluster.is_none_or(|name| release.cluster() == Some(name));
    let mut wanted = releases.into_iter().filter(is_wanted);
    let first = wanted.next()?;
    wanted.all(|other| other.cluster() == first.cluster()).then_some(first)
}

impl Release {
    pub fn cluster(&self) -> Option<&str> {
        self.config.get("cluster")?.as_str()
    }

    pub fn object_name(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.prefix)
    }

    /// What judges stays. What would reach a server, start a pod or read a file goes, because a pull request wrote it.
    pub fn config_for_a_pull_request(&self) -> Value {
        const DROPPED: [&str; 6] = ["agents", "endpoints", "hosts", "keystorePasswordFile", "ntp", "secrets"];
        let mut config = self.config.clone();
        config.retain(|key, _| {
            ["cluster", "clock", "certs", "mesh", "waivers", "report"].contains(&key.as_str())
        });
        for section in config.values_mut().filter_map(Value::as_object_mut) {
            section.retain(|key, _| !DROPPED.contains(&key.as_str()));
        }
        config.into()
    }
}

impl RotationJob {
    /// The arguments of the `rotate` command that previews it. A rollback or an abort has no plan but its status.
    pub fn preview(&self) -> Vec<String> {
        let mut words: Vec<String> = Vec::new();
        for word in self.arguments.iter().skip(2) {
            match words.last_mut() {
                Some(flag) if flag.starts_with('-') && !flag.contains('=') && !word.starts_with('-') => {
                    *flag += &format!("={word}")
                }
                _ => words.push(word.clone()),
            }
        }
        let is_run = self.arguments.get(1).is_some_and(|action| action == "run");
        let allowed = if is_run { &PREVIEWED_FLAGS[..] } else { &PREVIEWED_FLAGS[..1] };
        let kind = words.first().filter(|word| is_run && !word.starts_with('-')).cloned();
        let flags =
            words.into_iter().filter(|word| allowed.contains(&word.split('=').next().unwrap_or_default()));
        [if is_run { "plan" } else { "status" }.to_owned()].into_iter().chain(kind).chain(flags).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_preview_keeps_only_the_flags_that_a_pull_request_may_choose() {
        for (arguments, expected) in [
            (
                "rotate run --id=r --namespace=n --yes --until=complete --hosts --config=/c",
                "plan --namespace=n --until=complete",
            ),
            (
                "rotate run mesh-anchor --exclude a/b --ca-file /etc/shadow --kubeconfig=x",
                "plan mesh-anchor --exclude=a/b",
            ),
            ("rotate rollback etcd-ca --namespace=n --secrets", "status --namespace=n"),
        ] {
            let job = RotationJob {
                name: String::new(),
                arguments: arguments.split(' ').map(str::to_owned).collect(),
            };
            assert_eq!(job.preview().join(" "), expected);
        }
    }
}
