//! Changes whose fault could hide from `keelwatch check` behind one that the base has, or in a place that it overlooks.

use keelwatch_testkit::openssl::{EC, OpenSsl};
use serde_json::json;

use crate::{support::User, user_repo::*};

const CHART: (&str, &str) = ("charts/shop/Chart.yaml", "{apiVersion: v2, name: shop, version: 1.0.0}");
const EMPTY_BUILD: &str = "resources: [namespace.yaml]";
const NAMESPACE: &str = "{apiVersion: v1, kind: Namespace, metadata: {name: shop}}";

fn repo_with(files: &[(&str, &str)]) -> User {
    let user = User::new();
    user.start_repo(files);
    user.check("").exits(0);
    user
}

fn application(directory: &str, cluster: &str) -> String {
    format!(
        "{{apiVersion: argoproj.io/v1alpha1, kind: Application, metadata: {{name: shop-{cluster}}}, \
         spec: {{destination: {{name: {cluster}, namespace: shop}}, source: {{path: apps, directory: {{{directory}}}}}}}}}\n---\n"
    )
}

fn tls_secret(name: &str, certificate: &str) -> String {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "namespace": "shop"},
        "stringData": {"tls.crt": certificate}})
    .to_string()
}

#[test]
#[ignore = "needs kubectl and helm"]
fn a_fault_that_nothing_deployed_is_new_once_something_does() {
    let bad = cron_job("nightly", BADLY_MESHED);
    let good = cron_job("other", PLAIN);

    let user = repo_with(&[
        ("prod/kustomization.yaml", EMPTY_BUILD),
        ("prod/namespace.yaml", NAMESPACE),
        ("jobs/kustomization.yaml", "resources: [nightly.yaml]"),
        ("jobs/nightly.yaml", &bad),
    ]);
    user.edit("prod/kustomization.yaml", "resources: [namespace.yaml, ../jobs]");
    user.check("").exits(1).prints("/nightly");

    let user = repo_with(&[("other.yaml", &good), ("apps/nightly.yaml", &bad)]);
    user.edit(
        "flux.yaml",
        "{apiVersion: kustomize.toolkit.fluxcd.io/v1, kind: Kustomization, metadata: {name: apps}, spec: {path: ./apps}}",
    );
    user.check("").exits(1).prints("/nightly");

    let user = repo_with(&[("other.yaml", &good), CHART, (CHART_TEMPLATE, &bad)]);
    user.edit(
        "release.yaml",
        "{apiVersion: helm.toolkit.fluxcd.io/v2, kind: HelmRelease, metadata: {name: shop}, \
         spec: {chart: {spec: {chart: ./charts/shop, sourceRef: {kind: GitRepository, name: own}}}}}",
    );
    user.check("").exits(1).prints("/nightly");
}

#[test]
fn argo_cd_deploys_only_the_files_that_its_directory_options_take_and_each_cluster_counts() {
    let bad = cron_job("nightly", BADLY_MESHED);
    let good = cron_job("other", PLAIN);
    let everything = application("recurse: true", "eu");
    for narrow in ["", "recurse: true, exclude: 'jobs/*'", "recurse: true, include: '{other.yaml,x.yaml}'"] {
        let user = repo_with(&[
            ("argo.yaml", &application(narrow, "eu")),
            ("apps/other.yaml", &good),
            ("apps/jobs/nightly.yaml", &bad),
        ]);
        user.edit("argo.yaml", &everything);
        user.check("").exits(1).prints("cronjob/shop/nightly");
    }

    let in_us = |directory| everything.clone() + &application(directory, "us");
    let user =
        repo_with(&[("argo.yaml", &in_us("")), ("apps/other.yaml", &good), ("apps/jobs/nightly.yaml", &bad)]);
    user.edit("argo.yaml", &in_us("recurse: true"));
    user.check("").exits(1).prints("it is new in us");
}

#[test]
fn an_expired_certificate_is_new_in_each_further_place_and_fixing_one_copy_passes() {
    let ssl = OpenSsl::new();
    ssl.ca("ca", "/CN=ca", 400, EC);
    ssl.leaf("expired", "ca", "/CN=shop", -1, "");
    ssl.leaf("valid", "ca", "/CN=shop", 300, "");
    let [expired, valid] = ["expired.crt", "valid.crt"].map(|name| ssl.text(name));

    for (other_file, other_name) in [("prod/web.yaml", "web"), ("staging/other.yaml", "other")] {
        let user = repo_with(&[
            ("staging/web.yaml", &tls_secret("web", &expired)),
            (other_file, &tls_secret(other_name, &valid)),
        ]);
        user.edit(other_file, &tls_secret(other_name, &expired));
        user.check("").exits(1).prints("certs.expired");
        user.commit_all();
        user.edit("staging/web.yaml", &tls_secret("web", &valid));
        user.check("").exits(0);
    }
}

#[test]
fn a_policy_that_cuts_one_more_workload_off_from_dns_is_worse() {
    let deployment = |name: &str, tier: &str| {
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name, "namespace": "shop"},
            "spec": {"selector": {"matchLabels": {"app": name}}, "template": {
                "metadata": {"labels": {"app": name, "tier": tier}},
                "spec": {"containers": [{"name": "c", "image": "shop.invalid/c"}]}}}})
        .to_string()
    };
    let policy = "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: closed, namespace: shop}, \
                  spec: {podSelector: {matchLabels: {tier: closed}}, policyTypes: [Egress]}}";
    let user = repo_with(&[
        ("policy.yaml", policy),
        ("a.yaml", &deployment("a", "closed")),
        ("b.yaml", &deployment("b", "open")),
    ]);
    user.edit("b.yaml", &deployment("b", "closed"));
    user.check("").exits(1).prints("network.policy-blocks-dns").prints("this change adds to it");
    user.commit_all();
    user.edit("a.yaml", &deployment("a", "open"));
    user.check("").exits(0);
}

#[test]
fn a_namespace_outside_the_paths_still_decides_who_is_meshed() {
    let meshed = "{apiVersion: v1, kind: Namespace, metadata: {name: default, annotations: {linkerd.io/inject: enabled}}}";
    let user =
        repo_with(&[("namespaces.yaml", meshed), ("apps/other.yaml", &cron_job("other", WELL_MESHED))]);
    user.edit(
        "apps/nightly.yaml",
        &cron_job("nightly", "config.alpha.linkerd.io/proxy-enable-native-sidecar: 'false'"),
    );
    user.check("apps").exits(1).prints("mesh.job-sidecar");
}

#[test]
#[ignore = "needs helmfile"]
fn every_environment_and_kube_context_of_every_helmfile_is_rendered() {
    let release = |values: &str, more: &str| {
        format!("- {{name: shop, namespace: shop, chart: ./charts/shop, values: ['{values}.yaml']{more}}}\n")
    };
    let by_environment = format!(
        "environments: {{staging: {{}}}}\n---\nreleases:\n{}",
        release("{{ .Environment.Name }}", "")
    );
    let by_context = format!(
        "releases:\n{}{}",
        release("default", ", kubeContext: eu"),
        release("staging", ", kubeContext: us")
    );
    for (files, edited) in [
        (vec![("helmfile.yaml.gotmpl", by_environment.as_str())], "default.yaml"),
        (vec![("shop.helmfile.yaml.gotmpl", &by_environment)], "staging.yaml"),
        (
            vec![
                ("helmfile.yaml", "helmfiles:\n- helmfile-shop.yaml.gotmpl"),
                ("helmfile-shop.yaml.gotmpl", &by_environment),
            ],
            "staging.yaml",
        ),
        (vec![("helmfile.yaml", &by_context)], "default.yaml"),
        (vec![("helmfile.yaml", &by_context)], "staging.yaml"),
    ] {
        let template = cron_job("nightly", " {{ .Values.annotations }} ");
        let plain = format!("annotations: {PLAIN:?}");
        let shared = [CHART, (CHART_TEMPLATE, &template), ("default.yaml", &plain), ("staging.yaml", &plain)];
        let user = repo_with(&[&shared, files.as_slice()].concat());
        user.edit(edited, &format!("annotations: {BADLY_MESHED:?}"));
        user.check("").exits(1).prints("cronjob/shop/nightly");
    }
}

#[test]
fn a_further_mistake_in_a_place_that_has_one_is_new_and_fixing_one_of_two_passes() {
    let namespace = |metadata: &str| {
        format!("{{apiVersion: v1, kind: Namespace, metadata: {{name: default, {metadata}}}}}\n---\n")
    };
    let annotated = |annotations: &str| {
        namespace(&format!("annotations: {{{annotations}}}")) + &cron_job("a", WELL_MESHED)
    };
    let bad_ports = "config.linkerd.io/skip-inbound-ports: x";
    let restricted =
        namespace("labels: {pod-security.kubernetes.io/enforce: baseline}") + &cron_job("a", WELL_MESHED);
    let webhook = |spared: &str| {
        format!(
            "{{apiVersion: admissionregistration.k8s.io/v1, kind: MutatingWebhookConfiguration, metadata: {{name: h}}, \
             webhooks: [{{name: h, clientConfig: {{service: {{name: h, namespace: own}}}}, \
             rules: [{{apiGroups: [''], operations: [CREATE], resources: [pods]}}], namespaceSelector: \
             {{matchExpressions: [{{key: kubernetes.io/metadata.name, operator: NotIn, values: [{spared}]}}]}}}}]}}"
        )
    };
    for (one, two) in [
        (annotated(bad_ports), annotated(&format!("{bad_ports}, linkerd.io/inject: 'true'"))),
        (restricted.clone(), format!("{restricted}---\n{}", cron_job("b", WELL_MESHED))),
        (webhook("kube-system"), webhook("other")),
    ] {
        let user = repo_with(&[("a.yaml", &one)]);
        user.edit("a.yaml", &two);
        user.check("").exits(1).prints("this change adds to it");
        user.commit_all();
        user.edit("a.yaml", &one);
        user.check("").exits(0);
    }
}

#[test]
#[ignore = "needs kubectl and helm"]
fn what_argo_cd_and_flux_lay_over_a_folder_is_applied_or_named() {
    let argo = |source: &str| {
        format!(
            "{{apiVersion: argoproj.io/v1alpha1, kind: Application, metadata: {{name: a}}, spec: {{source: {{{source}}}}}}}"
        )
    };
    let dns = "{apiVersion: apps/v1, kind: Deployment, metadata: {name: coredns, namespace: kube-system}, spec: {replicas: 2}}";
    let policy = "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: p}, \
                  spec: {podSelector: {}, egress: [{to: [{namespaceSelector: {}, podSelector: {matchLabels: {k8s-app: kube-dns}}}]}]}}";
    let plain = argo("path: apps");
    let build = ("apps/kustomization.yaml", "resources: [a.yaml]");
    for (object, overlay, code) in [
        (dns, "replicas: [{name: coredns, count: '0'}]", "network.dns-scaled-to-zero"),
        (policy, "commonLabels: {k8s-app: shop}", "network.policy-blocks-dns"),
    ] {
        let user = repo_with(&[("argo.yaml", &plain), build, ("apps/a.yaml", object)]);
        user.edit("argo.yaml", &argo(&format!("path: apps, kustomize: {{{overlay}}}")));
        user.check("").exits(1).prints(code);
    }

    let flux = "{apiVersion: kustomize.toolkit.fluxcd.io/v1, kind: Kustomization, metadata: {name: a}, spec: {path: apps}}";
    for (deployer, file) in [(plain.as_str(), "apps/.argocd-source.yaml"), (flux, ".sourceignore")] {
        let user = repo_with(&[("deployer.yaml", deployer), build, ("apps/a.yaml", dns)]);
        user.edit(file, "{}");
        user.check("").exits(0).prints("pipeline.not-judged").prints(file);
    }

    let user = repo_with(&[
        (
            "argo.yaml",
            &argo("path: charts/shop, helm: {fileParameters: [{name: annotations, path: pod.txt}]}"),
        ),
        CHART,
        (CHART_TEMPLATE, &cron_job("nightly", " {{ .Values.annotations }} ")),
        ("charts/shop/pod.txt", PLAIN),
    ]);
    user.edit("charts/shop/pod.txt", BADLY_MESHED);
    user.check("").exits(1).prints("/nightly");
}
