//! What helmfile renders, the pipelines' files, and the ways in which the program is started.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
};

use keelwatch_input::manifests::documents;
use keelwatch_testkit::{
    fake::{Scenario, TOKEN},
    forge::{self, Dialect, MockForge},
};
use serde_json::{Value, json};

use crate::{
    fork::{FORK, least_values, read_yaml},
    support::{Finish, User, path_with_keelwatch, source_root},
};

const BUILDS: [(&str, &str); 2] =
    [("ci/cloudbuild.yaml", "merge"), ("ci/cloudbuild-pr.yaml", "pull-request")];

fn user_with(pointer: &str, value: Value) -> User {
    let user = User::new();
    let mut values = least_values();
    *pointer.split('/').fold(&mut values, |inner, key| &mut inner[key]) = value;
    user.fork(&values);
    user
}

fn of_kind(rendered: &str, kind: &str) -> Vec<Value> {
    documents(rendered).map(|one| one.content.unwrap()).filter(|object| object["kind"] == kind).collect()
}

#[test]
#[ignore = "needs helmfile"]
fn each_environment_renders_a_valid_config_and_asks_only_for_what_its_platform_allows() {
    let user = user_with("rotation/id", json!(""));
    let rotating = user_with("rotation/id", json!("r1"));
    for (environment, levels, rotates) in [
        ("self-managed", "restricted privileged", true),
        ("gke-standard", "restricted privileged", false),
        ("gke-autopilot", "restricted", false),
    ] {
        let rendered = user.helmfile(&format!("-e {environment} template")).exits(0).stdout;
        let namespaces = of_kind(&rendered, "Namespace");
        let level = |own: &Value| own["metadata"]["labels"]["pod-security.kubernetes.io/enforce"].clone();
        assert_eq!(Vec::from_iter(namespaces.iter().map(level)), Vec::from_iter(levels.split(' ')));
        let maps = of_kind(&rendered, "ConfigMap");
        user.write("config.yaml", maps.iter().find_map(|map| map["data"]["config.yaml"].as_str()).unwrap());
        user.run("config check config.yaml").exits(0);

        let rotation = rotating.helmfile(&format!("-e {environment} template"));
        match rotates {
            true => assert_eq!(of_kind(&rotation.exits(0).stdout, "Job").len(), 1),
            false => drop(rotation.exits(1).says("rotates its own root CA")),
        }
    }
    let reads_hosts = user_with("keelwatch/certs/config/hosts", json!(true));
    reads_hosts.helmfile("-e gke-autopilot template").exits(1).says("no access to the host");
}

#[test]
#[ignore = "needs helmfile"]
fn the_watch_overlaps_itself_and_takes_the_place_of_the_sweep() {
    let user =
        user_with("keelwatch/network/watch", json!({"enabled": true, "podMonitor": {"enabled": true}}));
    let rendered = user.helmfile("template").exits(0).stdout;
    let jobs = of_kind(&rendered, "CronJob");
    let spec = |name: &str| &jobs.iter().find(|job| job["metadata"]["name"] == name).unwrap()["spec"];
    let [watch, sweep] = [spec("keelwatch-watch"), spec("keelwatch-network")];
    assert!(watch["concurrencyPolicy"] == "Allow" && watch["suspend"] == false && sweep["suspend"] == true);

    let pod = &watch["jobTemplate"]["spec"]["template"];
    let monitor = &of_kind(&rendered, "PodMonitor")[0]["spec"];
    assert_eq!(monitor["podMetricsEndpoints"][0]["port"], pod["spec"]["containers"][0]["ports"][0]["name"]);
    let selector = monitor["selector"]["matchLabels"].as_object().unwrap();
    assert!(selector.iter().all(|(key, value)| pod["metadata"]["labels"][key] == *value), "{selector:?}");
}

#[test]
#[ignore = "needs helmfile"]
fn pods_do_without_the_clusters_dns_unless_git_may_be_a_service() {
    for (url, policy) in [
        ("https://github.com/platform/results.git", "Default"),
        ("git@git.corp.example:platform/results.git", "Default"),
        ("http://gitea.tools:3000/results.git", "ClusterFirst"),
        ("ssh://git@gitea.tools.svc.cluster.local/results.git", "ClusterFirst"),
    ] {
        let rendered = user_with("keelwatch/results/url", json!(url)).helmfile("template").exits(0).stdout;
        let clock = of_kind(&rendered, "CronJob")
            .into_iter()
            .find(|job| job["metadata"]["name"] == "keelwatch-clock");
        assert_eq!(
            clock.unwrap()["spec"]["jobTemplate"]["spec"]["template"]["spec"]["dnsPolicy"],
            policy,
            "{url}"
        );
    }
}

#[test]
#[ignore = "needs helmfile"]
fn a_mistake_in_the_values_is_refused_before_it_reaches_a_cluster() {
    for (pointer, value, complaint) in [
        ("keelwatch/clock/schedul", json!("@daily"), "schedul"),
        ("keelwatch/clock/schedule", json!("hourly"), "/clock/schedule"),
        ("keelwatch/clock/config/maxskew", json!("5s"), "maxskew"),
        ("keelwatch/results/url", json!("https://me:token@git.invalid/r"), "no credentials"),
        ("keelwatch/agents/namespace", json!("keelwatch"), "holds the Git credentials"),
    ] {
        user_with(pointer, value).helmfile("template").exits(1).says(complaint);
    }
}

#[test]
#[ignore = "needs helmfile"]
fn the_mesh_stack_is_one_chain_behind_the_clock_check() {
    let user = user_with("mesh/enabled", json!(true));
    let order = user.helmfile("show-dag").exits(0).stdout;
    let in_groups = order.lines().skip(1).filter_map(|line| {
        let mut words = line.split_whitespace();
        Some(format!("{} {}", words.next()?, words.next()?.split('/').next_back()?))
    });
    assert_eq!(
        Vec::from_iter(in_groups.filter(|line| !line.contains("rotation"))).join(", "),
        "1 keelwatch, 2 mesh-clock-check, 3 cert-manager, 4 mesh-trust-anchor, 5 mesh-issuer, 6 linkerd-crds, 7 linkerd-control-plane"
    );
}

#[test]
fn the_charts_schema_has_the_config_files_sections_as_they_are_now() {
    let chart = read_yaml("manifests/keelwatch/values.schema.json");
    let config = read_yaml("manifests/schemas/config.schema.json");
    for (name, section) in config["$defs"].as_object().unwrap() {
        assert_eq!(&chart["$defs"][name], section, "run ci/schemas");
    }
}

#[test]
fn a_build_has_its_scripts_steps_and_waits_only_for_earlier_ones() {
    for (file, script) in BUILDS {
        let build = read_yaml(file);
        let mut earlier = Vec::new();
        let secrets = build["availableSecrets"]["secretManager"].as_array().unwrap();
        for step in build["steps"].as_array().unwrap() {
            let id = step["id"].as_str().unwrap();
            assert_eq!(step["script"], format!("ci/pipeline/{script} {id}"));
            let each = |key| step[key].as_array().into_iter().flatten();
            assert!(each("waitFor").all(|other| earlier.contains(&other.as_str().unwrap())), "{id}");
            assert!(each("secretEnv").all(|name| secrets.iter().any(|own| own["env"] == *name)), "{id}");
            earlier.push(id);
        }
        let script = fs::read_to_string(source_root().join("ci/pipeline").join(script)).unwrap();
        assert!(script.contains(&format!("\nSTEPS=({})\n", earlier.join(" "))), "{file}");
    }
}

#[test]
fn the_builds_and_the_helmfile_fit_their_published_schemas() {
    let Some(schemas) = keelwatch_testkit::samples::shared("samples/schemas") else { return };
    let schema =
        |name: &str| serde_json::from_slice::<Value>(&fs::read(schemas.join(name)).unwrap()).unwrap();
    for (file, _) in BUILDS {
        jsonschema::validate(&schema("cloudbuild.json"), &read_yaml(file)).unwrap();
    }
    for part in documents(&fs::read_to_string(source_root().join("helmfile.yaml")).unwrap()) {
        jsonschema::validate(&schema("helmfile.json"), &part.content.unwrap()).unwrap();
    }
}

#[test]
#[ignore = "needs kubectl"]
fn it_is_a_kubectl_plugin_and_takes_credentials_from_an_exec_plugin() {
    let cluster = Scenario { lease_seconds: 40, ..Scenario::with_offsets(&[0]) }.start();
    let user = User::of(&cluster);
    let api = "client.authentication.k8s.io/v1beta1";
    let exec = json!({"apiVersion": api, "command": "made-up-auth-plugin", "provideClusterInfo": true});
    let kubeconfig = fs::read_to_string(cluster.kubeconfig()).unwrap();
    fs::write(cluster.kubeconfig(), kubeconfig.replace(&format!("token: {TOKEN}"), &format!("exec: {exec}")))
        .unwrap();
    fs::create_dir(user.path("bin")).unwrap();
    symlink(env!("CARGO_BIN_EXE_keelwatch"), user.path("bin/kubectl-keelwatch")).unwrap();
    let path = format!("{}:{}", user.path("bin").display(), std::env::var("PATH").unwrap());
    let kubectl =
        |arguments: &str| user.command("kubectl").env("PATH", &path).args(arguments.split(' ')).ran();
    let plugin = |script: &str| {
        user.write("bin/made-up-auth-plugin", format!("#!/bin/sh\n{script}"));
        fs::set_permissions(user.path("bin/made-up-auth-plugin"), PermissionsExt::from_mode(0o755)).unwrap();
    };
    let audit = "keelwatch audit clock --quick --log-level debug";

    assert!(kubectl("keelwatch audit --help").exits(0).stdout.contains("Usage: kubectl keelwatch audit"));
    kubectl(audit).exits(2).says("made-up-auth-plugin");
    plugin(&format!("echo {TOKEN}; echo Please log in >&2; exit 1"));
    kubectl(audit).exits(2).says("Please log in").never_shows(TOKEN);
    let status = json!({"token": TOKEN, "expirationTimestamp": "2999-01-01T00:00:00Z"});
    plugin(&format!("echo '{}'", json!({"apiVersion": api, "kind": "ExecCredential", "status": status})));
    kubectl(audit).exits(0).never_shows(TOKEN);
}

#[test]
fn an_override_lets_anything_pass_and_is_stored_only_when_it_did() {
    let cluster = Scenario { lease_seconds: 40, ..Scenario::with_offsets(&[0, 0, 45_000]) }.start();
    let user = User::of(&cluster);
    let audit = |flags: &str| user.run(&format!("audit clock --quick --override fix-ntp {flags}"));
    let recorded = || user.read("keelwatch-results/fake/pipeline/latest.json");

    audit("--max-skew 1h").exits(0);
    assert!(!user.path("keelwatch-results/fake/pipeline").exists());
    audit("").exits(0);
    assert!(recorded().contains(
        "fix-ntp. Without the override, the pipeline would have stopped at clock.node-skew node/n3"
    ));
    cluster.change(|scenario| scenario.forbidden = vec!["/"]);
    audit("").exits(0).says("A gate was overridden");
    audit("--results /dev/null/repo").exits(2).says("not stored");
}

#[test]
#[ignore = "needs helmfile"]
fn a_pull_request_that_breaks_the_rendering_still_gets_its_comment() {
    let user = user_with("keelwatch/clok", json!({}));
    let forge = MockForge::start(Dialect::GitHub);
    user.git(FORK, "add .");
    user.git(FORK, "commit -m values");
    let mut pipeline = user.command("bash");
    pipeline.arg(user.path(FORK).join("ci/pipeline/pull-request")).env("PATH", path_with_keelwatch());
    pipeline.envs([
        ("CLUSTER", "prod"),
        ("REPO_FULL_NAME", "ops/results"),
        ("_PR_NUMBER", "7"),
        ("BASE_BRANCH", "gone"),
    ]);
    pipeline.env("KEELWATCH_API_URL", &forge.server.url).env("KEELWATCH_FORGE_TOKEN", forge::TOKEN);
    pipeline.ran().exits(1);

    let [comment] = forge.state().comments.clone().try_into().unwrap();
    let body = comment["body"].as_str().unwrap();
    for text in ["`prod`: fail", "step/render-head", "clok", "Advice", "step/connect", "step/fetch-base"] {
        assert!(body.contains(text), "no {text} in {body}");
    }
    assert!(!body.contains("step/audit-"), "{body}");
}

#[test]
#[ignore = "needs helmfile"]
fn on_gke_the_mesh_anchor_is_rotated_with_no_privilege_and_autopilot_is_refused_until_it_allows_the_mesh() {
    let user = user_with("rotation", json!({"id": "m1", "kind": "mesh-anchor"}));
    let rendered = user.helmfile("-e gke-autopilot -l name=keelwatch-rotation template").exits(0).stdout;
    assert_eq!(of_kind(&rendered, "Job").len(), 1);
    assert!(
        !["privileged", "hostPath", "node-role"].iter().any(|word| rendered.contains(word)),
        "{rendered}"
    );

    let user = user_with("mesh/enabled", json!(true));
    let write = |environment: &str| {
        user.helmfile(&format!("-e {environment} -l name=linkerd-control-plane write-values --skip-deps --output-file-template values.yaml"))
    };
    write("gke-autopilot").exits(1).says("allow-net-admin");
    write("gke-standard").exits(0);
    let values = user.read(&format!("{FORK}/values.yaml"));
    let issuers = user.helmfile("-l name=mesh-issuer template --skip-deps").exits(0).stdout;
    for name in ["proxy-injector", "sp-validator", "policy-validator"] {
        assert!(values.contains(&format!("injectCaFrom: linkerd/linkerd-{name}")));
        assert!(issuers.contains(&format!("secretName: linkerd-{name}-k8s-tls")));
    }
}
