//! `keelwatch check` on a laptop, with no cluster.

use std::fs;

use crate::{
    support::{Finish, User},
    user_repo::*,
};

const FINDING: &str = "cronjob/shop/nightly";

fn values(annotations: &str) -> String {
    format!("annotations: {annotations:?}")
}

#[test]
#[ignore = "needs helmfile"]
fn a_fault_that_staging_has_is_still_new_when_it_reaches_prod() {
    let with_helmfile = User::new();
    with_helmfile.start_helmfile_repo();
    let with_kustomize = User::new();
    with_kustomize.start_kustomize_repo();
    let by_values = |name: &str| with_helmfile.edit(&format!("values/{name}.yaml"), &values(BADLY_MESHED));
    let by_patch = |name: &str| {
        with_kustomize.edit(&format!("overlays/{name}/patch.yaml"), &cron_job("nightly", BADLY_MESHED));
        let kustomization =
            "{resources: [../../base], patches: [{path: patch.yaml, target: {kind: CronJob}}]}";
        with_kustomize.edit(&format!("overlays/{name}/kustomization.yaml"), kustomization);
    };
    for (user, plant, file) in [
        (&with_helmfile, &by_values as &dyn Fn(&str), CHART_TEMPLATE),
        (&with_kustomize, &by_patch, BASE_FILE),
    ] {
        assert!(!user.check("--base main").exits(0).prints("Judged ").stdout.contains("Skipped"));
        plant("staging");
        user.check("--base main").exits(1).prints(FINDING).prints("In staging:").prints(file);
        user.commit_all();
        user.check("").exits(0).prints("Not shown: 1 finding");
        user.git(REPO, "switch -c change");
        plant("prod");
        user.check("--base main").exits(1).prints(FINDING);
        user.check("--base main --fail-on never").exits(0);
        user.check("--base main --dry-run").exits(1).prints("**1 new**");
        assert!(user.git(REPO, "status --porcelain --ignored").lines().all(|line| line.contains("prod")));
    }
    with_helmfile.check("--base main -e staging").exits(0);
    with_helmfile.check("--base main -e prdo").exits(2).says("has the environment prdo");
}

#[test]
fn the_merge_base_is_the_baseline_and_ignored_files_are_no_part_of_the_change() {
    let user = User::new();
    user.start_repo(&[
        ("a.yaml", &cron_job("old", BADLY_MESHED)),
        (".gitignore", "out/"),
        (".gitattributes", "a.yaml export-ignore"),
    ]);
    user.git(REPO, "branch change");
    user.edit("a.yaml", &cron_job("old", WELL_MESHED));
    user.commit_all();
    user.git(REPO, "switch change");
    user.edit("out/b.yaml", &cron_job("ignored", BADLY_MESHED));
    user.check("--base main").exits(0);
    user.edit("my apps/b.yaml", &cron_job("new", BADLY_MESHED));
    user.in_repo("check --base main")
        .current_dir(user.path("repo/my apps"))
        .ran()
        .exits(1)
        .prints("my apps/b.yaml:1");
    user.check("a.yaml --base main").exits(0);
    user.check("--base main --exclude-path my*").exits(0).prints("my* (excluded)");
    user.check("--base mian").exits(2).says("no branch, tag or commit mian");
    user.check("nowhere --base main").exits(2).says("cannot read nowhere");
    user.run("check").exits(2).says("not in a Git work tree");
}

#[test]
#[ignore = "needs helmfile"]
fn what_cannot_be_rendered_or_read_never_passes_in_silence() {
    let user = User::new();
    user.start_helmfile_repo();
    let only_git = user.path("bin");
    fs::create_dir(&only_git).unwrap();
    let git = keelwatch_testkit::process::stdout_of(
        std::process::Command::new("sh").args(["-c", "command -v git"]),
    );
    std::os::unix::fs::symlink(git, only_git.join("git")).unwrap();
    user.in_repo("check").env("PATH", &only_git).ran().exits(1).prints("helmfile is not installed");
    user.edit("values/prod.yaml", "other: 1");
    user.check("").exits(1).prints("step/render-head/helmfile.yaml.gotmpl/prod").prints("set annotations");
    user.commit_all();
    user.check("").exits(1);
    user.edit("values/prod.yaml", &values(PLAIN));
    user.check("").exits(0).prints("step/render-base");

    let user = User::new();
    user.start_kustomize_repo();
    user.in_repo("check").env("PATH", &only_git).ran().exits(1).prints("no kustomize or kubectl");
    user.edit("broken.yaml", "apiVersion: v1\nkind: [");
    let remote = "{apiVersion: helm.toolkit.fluxcd.io/v2, kind: HelmRelease, metadata: {name: bus}, spec: {values: {a: 1}}}";
    user.edit("bus.yaml", remote);
    user.commit_all();
    user.check("").exits(0);
    user.edit("bus.yaml", &remote.replace('1', "2"));
    user.check("").exits(0).prints("pipeline.not-judged");
    user.edit("broken.yaml", "apiVersion: v1\nkind: [[");
    user.check("").exits(1).prints("file/broken.yaml");

    for files in [[("README.md", "")], [("bus.yaml", remote)]] {
        let user = User::new();
        user.start_repo(&files);
        user.check("").exits(1).prints("--render");
    }
}

#[test]
#[ignore = "needs helm"]
fn a_chart_is_rendered_with_the_values_that_flux_argo_cd_or_its_own_files_give() {
    let flux = r#"{apiVersion: helm.toolkit.fluxcd.io/v2, kind: HelmRelease, metadata: {name: shop, namespace: shop},
        spec: {chart: {spec: {chart: ./charts/shop, sourceRef: {kind: GitRepository, name: own}}}, values: {VALUES}}}"#;
    let argo = r#"{apiVersion: argoproj.io/v1alpha1, kind: Application, metadata: {name: shop},
        spec: {destination: {namespace: shop}, source: {path: charts/shop, helm: {valuesObject: {VALUES}}}}}"#;
    for (file, content) in
        [("apps/shop.yaml", flux), ("apps/shop.yaml", argo), ("charts/shop/values-prod.yaml", "VALUES")]
    {
        let user = User::new();
        user.start_repo(&[
            ("charts/shop/Chart.yaml", "{apiVersion: v2, name: shop, version: 1.0.0}"),
            (
                CHART_TEMPLATE,
                &cron_job("nightly", " {{ required \"set annotations\" .Values.annotations }} "),
            ),
            (file, &content.replace("VALUES", &values(PLAIN))),
        ]);
        assert!(!user.check("").exits(0).stdout.contains("Skipped"), "{content}");
        user.edit(file, &content.replace("VALUES", &values(BADLY_MESHED)));
        user.check("").exits(1).prints("/nightly").prints(CHART_TEMPLATE);
    }
}

#[test]
fn a_render_command_runs_on_each_side_and_gets_no_token() {
    let user = User::new();
    let script = "[ -z \"$KEELWATCH_FORGE_TOKEN\" ] && cat \"$1.txt\"";
    user.start_repo(&[
        ("render", script),
        ("eu.txt", &cron_job("a", BADLY_MESHED)),
        ("us.txt", &cron_job("a", PLAIN)),
    ]);
    user.write("config.yaml", "check: {render: 'sh render {environment}', environments: [eu, us]}");
    let check = || user.in_repo("check --config ../config.yaml").env("KEELWATCH_FORGE_TOKEN", "secret").ran();
    check().exits(0);
    user.edit("us.txt", &cron_job("a", BADLY_MESHED));
    check().exits(1).prints("In us:");
    user.edit("us.txt", "");
    check().exits(1).prints("printed nothing");
}
