//! Other tools' formats, the Pushgateway, and the shipped alert rules and dashboard.

use std::{
    fs,
    net::TcpStream,
    path::Path,
    process::{Command, Stdio},
};

use keelwatch_results::Location;
use keelwatch_testkit::{
    fake::Scenario,
    process::{Background, free_port, stdout_of, wait_for},
};
use serde_json::{Value, json};

use crate::{
    made_up::{SKEW, clock, sweep},
    support::{User, source_root},
};

pub const AUDIT: &str = "audit clock --quick --fail-on never";
pub const LENIENT: &str = "--max-skew 1h --warn-skew 1h";

fn user_with_awkward_findings() -> User {
    let user = User::new();
    let mut run = clock(1, &[SKEW, "warn clock.step node/<&\"\u{1}]]>", "info clock.step auditor"]);
    run.findings[0].location =
        Some(Location { file: "./my charts/a.yaml".to_owned(), line: Some(12), template: None });
    user.store(&[run, sweep(1, 2, &[], &[])]);
    user
}

#[test]
fn sarif_fits_its_schema_and_has_the_file_and_line() {
    let sarif: Value =
        serde_json::from_str(&user_with_awkward_findings().run("report -o sarif").exits(0).stdout).unwrap();
    let results = sarif["runs"][0]["results"].as_array().unwrap();
    assert_eq!(Vec::from_iter(results.iter().map(|result| &result["level"])), ["error", "warning", "note"]);
    let place = json!({"artifactLocation": {"uri": "my%20charts/a.yaml"}, "region": {"startLine": 12}});
    assert_eq!(results[0]["locations"][0]["physicalLocation"], place);

    // GitHub refuses a whole upload that lacks one of these.
    let rules = sarif["runs"][0]["tool"]["driver"]["rules"].as_array().unwrap();
    assert!(
        sarif["$schema"].is_string()
            && results.iter().all(|it| it["locations"][0]["physicalLocation"].is_object())
    );
    assert!(rules.iter().all(|it| {
        ["shortDescription", "fullDescription", "help"].iter().all(|key| it[key]["text"].is_string())
    }));

    let Some(schema) = keelwatch_testkit::samples::shared("samples/schemas/sarif-2.1.0.json") else { return };
    let schema = fs::read(schema).unwrap();
    jsonschema::options()
        .should_validate_formats(true)
        .build(&serde_json::from_slice(&schema).unwrap())
        .unwrap()
        .validate(&sarif)
        .unwrap();
}

#[test]
#[ignore = "needs xmllint"]
fn junit_is_well_formed_and_agrees_with_the_exit_code() {
    let user = user_with_awkward_findings();
    for (level, expected) in [("fail", "4 1 2 12"), ("warn", "4 2 1 12")] {
        user.write("junit.xml", user.run(&format!("report -o junit --fail-on {level}")).exits(1).stdout);
        let counts =
            "concat(count(//testcase), ' ', count(//failure), ' ', count(//skipped), ' ', //testcase/@line)";
        assert_eq!(stdout_of(user.command("xmllint").args(["--xpath", counts, "junit.xml"])), expected);
    }
}

#[test]
#[ignore = "needs the Pushgateway"]
fn the_pushgateway_holds_the_latest_run_of_each_cluster_and_job() {
    let cluster = Scenario::with_offsets(&[0, 45_000]).start();
    let address = format!("127.0.0.1:{}", free_port());
    let mut gateway = Command::new("prometheus-pushgateway");
    let gateway = Background::start(
        gateway.args(["--web.listen-address", &address, "--persistence.file="]).stderr(Stdio::null()),
    );
    wait_for("the Pushgateway to listen", 60, || TcpStream::connect(&address).ok());
    let user = User::of(&cluster);
    let push = format!("{AUDIT} --no-store --pushgateway http://{address}");
    let findings_after = |flags: &str| {
        user.run(&format!("{push} {flags}")).exits(0);
        let metrics = stdout_of(user.command("curl").args([
            "-sS",
            "--max-time",
            "30",
            &format!("http://{address}/metrics"),
        ]));
        Vec::from_iter(
            metrics.lines().filter(|line| line.starts_with("keelwatch_finding")).map(str::to_owned),
        )
    };
    let series = r#"keelwatch_finding{audit="clock",cluster="a",code="clock.node-skew",instance="",job="keelwatch",severity="fail",subject="node/n2",waived="false"} 1"#;
    assert_eq!(findings_after("--cluster a"), [series]);
    assert_eq!(findings_after(&format!("--cluster b {LENIENT}")), [series]);
    assert_eq!(findings_after(&format!("--cluster a {LENIENT}")), [""; 0]);
    drop(gateway);
    user.run(&push).exits(2).says("the metrics were not pushed");
}

#[test]
#[ignore = "needs promtool"]
fn the_alert_rules_fire_as_their_tests_say_and_the_dashboard_asks_for_metrics_that_exist() {
    let user = user_with_awkward_findings();
    let folder = source_root().join("manifests/monitoring");
    let promtool =
        |verb: &str, file: &Path| stdout_of(user.command("promtool").args([verb, "rules"]).arg(file));
    promtool("test", &folder.join("alerts.test.yaml"));

    let dashboard: Value = serde_json::from_slice(&fs::read(folder.join("dashboard.json")).unwrap()).unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules: Vec<_> = targets.map(|target| json!({"record": "panel", "expr": target["expr"]})).collect();
    user.write("panels.json", json!({"groups": [{"name": "panels", "rules": rules}]}).to_string());
    stdout_of(user.command("promtool").args(["check", "rules", "--lint=none", "panels.json"]));

    let emitted = user.run("report -o prometheus").exits(0).stdout;
    let asked = user.read("panels.json") + &fs::read_to_string(folder.join("alerts.yaml")).unwrap();
    let names: Vec<_> = asked
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("keelwatch_"))
        .collect();
    assert!(names.len() > 8);
    names.iter().for_each(|name| assert!(emitted.contains(&format!("\n{name}{{")), "{name}"));
}
