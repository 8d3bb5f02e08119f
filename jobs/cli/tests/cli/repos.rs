//! Audits of whole repos: environments, kustomize, Flux, Argo CD, and values that are filled in later.

use keelwatch_testkit::{
    openssl::{EC, OpenSsl},
    secrets::secret,
};
use serde_json::{Value, json};

use crate::{
    mesh::control,
    support::{Finish, NONE, Ran, User},
};

const MESHED: &str =
    "{apiVersion: v1, kind: Namespace, metadata: {name: shop, annotations: {linkerd.io/inject: enabled}}}\n";
const BROKEN_DB: &str = "fail mesh.protocol-port deployment/shop/db";
const RELEASE: &str =
    "{apiVersion: helm.toolkit.fluxcd.io/v2, kind: HelmRelease, metadata: {name: bus, namespace: shop}}\n";
const OPAQUE_PATCH: &str = "{apiVersion: apps/v1, kind: Deployment, metadata: {name: db}, spec: {template: {metadata: \
    {annotations: {config.linkerd.io/opaque-ports: '3307'}}}}}";

fn db(metadata: &str, annotations: &str) -> String {
    format!(
        "# The database.\napiVersion: apps/v1\nkind: Deployment\nmetadata: {{name: db, {metadata}}}\nspec:\n  template:\n    \
         metadata: {{labels: {{app: db}}, annotations: {{{annotations}}}}}\n    \
         spec: {{containers: [{{name: db, image: mysql, ports: [{{name: db, containerPort: 3307}}]}}]}}\n"
    )
}

fn repo(files: &[(&str, &str)]) -> User {
    let user = User::new();
    files.iter().for_each(|(path, content)| user.write(&format!("repo/{path}"), content));
    user
}

fn audit(user: &User) -> Ran {
    user.run("audit mesh -f repo -o json --fail-on never").exits(0)
}

fn skipped(ran: &Ran) -> Vec<String> {
    let line = |it: &Value| format!("{}: {}", it["what"].as_str().unwrap(), it["why"].as_str().unwrap());
    ran.result()["skipped"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn each_environment_is_judged_with_its_own_context() {
    let opaque_server = "{apiVersion: policy.linkerd.io/v1beta3, kind: Server, metadata: {name: db, namespace: shop}, \
        spec: {podSelector: {}, port: db, proxyProtocol: opaque}}";
    let plain = db("namespace: shop", "");
    let user = repo(&[
        ("ns.yaml", MESHED),
        ("prod/db.yaml", &plain),
        ("staging/db.yaml", &plain),
        ("staging/server.yaml", opaque_server),
    ]);
    let ran = audit(&user);
    let result = ran.result();
    assert_eq!(ran.findings(), [BROKEN_DB]);
    assert!(result["findings"][0]["message"].as_str().unwrap().starts_with("In prod: "));
    assert_eq!(result["findings"][0]["location"], json!({"file": "repo/prod/db.yaml", "line": 2}));
    assert_eq!(result["data"]["workloads"][1]["environment"], "staging");

    let user = repo(&[("prod/db.yaml", &plain), ("staging/db.yaml", &plain), ("staging/ns.yaml", MESHED)]);
    assert!(audit(&user).stdout.contains("prod does not define the Namespace shop"));

    let fixed = db("namespace: shop", "config.linkerd.io/opaque-ports: '3307'");
    let ran = audit(&repo(&[("all.yaml", &[MESHED, &plain, &fixed].join("---\n"))]));
    assert_eq!(skipped(&ran), ["deployment/shop/db: replaced later in the same file"]);
}

#[test]
fn a_policy_of_one_environment_does_not_excuse_another() {
    let policy = |name, egress| {
        format!(
            "{{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {{name: {name}}}, spec: {{podSelector: {{}}, policyTypes: [Egress], egress: {egress}}}}}"
        )
    };
    let user = repo(&[
        ("prod/deny.yaml", &policy("deny", "[]")),
        ("test/deny.yaml", &policy("deny", "[]")),
        ("test/allow.yaml", &policy("allow", "[{}]")),
    ]);
    let result = user.run("audit network -f repo -o json --fail-on never").exits(0).result();
    assert!(result["findings"][0]["message"].as_str().unwrap().starts_with("In prod: "), "{result}");
}

fn overlays() -> User {
    repo(&[
        ("base/db.yaml", &db("", "")),
        ("base/ns.yaml", MESHED),
        ("base/kustomization.yaml", "resources: [db.yaml, ns.yaml]"),
        ("overlays/prod/kustomization.yaml", "{namespace: shop, resources: [../../base]}"),
        (
            "overlays/test/kustomization.yaml",
            "{namespace: shop, resources: [../../base], patches: [{path: opaque.yaml}]}",
        ),
        ("overlays/test/opaque.yaml", OPAQUE_PATCH),
    ])
}

#[test]
#[ignore = "needs kubectl"]
fn overlays_are_rendered_and_findings_lead_to_the_base() {
    let user = overlays();
    let ran = audit(&user);
    assert_eq!((ran.findings(), skipped(&ran)), (vec![BROKEN_DB.to_owned()], vec![]));
    assert_eq!(ran.result()["findings"][0]["location"], json!({"file": "repo/base/db.yaml", "line": 2}));
    assert_eq!(ran.result()["judged"][0], json!({"kind": "workload", "count": 2}));
    user.run("audit mesh -f repo/overlays/prod/kustomization.yaml").exits(1);
    user.run("audit mesh -f repo/overlays/test --fail-on unknown").exits(0);

    user.write("repo/overlays/prod/kustomization.yaml", "resources: [../../base, gone.yaml]");
    user.write("repo/remote/kustomization.yaml", "resources: ['https://127.0.0.1:1/base']");
    user.write("repo/loop/kustomization.yaml", "resources: [.]");
    let ran = audit(&user);
    assert_eq!(
        ran.findings(),
        ["loop", "overlays/prod"]
            .map(|name| format!("unknown mesh.unreadable file/repo/{name}/kustomization.yaml"))
    );
    assert!(
        skipped(&ran)
            .contains(&"file/repo/remote/kustomization.yaml: it would fetch from a remote".to_owned())
    );
}

#[test]
fn with_no_kustomize_the_result_is_unknown() {
    let ran = overlays().keelwatch("audit mesh -f repo -o json").env("PATH", "/nowhere").ran().exits(0);
    assert_eq!(
        (ran.findings(), skipped(&ran).len()),
        (vec!["unknown mesh.not-covered source/files".to_owned()], 2)
    );
    assert!(ran.stdout.contains("put `kustomize` or `kubectl` on the PATH"));
}

#[test]
#[ignore = "needs kubectl"]
fn flux_and_argo_cd_put_their_folders_in_a_namespace() {
    let flux = |more: &str| {
        format!(
            "{{apiVersion: kustomize.toolkit.fluxcd.io/v1, kind: Kustomization, metadata: {{name: db}}, spec: {{path: ./apps/db, targetNamespace: shop, {more}}}}}"
        )
    };
    let argo = "{apiVersion: argoproj.io/v1alpha1, kind: Application, metadata: {name: db}, spec: {source: {path: apps/db}, destination: {namespace: shop}}}";
    for deployer in [&flux(""), argo] {
        let user =
            repo(&[("clusters/db.yaml", deployer), ("ns.yaml", MESHED), ("apps/db/db.yaml", &db("", ""))]);
        assert_eq!(audit(&user).findings(), [BROKEN_DB]);
        user.write("repo/apps/db/kustomization.yaml", "resources: [db.yaml]");
        assert_eq!((audit(&user).findings(), skipped(&audit(&user))), (vec![BROKEN_DB.to_owned()], vec![]));
        user.write("repo/clusters/db.yaml", flux(&format!("patches: [{{patch: \"{OPAQUE_PATCH}\"}}]")));
        assert_eq!(audit(&user).findings(), NONE);
        user.write("repo/clusters/db.yaml", deployer.replace("apps/db", "elsewhere"));
        assert!(skipped(&audit(&user))[0].ends_with("/default/db: its source is not in the input"));
    }
}

#[test]
fn what_was_skipped_is_said_in_every_format() {
    let user = repo(&[("all.yaml", &[MESHED, RELEASE].join("---\n"))]);
    assert_eq!(audit(&user).findings(), ["unknown mesh.not-covered source/files"]);

    user.write("repo/web.yaml", db("", ""));
    user.write(
        "repo/key.yaml",
        "{kind: Secret, metadata: {name: k}, data: {a: 'ENC[AES256_GCM,data:x]'}, sops: {mac: x}}",
    );
    let summary =
        "Judged 1 workload and 1 Namespace. Skipped 1 HelmRelease (not rendered) and 1 Secret (SOPS).";
    let table = user.run("audit mesh -f repo --results results").exits(0).stdout;
    assert!(table.contains(summary) && table.contains("pipe `helm template`"), "{table}");
    assert!(user.run("audit mesh -f repo -o markdown").stdout.replace('\\', "").contains(summary));
    user.run("report --results results").exits(0);
    assert!(user.read("keelwatch-report/index.html").contains(summary));

    user.write("repo/.deploy/db.yaml", db("", ""));
    user.write("repo/chart/Chart.yaml", "name: chart");
    user.write("repo/chart/templates/db.yaml", "kind: {{ .Values.kind }}");
    user.write("repo/job.yaml", "kind: Job\nspec:\n  {% if a %}\n  b: {{ c }}\n");
    assert_eq!(
        skipped(&audit(&user))[..3],
        ["file/repo/.deploy: hidden", "file/repo/chart: not rendered", "file/repo/job.yaml: not rendered"]
    );
}

#[test]
fn values_that_a_later_tool_fills_in_are_skipped_and_not_failed() {
    for (value, why) in [
        ("ENC[AES256_GCM,data:x,type:str]", "SOPS"),
        ("${ISSUER}", "not yet substituted"),
        ("<path:a#b>", "not yet substituted"),
    ] {
        let issuer = json!({"kind": "Secret", "metadata": {"name": "linkerd-identity-issuer", "namespace": "linkerd"}, "data": {"tls.crt": value, "tls.key": value}});
        let roots = control("linkerd-identity-trust-roots", json!({"ca-bundle.crt": value}));
        let user = repo(&[("a.json", &issuer.to_string()), ("b.json", &roots.to_string())]);
        for job in ["mesh", "certs"] {
            let ran = user.run(&format!("audit {job} -f repo -o json")).exits(0);
            assert_eq!(ran.findings(), [format!("unknown {job}.not-covered source/files")]);
            assert_eq!(skipped(&ran)[1], format!("secret/linkerd/linkerd-identity-issuer: {why}"));
        }
    }
    let ran = audit(&repo(&[("db.yaml", &db("", "linkerd.io/inject: '${MESH}'"))]));
    assert_eq!(skipped(&ran)[0], "deployment/default/db: not yet substituted");
}

#[test]
fn a_repeated_key_is_read_as_kubectl_reads_it() {
    let twice =
        db("namespace: shop", "config.linkerd.io/opaque-ports: '3307', config.linkerd.io/opaque-ports: '1'");
    let ran = audit(&repo(&[("ns.yaml", MESHED), ("db.yaml", &twice)])).says("db.yaml: line 7 repeats a key");
    assert_eq!(ran.findings(), [BROKEN_DB]);
}

#[test]
fn an_issuer_under_an_anchor_with_no_room_for_it_fails() {
    let ssl = OpenSsl::new();
    ssl.ca("root", "/CN=root", 4000, EC);
    ssl.leaf("anchor", "root", "/CN=anchor", 900, "basicConstraints=CA:TRUE,pathlen:0");
    ssl.leaf("issuer", "anchor", "/CN=identity", 400, "basicConstraints=CA:TRUE");
    let issuer = secret("linkerd", "linkerd-identity-issuer", &[("tls.crt", &ssl.text("issuer.crt"))]);
    let roots = control("linkerd-identity-trust-roots", json!({"ca-bundle.crt": ssl.text("anchor.crt")}));
    let ran = audit(&repo(&[("a.json", &issuer.to_string()), ("b.json", &roots.to_string())]));
    assert_eq!(ran.findings(), ["fail mesh.identity secret/linkerd/linkerd-identity-issuer"]);
}

#[test]
fn a_plan_may_have_merge_keys_and_numbers_in_quotes() {
    let user = User::new();
    let plan = "name: p\nparallelism: '2'\nstages:\n  - &d {name: a, retries: \"1\", run: [echo, 1]}\n  - {<<: *d, name: b}\n";
    user.write("plan.yaml", plan);
    let result = user.run("stages run plan.yaml --no-store -o json").exits(0).result();
    assert_eq!(result["data"]["stages"].as_array().unwrap().len(), 2);
    user.write("plan.yaml", plan.replace("name: b", "name: b, retrys: 2"));
    user.run("stages run plan.yaml --no-store").exits(2).says("plan.yaml:5:").says("did you mean `retries`?");
}

#[test]
#[ignore = "needs kubectl"]
fn the_shared_cases_get_their_right_results() {
    let Some(cases) = keelwatch_testkit::samples::shared("cases/files") else { return };
    for (case, expected) in [
        ("two-envs", BROKEN_DB),
        ("kustomize-namespace", BROKEN_DB),
        ("duplicate-key", BROKEN_DB),
        ("helmrelease-only", "unknown mesh.not-covered source/files"),
        ("annotation-typo", "warn mesh.annotation deployment/shop/web"),
        ("config-bad-ports", "fail mesh.config configmap/linkerd/linkerd-config"),
        ("pod-security", "fail mesh.pod-security namespace/shop"),
        ("cni-init-container", "warn mesh.init-container deployment/shop/web"),
        ("unmeshed-server", "warn mesh.protocol-port service/shop/bus"),
        ("await-noise", ""),
        ("remedy-twice", "fail mesh.protocol-port deployment/shop/bus"),
        ("kafka-9094", "warn mesh.protocol-port deployment/shop/broker"),
    ] {
        let ran = User::new().run(&format!("audit mesh -f {} -o json", cases.join(case).display()));
        assert_eq!(ran.findings().concat(), expected, "{case}");
    }
}

#[test]
#[ignore = "needs kubectl"]
fn a_failed_build_shows_no_secret_and_a_file_that_is_not_listed_is_not_applied() {
    let user =
        repo(&[("kustomization.yaml", "secretGenerator: [{name: s, literals: [password=hunter2, oops]}]")]);
    assert!(audit(&user).never_shows("hunter2").stdout.contains("literals or files are not valid"));

    let user = repo(&[
        ("kustomization.yaml", "resources: [db.yaml]"),
        ("db.yaml", &db("namespace: shop", "")),
        ("ns.yaml", MESHED),
    ]);
    assert_eq!(skipped(&audit(&user)), ["file/repo/ns.yaml: its kustomization does not list it"]);
}

#[test]
#[ignore = "needs kubectl"]
fn flux_ties_the_folders_of_a_cluster_together_and_reaches_those_below() {
    let flux = |name: &str, path: &str, more: &str| {
        format!(
            "{{apiVersion: kustomize.toolkit.fluxcd.io/v1, kind: Kustomization, metadata: {{name: {name}}}, spec: {{path: {path}, {more}}}}}\n---\n"
        )
    };
    let user = repo(&[
        ("infra/meshed/ns.yaml", MESHED),
        ("infra/plain/ns.yaml", &MESHED.replace("enabled", "disabled")),
        ("apps/live/db/db.yaml", &db("namespace: shop", "")),
        ("apps/test/db/db.yaml", &db("namespace: shop", "")),
    ]);
    assert_eq!(audit(&user).findings(), ["unknown mesh.not-covered namespace/shop"]);

    user.write("repo/apps/live/db/db.yaml", db("", ""));
    user.write("repo/apps/live/db/kustomization.yaml", "resources: [db.yaml]");
    user.write(
        "repo/clusters/prod/f.yaml",
        flux("i", "infra/meshed", "") + &flux("a", "apps/live", "targetNamespace: shop"),
    );
    user.write("repo/clusters/dev/f.yaml", flux("i", "infra/plain", "") + &flux("a", "apps/test", ""));
    assert_eq!(audit(&user).findings(), [BROKEN_DB]);
}

#[test]
fn an_object_that_the_api_server_would_refuse_or_rename_is_not_passed() {
    let job = |annotations| json!({"kind": "Job", "metadata": {"generateName": "j-"}, "spec": {"template": {"metadata": {"annotations": annotations}, "spec": {}}}});
    let user = repo(&[(
        "jobs.json",
        &format!("{}\n{}", job(json!({"linkerd.io/inject": "enabled"})), job(json!({}))),
    )]);
    user.run("audit mesh -f repo --linkerd-version 2.19").exits(1);
    for (broken, cause) in [
        (job(json!(["a"])).to_string(), "are a list"),
        (db("", "").replace("containers: [", "containers: ").replace("}]}]}", "}]}}"), "are not a list"),
        (db("", "").replace("kind: Deployment\n", ""), "has no kind"),
    ] {
        repo(&[("a.yaml", &broken)]).run("audit mesh -f repo").exits(2).says(cause);
    }
    assert_eq!(
        skipped(&audit(&repo(&[("db.yaml", &db("namespace: '${NS}'", ""))]))),
        ["deployment/${NS}/db: not yet substituted"]
    );
    let misspelt = "{apiVersion: v1, kind: NAMESPACE, metadata: {name: shop}}";
    assert_eq!(skipped(&audit(&repo(&[("a.yaml", misspelt)]))), ["namespace/default/shop: no such kind"]);
    assert_eq!(skipped(&audit(&repo(&[("a.yaml", "\0GITCRYPT\0\u{7f}")]))), ["file/repo/a.yaml: git-crypt"]);
}
