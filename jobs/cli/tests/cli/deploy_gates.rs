//! The gates of `keelwatch deploy`. The lab runs the step between them.

use keelwatch_testkit::fake::Scenario;
use serde_json::json;

use crate::{
    made_up,
    support::{Finish, User},
    user_repo::REPO,
};

#[test]
fn a_deploy_fails_on_what_it_brought_unless_that_is_accepted() {
    let mut scenario = Scenario { lease_seconds: 40, ..Scenario::with_offsets(&[0, 0, 45_000]) };
    scenario.lists.insert("/apis/batch/v1/namespaces/tools/jobs", Vec::new());
    let cluster = scenario.start();
    let user = User::of(&cluster);
    let object = |kind: &str, name: &str| {
        let labels = json!({"app.kubernetes.io/name": "keelwatch", "app.kubernetes.io/component": name});
        let config =
            json!({"cluster": "prod", "results": user.path(made_up::REPO), "clock": {"quick": true}});
        json!({"apiVersion": if kind == "CronJob" { "batch/v1" } else { "v1" }, "kind": kind, "data": {"config.yaml": config.to_string()},
            "metadata": {"name": format!("audit-keelwatch-{name}"), "namespace": "tools", "labels": labels}})
    };
    user.start_repo(&[(
        "all.yaml",
        &format!("{}\n---\n{}", object("ConfigMap", "config"), object("CronJob", "clock")),
    )]);
    let step = |flags: &str| user.in_repo(&format!("deploy --work ../work --step {flags}")).ran();

    user.in_repo("deploy -- touch deployed").ran().exits(1).says("Nothing was deployed");
    step("before").exits(1);
    step("apply -- touch deployed").exits(2).says("has not passed");
    assert!(!user.path(REPO).join("deployed").exists());
    step("before --override urgent").exits(0);
    step("apply -- false").exits(2).says("false ended with");
    step("after").exits(0);

    // As if the first audit had seen less than the second.
    user.write("work/findings-before.json", r#"{"schema": 1, "findings": []}"#);
    step("after").exits(1).says("New or worse since the deploy: clock.node-skew node/n3");
    for (severity, code) in [("warn", 1), ("fail", 0)] {
        let accepted = json!({"schema": 1, "findings": [{"code": "clock.node-skew", "subject": "node/n3", "severity": severity}]});
        user.commit("prod/baseline.json", &accepted.to_string());
        step("after").exits(code);
    }
}
