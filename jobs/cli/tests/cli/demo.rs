//! `keelwatch demo`.

use crate::support::{Finish, User, findings, reserve_the_cores};

#[test]
fn the_demo_finds_what_it_planted_and_writes_only_under_its_folder() {
    // The planted outage lasts three seconds, and a sweep that is short of CPU may make no connection in that time.
    let _cores = reserve_the_cores();
    let user = User::new();
    let ran = user
        .keelwatch("demo -o json")
        .env("KEELWATCH_RESULTS", "elsewhere")
        .ran()
        .exits(0)
        .says("keelwatch-demo/report/index.html");
    let [sweep, certs, mesh, clock]: [serde_json::Value; 4] = serde_json::from_str(&ran.stdout).unwrap();
    assert_eq!(findings(&clock), ["fail clock.node-skew node/node-6"]);
    let page = user.read("keelwatch-demo/report/index.html").replace("&#x2f;", "/");
    assert!(page.contains("node/node-4") && page.contains("node/node-8"), "the timeline lacks an incident");
    assert_eq!(
        findings(&mesh),
        [
            "fail mesh.annotation deployment/finance/billing",
            "fail mesh.job-sidecar cronjob/shop/nightly-export",
            "fail mesh.protocol-port statefulset/shop/orders-db"
        ]
    );
    assert_eq!(
        findings(&certs),
        [
            "fail certs.expiring file/keelwatch-demo/pki/apiserver.crt",
            "fail certs.key-mismatch file/keelwatch-demo/pki/front-proxy-client.crt"
        ]
    );
    assert_eq!(
        findings(&sweep),
        [
            "fail network.link link/node-2/node-7",
            "fail network.mtu node/node-5",
            "fail network.node-unreachable node/node-3"
        ]
    );
    assert_eq!(std::fs::read_dir(user.path("")).unwrap().count(), 1);
    assert!(
        page.contains("class=\"cells failed\"")
            && page.contains("class=\"legend\"")
            && page.matches("Evidence from ").count() == 3
    );
}
