//! From a user's own repo to CronJobs and a verdict on pull requests, with the commands that `init` prints.

use keelwatch_testkit::{gitea::Gitea, process::wait_for, registry::Registry};
use serde_json::json;

use super::{GATEWAY, admin, gitops::only_comment, kubectl};
use crate::{
    support::{Finish, User},
    user_repo::*,
};

const NAMESPACES: &str = "tools tools-agents tools-host";

struct Uninstall<'a>(&'a User);

#[test]
#[ignore = "needs the lab"]
fn from_a_helmfile_repo() {
    adopt(User::start_helmfile_repo, CHART_TEMPLATE);
}

#[test]
#[ignore = "needs the lab"]
fn slow_from_a_kustomize_repo() {
    adopt(User::start_kustomize_repo, BASE_FILE);
}

fn adopt(start_repo: fn(&User), workload_file: &str) {
    let user = admin();
    let gitea = Gitea::start(GATEWAY, None);
    let registry = Registry::start(&format!("{GATEWAY}:5000"), None);
    let [results, config] = ["results", "config"].map(|name| gitea.create_repo(name));
    start_repo(&user);
    user.git(REPO, &format!("remote add origin {}", gitea.with_login(&config)));
    user.write("keelwatch-token", &gitea.token);
    let path = format!(
        "{}:{}",
        user.stripped_keelwatch().trim_end_matches("/keelwatch"),
        std::env::var("PATH").unwrap()
    );
    let type_in = |line: &str| {
        let ran = user
            .command("sh")
            .env("PATH", &path)
            .current_dir(user.path(REPO))
            .args(["-c", line])
            .ran()
            .exits(0);
        println!("$ {line}\n{}{}", ran.stderr, ran.stdout);
        ran.stdout
    };

    let _uninstall = Uninstall(&user);
    let image = format!("{}/ops/keelwatch", registry.address);
    let steps = type_in(&format!(
        "keelwatch init --cluster lab --image {image} --results {results} -n tools --release audit"
    ));
    let commands = Vec::from_iter(steps.lines().filter_map(|line| line.strip_prefix("     ")));
    assert_eq!(commands.len(), 3, "{steps}");
    type_in(&format!("{} --plain-http", commands[0]));
    commands[1..].iter().for_each(|command| drop(type_in(command)));
    user.commit_all();
    user.git(REPO, "push origin main");

    // The schedule is hourly.
    kubectl(
        r#"-n tools patch cronjob audit-keelwatch-certs -p {"spec":{"schedule":"*\u0020*\u0020*\u0020*\u0020*"}}"#,
    );
    kubectl("-n tools create job sweep --from=cronjob/audit-keelwatch-network");
    wait_for("the Jobs' results", 240, || {
        let has =
            |job| gitea.try_request("GET", &format!("repos/ops/results/raw/lab/{job}/latest.json"), None);
        has("certs").and(has("network"))
    });
    let from_a_laptop = user
        .keelwatch(&format!("audit mesh -o json --results {results} --git-token-file keelwatch-token"))
        .ran();
    assert_eq!(from_a_laptop.result()["cluster"], "lab");

    user.git(REPO, "switch -c shop");
    let values = user.read("repo/keelwatch/values.yaml");
    let push_and_check = |annotations: &str, rotation: &str, code| {
        user.edit(workload_file, &cron_job("nightly", annotations));
        user.edit("keelwatch/values.yaml", &format!("{values}{rotation}"));
        user.commit_all();
        user.git(REPO, "push origin shop");
        gitea.try_request(
            "POST",
            "repos/ops/config/pulls",
            Some(json!({"head": "shop", "base": "main", "title": "Mesh the shop"})),
        );
        let clone = format!("clone-{code}");
        user.git(".", &format!("clone --depth 1 --branch shop {} {clone}", gitea.with_login(&config)));
        let mut check = user.keelwatch(&format!(
            "check --pr 1 --base main --forge gitea --repo ops/config --commit {}",
            user.git(REPO, "rev-parse HEAD")
        ));
        println!(
            "{}",
            check
                .current_dir(user.path(&clone))
                .env("KEELWATCH_FORGE_TOKEN", &gitea.token)
                .ran()
                .exits(code)
                .stdout
        );
    };
    push_and_check(BADLY_MESHED, "rotation: {id: r1}\n", 1);
    let mut shown = vec!["`lab`: fail", workload_file, "cronjob/shop/nightly", "Live cluster"];
    shown.extend((workload_file == CHART_TEMPLATE).then_some("hosts-trust-both-cas"));
    let failing = only_comment(&gitea, "failure", &shown);
    push_and_check(WELL_MESHED, "", 0);
    assert_eq!(only_comment(&gitea, "success", &["`lab`: pass"]), failing);
}

impl Drop for Uninstall<'_> {
    fn drop(&mut self) {
        let _ = self
            .0
            .command("helm")
            .args("uninstall -n tools --ignore-not-found audit audit-rotation".split(' '))
            .output();
        let _ = self
            .0
            .command("kubectl")
            .args(format!("delete namespace {NAMESPACES} --ignore-not-found --timeout=120s").split(' '))
            .output();
    }
}
