//! As much of Cloud Build as its two files use. The steps run in order, on this machine, and gcloud is a stand-in.

use std::{fs, os::unix::fs::PermissionsExt};

use crate::{
    fork::read_yaml,
    support::{Finish, User, path_with_keelwatch},
};

/// A secret is a file in `secrets`, and a bucket a folder in `buckets`.
const GCLOUD: &str = r#"#!/bin/sh -e
case "$1 $2 $3" in
  "secrets versions access") cat "$HOME/secrets/$6" ;;
  "storage rsync --recursive") mkdir -p "$HOME/buckets" && cp -rT "$4" "$HOME/buckets/${5#gs://}" ;;
  *) exit 64 ;;
esac
"#;

pub struct Project {
    pub user: User,
    /// For every step, beside the file's own.
    pub env: Vec<(&'static str, String)>,
}

pub struct Build {
    pub passed: bool,
    pub log: String,
}

impl Project {
    pub fn new() -> Self {
        let user = User::new();
        user.write("bin/gcloud", GCLOUD);
        fs::set_permissions(user.path("bin/gcloud"), PermissionsExt::from_mode(0o755)).unwrap();
        Self { user, env: Vec::new() }
    }

    pub fn store_secret(&self, name: &str, value: &str) {
        self.user.write(&format!("secrets/{name}"), value);
    }

    /// On a shallow clone of `branch`, as a trigger makes.
    pub fn build(&self, file: &str, repo: &str, branch: &str, given: &[(&str, &str)]) -> Build {
        let user = &self.user;
        let build = read_yaml(file);
        let workspace = format!("workspace-{:x}", fastrand::u32(..));
        user.git(".", &format!("clone --depth 1 --branch {branch} {repo} {workspace}"));
        let mut anonymous: url::Url = repo.parse().unwrap();
        anonymous.set_password(None).and(anonymous.set_username("")).unwrap();
        user.git(&workspace, &format!("remote set-url origin {anonymous}"));
        let commit = user.git(&workspace, "rev-parse HEAD");
        let substituted = |name: &str| {
            let given =
                given.iter().copied().chain([("COMMIT_SHA", commit.as_str())]).find(|(own, _)| *own == name);
            given.map(|(_, value)| value).or(build["substitutions"][name].as_str()).expect(name).to_owned()
        };

        let mut log = String::new();
        for step in build["steps"].as_array().unwrap() {
            let mut shell = user.command("sh");
            shell.args(["-c", step["script"].as_str().unwrap()]).current_dir(user.path(&workspace));
            shell.env("PATH", format!("{}:{}", user.path("bin").display(), path_with_keelwatch()));
            for variable in build["options"]["env"].as_array().unwrap() {
                let (name, substitution) = variable.as_str().unwrap().split_once("=$").unwrap();
                shell.env(name, substituted(substitution));
            }
            for secret in build["availableSecrets"]["secretManager"].as_array().unwrap() {
                if step["secretEnv"].as_array().is_some_and(|names| names.contains(&secret["env"])) {
                    let name = secret["versionName"].as_str().unwrap().split('/').nth(3).unwrap();
                    shell.env(secret["env"].as_str().unwrap(), user.read(&format!("secrets/{name}")));
                }
            }
            let ran = shell.envs(self.env.clone()).ran();
            log += &format!("--> {}\n{}{}", step["id"].as_str().unwrap(), ran.stdout, ran.stderr);
            if ran.code != Some(0) && step["allowFailure"] != true {
                return Build { passed: false, log };
            }
        }
        Build { passed: true, log }
    }
}

impl Build {
    #[track_caller]
    pub fn ends(self, passed: bool, saying: &str) {
        assert!(self.passed == passed && self.log.contains(saying), "{}", self.log);
    }
}
