//! `keelwatch init`, judged by the programs that read what it writes.

use std::fs;

use keelwatch_input::manifests::{documents, only_document};
use keelwatch_testkit::samples::shared;
use serde_json::Value;

use crate::{
    support::{Finish, User},
    user_repo::*,
};

const INIT: &str =
    "init --cluster prod --image registry.invalid/keelwatch --results https://git.invalid/ops/results.git";

#[test]
#[ignore = "needs helmfile"]
fn each_deployers_release_renders_under_any_name_and_its_values_rule_the_check() {
    let flux = "{apiVersion: source.toolkit.fluxcd.io/v1, kind: GitRepository, metadata: {name: own, namespace: gitops}, spec: {url: 'ssh://git@git.invalid/ops/config'}}";
    let argo = "{apiVersion: argoproj.io/v1alpha1, kind: Application, metadata: {name: a}, spec: {source: {path: elsewhere}}}";
    for (marker, content, step, expected) in [
        (
            "helmfile.yaml",
            "releases: []",
            "helmfile --file keelwatch/helmfile.yaml sync",
            "needs: [\"tools/audit\"]",
        ),
        ("flux.yaml", flux, "keelwatch/flux/releases.yaml", "name: \"own\""),
        (
            "argo.yaml",
            argo,
            "keelwatch/argocd/applications.yaml",
            "repoURL: \"https://git.invalid/ops/config.git\"",
        ),
        (
            "README.md",
            "",
            "helm upgrade --install audit ./keelwatch/chart --namespace tools",
            "secret: \"audit-git\"",
        ),
    ] {
        let user = User::new();
        user.start_repo(&[(marker, content), ("app.yaml", &cron_job("a", PLAIN))]);
        user.git(REPO, "remote add origin https://me:password@git.invalid/ops/config.git");
        user.in_repo(&format!("{INIT} -n tools --release audit")).ran().exits(0).prints(step);
        let written = user.git(REPO, "grep --untracked -h . -- keelwatch :!keelwatch/chart");
        assert!(written.contains(expected) && !written.contains("password"), "{written}");
        user.check("--dry-run").exits(0).prints("`prod`: pass");
        user.commit_all();

        user.edit("app.yaml", &cron_job("a", BADLY_MESHED));
        user.check("").exits(1);
        let values = user.read("repo/keelwatch/values.yaml");
        let waiver =
            "waivers: [{code: mesh.*, subject: '*', reason: Later, expires: 2999-01-01}]\nrotation: {id: r1}";
        user.edit("keelwatch/values.yaml", &values.replace("waivers: []", waiver));
        user.check("--dry-run").exits(0).prints("waived");
        user.edit("keelwatch/values.yaml", &format!("{values}clok: {{}}"));
        user.check("").exits(1).prints("clok");
    }
}

#[test]
#[ignore = "needs helm"]
fn the_two_releases_share_no_object_and_what_must_outlive_a_prune_says_so() {
    let user = User::new();
    user.start_repo(&[]);
    user.in_repo(INIT).ran().exits(0);
    let render = |arguments: &str| {
        let mut helm = user.command("helm");
        helm.args("template repo/keelwatch/chart -f repo/keelwatch/values.yaml --name-template".split(' '));
        let text = helm.args(arguments.split(' ')).ran().exits(0).stdout;
        Vec::from_iter(documents(&text).map(|document| document.content.unwrap()))
    };
    assert_eq!(render("keelwatch-rotation --set part=rotation"), [Value::Null; 0]);
    let audits = render("keelwatch --set rotation.id=r1,results.githubAppId=1234567");
    let rotation = render("keelwatch-rotation --set part=rotation,rotation.id=r1");
    assert_eq!(
        rotation,
        render("keelwatch-rotation --set part=rotation,rotation.id=r1"),
        "self-heal must find nothing to change"
    );
    let name = |object: &Value| format!("{} {}", object["kind"], object["metadata"]["name"]);
    assert!(
        audits
            .iter()
            .all(|ours| ours["kind"] != "Job" && rotation.iter().all(|theirs| name(ours) != name(theirs)))
    );
    assert!(
        Value::from(audits.clone())
            .to_string()
            .contains(r#"{"name":"KEELWATCH_GITHUB_APP_ID","value":"1234567"}"#)
    );
    let of_kind = |kind: &str| rotation.iter().find(|object| object["kind"] == kind).unwrap();
    assert_eq!(
        of_kind("Namespace")["metadata"]["annotations"]["argocd.argoproj.io/sync-options"],
        "Prune=false,Delete=false"
    );
    assert!(of_kind("Job")["spec"]["ttlSecondsAfterFinished"].is_null(), "self-heal would run it again");
    let parked = audits.iter().find(|object| object["metadata"]["name"] == "keelwatch-parked-clock").unwrap();
    assert!(
        parked["data"].is_null()
            && parked["metadata"]["annotations"]["helm.toolkit.fluxcd.io/driftDetection"] == "disabled"
    );
}

#[test]
#[ignore = "needs actionlint"]
fn each_pipeline_is_detected_runs_the_pushed_image_and_is_valid() {
    let workflow = ".github/workflows/keelwatch-prod.yaml";
    for (marker, file) in [
        (".github/workflows/x.yaml", workflow),
        (".gitlab-ci.yml", "keelwatch/gitlab-ci.yml"),
        ("cloudbuild.yaml", "keelwatch/cloudbuild-pr.yaml"),
    ] {
        let user = User::new();
        user.start_repo(&[(marker, "# mine")]);
        user.in_repo(INIT).ran().exits(0).prints(&format!("Wrote {file}")).prints(" --ci\n");
        assert_eq!(user.read(&format!("{REPO}/{marker}")), "# mine");
        let text = user.read(&format!("{REPO}/{file}"));
        assert!(
            text.contains(&format!("registry.invalid/keelwatch:{}-ci", env!("CARGO_PKG_VERSION")))
                && !text.contains("cargo")
        );
        let pipeline = only_document(&text).unwrap();
        if file == workflow {
            user.command("actionlint").current_dir(user.path(REPO)).arg(file).ran().exits(0);
        } else if let Some(schema) =
            shared("samples/schemas/cloudbuild.json").filter(|_| file.contains("cloudbuild"))
        {
            jsonschema::validate(&serde_json::from_slice(&fs::read(schema).unwrap()).unwrap(), &pipeline)
                .unwrap();
        }
    }
}

#[test]
fn a_newer_keelwatch_upgrades_its_own_files_and_overwrites_nothing_of_the_users() {
    use sha2::Digest;
    let user = User::new();
    user.start_repo(&[]);
    user.in_repo(&format!("{INIT} --dry-run")).ran().exits(0).prints("Would write");
    assert!(!user.path("repo/keelwatch").exists());
    user.in_repo(&format!("{INIT} --deploy-with helmfile")).ran().exits(0);
    let file = |path: &str| user.read(&format!("{REPO}/keelwatch/{path}"));
    let chart = file("chart/Chart.yaml");
    user.edit("keelwatch/chart/Chart.yaml", &format!("\u{feff}{}", chart.replace('\n', "\r\n")));
    user.in_repo("init").ran().exits(0).prints("is up to date");

    // As an older keelwatch would have left it.
    let mut record: Value = serde_json::from_str(&file("init.json")).unwrap();
    let hash = String::from_iter(sha2::Sha256::digest("old")[..12].iter().map(|byte| format!("{byte:02x}")));
    for path in [
        "keelwatch/chart/Chart.yaml",
        "keelwatch/chart/templates/gone.yaml",
        "keelwatch/helmfile.yaml",
        "keelwatch/../mine",
    ] {
        record["files"][path] = hash.clone().into();
        user.edit(path, "old");
    }
    user.edit("keelwatch/init.json", &record.to_string());
    user.edit("keelwatch/values.yaml", "mine");
    user.edit("keelwatch/helmfile.yaml", "mine");
    user.edit("keelwatch/chart/Chart.yaml", "mine");
    user.in_repo("init").ran().exits(2).says("nothing was written").says("keelwatch/chart/Chart.yaml");
    user.edit("keelwatch/chart/Chart.yaml", "old");
    user.in_repo("init")
        .ran()
        .exits(0)
        .prints("Upgraded 1 file")
        .prints("Kept your version of keelwatch/helmfile.yaml");
    assert_eq!(
        ["chart/Chart.yaml", "values.yaml", "helmfile.yaml", "../mine"].map(file),
        [&chart, "mine", "mine", "old"]
    );
    assert!(!user.path("repo/keelwatch/chart/templates/gone.yaml").exists());

    user.in_repo("init --cluster staging").ran().exits(2).says("a --folder of its own");
    user.edit(".gitignore", "*.tpl");
    user.in_repo("init").ran().exits(0).prints("Git ignores keelwatch/chart/templates/_");

    record["version"] = "99.0.0".into();
    user.edit("keelwatch/init.json", &record.to_string());
    user.in_repo("init").ran().exits(2).says("upgrade keelwatch");
}

#[test]
fn a_mistake_in_the_flags_writes_nothing() {
    let user = User::new();
    user.start_repo(&[]);
    for (arguments, complaint) in [
        ("init".to_owned(), "--cluster"),
        (INIT.replace("https://", "https://me:s3cret@"), "no credentials"),
        (INIT.replace("https://", "./"), "HTTPS or SSH URL"),
        (INIT.replace("registry.invalid", "https://registry.invalid"), "leave out the scheme"),
        (format!("{INIT} --folder ../outside"), "inside the repo"),
        (format!("{INIT} --release a;b"), "--release"),
        (format!("{INIT} --deploy-with argocd"), "git remote add origin"),
    ] {
        user.in_repo(&arguments).ran().exits(2).says(complaint).never_shows("s3cret");
    }
    assert_eq!(user.git(REPO, "status --porcelain"), "");
}
