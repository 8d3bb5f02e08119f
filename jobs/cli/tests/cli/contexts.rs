//! Several clusters in one audit, and the folder that each goes to.

use keelwatch_input::manifests::only_document;
use keelwatch_testkit::{
    fake::{FakeCluster, Scenario},
    process::free_port,
};
use serde_json::{Value, json};

use crate::{made_up::REPO, support::User};

fn cluster(uid: &'static str, offset_ms: i64) -> FakeCluster {
    Scenario { uid, lease_seconds: 40, ..Scenario::with_offsets(&[0, 0, offset_ms]) }.start()
}

/// A context with no cluster gets an address at which nothing listens.
fn write_kubeconfig(user: &User, contexts: &[(&str, Option<&FakeCluster>)]) {
    let mut config = json!({"clusters": [], "contexts": [], "users": [], "current-context": contexts[0].0});
    for (name, cluster) in contexts {
        let own = cluster.map(|it| {
            let ca = it.kubeconfig().with_file_name("ca.crt").display().to_string();
            only_document(&std::fs::read_to_string(it.kubeconfig()).unwrap().replace("ca.crt", &ca)).unwrap()
        });
        let own = own.unwrap_or(json!({"clusters": [{"cluster": {"server": format!("https://127.0.0.1:{}", free_port())}}], "users": [{"user": {}}]}));
        let context = json!({"cluster": name, "user": name});
        for (key, entry) in [
            ("cluster", &own["clusters"][0]["cluster"]),
            ("user", &own["users"][0]["user"]),
            ("context", &context),
        ] {
            config[format!("{key}s")].as_array_mut().unwrap().push(json!({"name": name, key: entry}));
        }
    }
    user.write(".kube/config", config.to_string());
}

#[test]
fn an_unreachable_cluster_stops_no_other_and_one_with_two_contexts_is_audited_once() {
    let [eu, us] = [cluster("eu", 0), cluster("us", 45_000)];
    let user = User::new();
    write_kubeconfig(&user, &[("down", None), ("eu", Some(&eu)), ("us", Some(&us)), ("eu-admin", Some(&eu))]);
    let ran = user
        .run("audit clock --quick --all-contexts -o json")
        .exits(2)
        .says("context down")
        .says("same cluster as eu");
    let runs: Vec<Value> = serde_json::from_str(&ran.stdout).unwrap();
    let reached = runs
        .iter()
        .filter(|run| run["cluster"] != "down")
        .map(|run| format!("{} {}", run["cluster"], run["status"]));
    assert_eq!(Vec::from_iter(reached), [r#""eu" "pass""#, r#""us" "fail""#]);
    assert!(user.path(&format!("{REPO}/us/clock/latest.json")).exists());

    user.run("audit clock --quick --context eu --context us").exits(1).prints("eu clock: PASS");
    user.run("audit clock --context eu --context us --cluster one").exits(2).says("names one cluster");
    user.run("rotate status --context eu --context us").exits(2).says("only `keelwatch audit`");
}

#[test]
fn a_laptop_finds_the_folder_that_a_cluster_has_and_two_kubeadm_clusters_get_one_each() {
    let user = User::new();
    for (uid, flags, folder) in [
        ("first", "--cluster prod", "prod"),
        ("first", "", "prod"),
        ("second", "", "kubernetes-admin-kubernetes"),
        ("third", "", "kubernetes-admin-kubernetes-third"),
    ] {
        let cluster = cluster(uid, 0);
        write_kubeconfig(&user, &[("kubernetes-admin@kubernetes", Some(&cluster))]);
        assert_eq!(
            user.run(&format!("audit clock --quick -o json {flags}")).exits(0).result()["cluster"],
            folder
        );
    }
}
