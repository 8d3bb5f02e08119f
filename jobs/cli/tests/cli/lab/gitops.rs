//! From a fork to a review, as docs/fork.md has it. ci/loop shows what this prints.

use keelwatch_testkit::{gitea::Gitea, process::wait_for, registry::Registry};
use serde_json::{Value, json};

use super::{
    GATEWAY,
    cloud_build::{Build, Project},
    install::Install,
    kubeconfig_as, kubectl,
    network::Rule,
};
use crate::{fork::FORK, review::charts_drawn, user_repo::cron_job};

const TEMPLATE: &str = "shop/templates/cronjob.yaml";
const MESHED: &str = "linkerd.io/inject: enabled";

struct Team {
    install: Install,
    project: Project,
    repo: String,
    _registry: Registry,
}

#[test]
#[ignore = "needs the lab"]
fn a_bad_pull_request_fails_its_fix_deploys_and_a_fault_opens_a_review() {
    let team = Team::with_a_fork();
    let user = &team.install.user;
    let gitea = &team.install.gitea;

    println!("\n1. The first merge builds the image and installs keelwatch.");
    team.merge("").ends(true, "The network audit is left out");

    println!("2. A pull request meshes a CronJob badly, and asks for a rotation.");
    user.git(FORK, "switch -c shop");
    let mut values: Value =
        serde_json::from_str(&user.read("fork/manifests/environments/default.yaml")).unwrap();
    values["rotation"] = json!({"id": "r1"});
    user.fill_in(&values);
    let shop = "  - {name: shop, namespace: default, chart: ./shop}\n";
    user.write("fork/helmfile.yaml", user.read("fork/helmfile.yaml") + shop);
    user.write("fork/shop/Chart.yaml", "{apiVersion: v2, name: shop, version: 1.0.0}");
    team.push_cronjob(MESHED);
    gitea.api(
        "POST",
        "repos/ops/config/pulls",
        Some(json!({"head": "shop", "base": "main", "title": "Add the shop"})),
    );
    team.pull_request().ends(false, "is posted");
    let failing = only_comment(
        gitea,
        "failure",
        &[
            "`lab`: fail",
            TEMPLATE,
            "cronjob/default/nightly",
            "Live cluster (does not block this PR)",
            "hosts-trust-both-cas",
        ],
    );

    println!("3. The fixing commit turns the same comment green.");
    values["rotation"] = json!({"id": ""});
    user.fill_in(&values);
    team.push_cronjob(&format!("{MESHED}, config.alpha.linkerd.io/proxy-enable-native-sidecar: 'true'"));
    team.pull_request().ends(true, "is updated");
    assert_eq!(only_comment(gitea, "success", &["`lab`: pass"]), failing);
    assert_eq!(kubectl("get cronjobs,pods -o name"), "", "a pull request creates nothing");

    println!("4. The merge deploys, and publishes the report.");
    wait_for("the merge", 60, || {
        gitea.try_request("POST", "repos/ops/config/pulls/1/merge", Some(json!({"Do": "merge"})))
    });
    team.merge("").ends(true, "is in the registry already");
    assert_eq!(kubectl("get cronjobs -o name"), "cronjob.batch/nightly");
    assert!(team.project.user.read("buckets/reports/index.html").contains("tcp-p2p"));

    println!("5. The CronJobs commit their results.");
    let by_pipelines = 4;
    wait_for("a scheduled run", 120, || {
        let runs = user.stored_runs(gitea.repo_path("results"), "main");
        (runs.iter().filter(|run| run.starts_with("lab/certs/")).count() > by_pipelines).then_some(())
    });
    assert_eq!(team.reviews_after(&["clock", "mesh", "review"]), [Value::Null; 0]);

    println!("6. A planted network fault opens a review, and stops a deploy that has no override.");
    let fault = Rule::add("FORWARD -s 10.244.11.0/24 -j DROP");
    team.merge("").ends(false, "The step audit-before did not pass. The deploy is not done.");
    let [opened] = team.reviews_after(&["network", "review"]).try_into().unwrap();
    println!("\n{}\n", opened["body"].as_str().unwrap());
    assert!(opened["body"].as_str().unwrap().contains("`link/cp1/w1` · `network.link`"));
    assert!(charts_drawn(gitea, &opened).iter().all(|charts| *charts >= 5));
    user.write("message", "Fix the link\n\nKeelwatch-Override: This fixes the link\n");
    for command in [
        "checkout --detach",
        &format!("pull {} main", team.repo),
        "commit --allow-empty -F ../message",
        &format!("push {} HEAD:main", team.repo),
    ] {
        user.git(FORK, command);
    }
    team.merge("").ends(true, "A gate was overridden: This fixes the link");

    println!("7. Two clean sweeps close the review.");
    drop(fault);
    let [same] = team.reviews_after(&["network", "review"]).try_into().unwrap();
    assert_eq!([&same["state"], &same["head"]["sha"]], [&json!("open"), &opened["head"]["sha"]]);
    let [closed] = team.reviews_after(&["network", "prune", "review"]).try_into().unwrap();
    assert_eq!(closed["state"], "closed");
}

#[test]
#[ignore = "needs the lab"]
fn slow_an_older_commit_or_a_failed_gate_deploys_only_with_a_reason() {
    let team = Team::with_a_fork();
    let user = &team.install.user;
    team.merge("").ends(true, "Deployed.");
    user.git(FORK, &format!("push {} HEAD:refs/heads/older", team.repo));
    user.write("fork/NOTES", "newer");
    team.push();

    let fault = Rule::add("FORWARD -s 10.244.11.0/24 -j DROP");
    team.merge("It's a \"$fix\"").ends(true, "A gate was overridden: It's a \"$fix\"");
    drop(fault);

    team.deploy("older", "").ends(false, "A newer commit has been deployed.");
    team.deploy("older", "Going back").ends(true, "Deployed.");
}

impl Team {
    fn with_a_fork() -> Self {
        let install = Install::prepare();
        let mut project = Project::new();
        let user = &install.user;
        let gitea = &install.gitea;
        let repo = gitea.with_login(&gitea.create_repo("config"));
        let by_hand = |config: Value| json!({"suspend": true, "config": config});
        let mut review = by_hand(json!({}));
        review["enabled"] = true.into();
        review["forge"] = json!({"kind": "gitea"});
        user.fork(&json!({"keelwatch": {
            "cluster": "lab",
            "image": {"repository": format!("{GATEWAY}:5000/keelwatch")},
            "results": {"url": install.url, "secret": "keelwatch-git"},
            "readers": [{"kind": "User", "name": "pull-requests"}],
            "nodeSelector": {"kubernetes.io/hostname": "w2"},
            "certs": {"schedule": "* * * * *"},
            "clock": by_hand(json!({"quick": true, "warnSkew": "5s"})),
            "network": by_hand(json!({"warmUp": "5s", "probeTimeout": "1s"})),
            "mesh": by_hand(json!({"linkerdVersion": "2.19"})),
            "review": review,
            "prune": by_hand(json!({})),
        }}));

        for name in ["keelwatch-git-token", "keelwatch-forge-token"] {
            project.store_secret(name, &gitea.token);
        }
        project.store_secret("deployer", &kubectl("config view --raw"));
        project.store_secret("reader", &kubeconfig_as("pull-requests"));
        let over_http = format!("[[registry]]\nlocation = '{GATEWAY}:5000'\ninsecure = true");
        project.user.write(".config/containers/registries.conf", over_http);
        project.env = vec![
            ("KEELWATCH_BINARY", env!("CARGO_BIN_EXE_keelwatch").to_owned()),
            ("KEELWATCH_FORGE", "gitea".to_owned()),
            ("KEELWATCH_API_URL", gitea.url.clone()),
        ];
        let team =
            Self { _registry: Registry::start(&format!("{GATEWAY}:5000"), None), install, project, repo };
        team.push();
        team
    }

    fn push_cronjob(&self, annotations: &str) {
        self.install.user.write(&format!("{FORK}/{TEMPLATE}"), cron_job("nightly", annotations));
        self.push();
    }

    fn push(&self) {
        for command in ["add .", "commit -m change", &format!("push {} HEAD", self.repo)] {
            self.install.user.git(FORK, command);
        }
    }

    fn pull_request(&self) -> Build {
        let trigger = [
            ("REPO_FULL_NAME", "ops/config"),
            ("_PR_NUMBER", "1"),
            ("_BASE_BRANCH", "main"),
            ("_HEAD_REPO_URL", ""),
        ];
        let own = [("_CLUSTER", "lab"), ("_KUBECONFIG_SECRET", "reader")];
        self.project.build("ci/cloudbuild-pr.yaml", &self.repo, "shop", &[&trigger[..], &own].concat())
    }

    fn merge(&self, override_reason: &str) -> Build {
        self.deploy("main", override_reason)
    }

    fn deploy(&self, branch: &str, override_reason: &str) -> Build {
        let given =
            [("_KUBECONFIG_SECRET", "deployer"), ("_BUCKET", "reports"), ("_OVERRIDE", override_reason)];
        let build = self.project.build("ci/cloudbuild.yaml", &self.repo, branch, &given);
        assert!(!build.log.contains(&self.install.gitea.token));
        build
    }

    fn reviews_after(&self, jobs: &[&str]) -> Vec<Value> {
        for job in jobs.iter().map(|job| self.install.run_job(job)) {
            assert!(job.succeeded, "{}", job.log);
        }
        serde_json::from_value(self.install.gitea.api("GET", "repos/ops/results/pulls?state=all", None))
            .unwrap()
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        let _ = self.install.user.helmfile("destroy");
    }
}

/// Returns its id.
#[track_caller]
pub fn only_comment(gitea: &Gitea, commit_status: &str, texts: &[&str]) -> Value {
    let [comment]: [Value; 1] =
        serde_json::from_value(gitea.api("GET", "repos/ops/config/issues/1/comments", None)).unwrap();
    let body = comment["body"].as_str().unwrap();
    println!("\n{body}\n");
    assert!(texts.iter().all(|text| body.contains(text)) && !body.contains("step-failed"), "{texts:?}");
    assert_eq!(gitea.api("GET", "repos/ops/config/commits/shop/status", None)["state"], commit_status);
    comment["id"].clone()
}
