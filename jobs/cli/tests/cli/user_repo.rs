//! A user's own small repo, with no keelwatch in it.

use crate::support::{Finish, Ran, User};

pub const REPO: &str = "repo";
pub const PLAIN: &str = "team: shop";
/// Before Linkerd's native sidecars, the proxy keeps a Job from ending.
pub const BADLY_MESHED: &str =
    "linkerd.io/inject: enabled, config.alpha.linkerd.io/proxy-enable-native-sidecar: 'false'";
pub const WELL_MESHED: &str =
    "linkerd.io/inject: enabled, config.alpha.linkerd.io/proxy-enable-native-sidecar: 'true'";
pub const CHART_TEMPLATE: &str = "charts/shop/templates/cronjob.yaml";
pub const BASE_FILE: &str = "base/cronjob.yaml";

pub fn cron_job(name: &str, annotations: &str) -> String {
    let pod = format!(
        "{{metadata: {{annotations: {{{annotations}}}}}, spec: {{restartPolicy: Never, containers: [{{name: c, image: shop.invalid/c}}]}}}}"
    );
    format!(
        "apiVersion: batch/v1\nkind: CronJob\nmetadata:\n  name: {name}\nspec:\n  schedule: 0 3 * * *\n  suspend: true\n  \
         jobTemplate:\n    spec:\n      template: {pod}\n"
    )
}

impl User {
    pub fn start_repo(&self, files: &[(&str, &str)]) {
        self.git(".", &format!("init -b main {REPO}"));
        files.iter().for_each(|(path, content)| self.edit(path, content));
        self.commit_all();
    }

    /// Each environment's values choose the CronJob's annotations.
    pub fn start_helmfile_repo(&self) {
        let helmfile = "environments:\n  staging:\n  {{- if true }}\n  prod: {values: [{name: {{ quote \"x\" }} }]}\n  {{- end }}\n---\nreleases:\n\
            - {name: shop, namespace: shop, chart: ./charts/shop, values: ['values/{{ .Environment.Name }}.yaml']}\n";
        let plain = format!("annotations: {PLAIN:?}");
        self.start_repo(&[
            ("helmfile.yaml.gotmpl", helmfile),
            ("charts/shop/Chart.yaml", "{apiVersion: v2, name: shop, version: 1.0.0}"),
            (
                CHART_TEMPLATE,
                &cron_job("nightly", " {{ required \"set annotations\" .Values.annotations }} "),
            ),
            ("values/staging.yaml", &plain),
            ("values/prod.yaml", &plain),
        ]);
    }

    pub fn start_kustomize_repo(&self) {
        self.start_repo(&[
            ("base/kustomization.yaml", "{namespace: shop, resources: [cronjob.yaml]}"),
            (BASE_FILE, &cron_job("nightly", PLAIN)),
            ("overlays/staging/kustomization.yaml", "resources: [../../base]"),
            ("overlays/prod/kustomization.yaml", "resources: [../../base]"),
        ]);
    }

    pub fn edit(&self, path: &str, content: &str) {
        self.write(&format!("{REPO}/{path}"), content);
    }

    pub fn commit_all(&self) {
        self.git(REPO, "add --all");
        self.git(REPO, "commit --allow-empty -m change");
    }

    pub fn in_repo(&self, arguments: &str) -> std::process::Command {
        let mut command = self.keelwatch(arguments);
        command.current_dir(self.path(REPO));
        command
    }

    pub fn check(&self, flags: &str) -> Ran {
        self.in_repo(&format!("check {flags}")).ran()
    }
}
