//! Flags, variables, the config file and the kubeconfig.

use std::fs;

use keelwatch_testkit::{
    fake::{Scenario, TOKEN},
    process::free_port,
};

use crate::support::{Finish, User};

const QUICK: &str = "audit clock --quick --no-store -o json";

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let cluster = Scenario::with_offsets(&[0]).start();
    let user = User::of(&cluster);
    user.write(
        "config.yaml",
        "cluster: from-file\noutput: json\nnoStore: true\nclock:\n  quick: true\n  maxSkew: 3s\n",
    );
    let max_ms = |variable: Option<&str>, flag: &str| {
        let mut audit = user.keelwatch(&format!("--config config.yaml audit clock {flag}"));
        let result = audit.envs(variable.map(|value| ("KEELWATCH_MAX_SKEW", value))).ran().exits(0).result();
        assert_eq!(result["cluster"], "from-file");
        result["data"]["limits"]["max_ms"].clone()
    };
    assert_eq!(
        [max_ms(None, ""), max_ms(Some("4s"), ""), max_ms(Some("4s"), "--max-skew 5s")],
        [3_000, 4_000, 5_000]
    );
    assert!(!user.path("keelwatch-results").exists());
}

#[test]
fn a_bad_config_is_exit_2_with_its_place() {
    let user = User::new();
    user.write("config.yaml", "\u{feff}clock:\r\n\r\n  maxSkwe: 3s");
    user.run("config check config.yaml")
        .exits(2)
        .says("config.yaml:3:3: clock: unknown key `maxSkwe`; did you mean `maxSkew`?");
    user.write("config.yaml", "clock:\n\tmaxSkew: 3s");
    user.run("config check config.yaml").exits(2).says("config.yaml:2:1: YAML is indented with spaces");
    user.run("audit clock --config missing.yaml").exits(2).says("cannot read missing.yaml");

    user.write("default.yaml", user.run("config default").exits(0).stdout);
    user.run("config check default.yaml").exits(0);
}

#[test]
fn bad_flags_are_exit_2() {
    for (flags, complaint) in [
        ("--max-skew 10", "not a duration"),
        ("--cluster ../up", "cannot name a folder"),
        ("--branch a..b", "not a valid branch name"),
        ("--results ftp://127.0.0.1/r", "https, http, ssh"),
        ("--git-token-file missing", "cannot read missing"),
        ("--kubeconfig missing", "missing: No such file"),
        ("", "no kubeconfig was found"),
    ] {
        User::new().run(&format!("audit clock {flags}")).exits(2).says(complaint);
    }
}

#[test]
fn a_kubeconfig_reads_the_same_however_it_was_saved_and_is_never_quoted() {
    let cluster = Scenario::with_offsets(&[0]).start();
    let user = User::of(&cluster);
    let clean = fs::read_to_string(cluster.kubeconfig()).unwrap();
    let with = |text: String| {
        fs::write(cluster.kubeconfig(), text).unwrap();
        user.run(&format!("{QUICK} --log-level debug")).never_shows(TOKEN)
    };
    user.run(&format!("{QUICK} --context other")).exits(2).says("no context \"other\"").says("fake");
    with(format!("\u{feff}{}", clean.trim_end().replace('\n', "\r\n\r\n"))).exits(0);
    with(format!("{clean}    broken: [\n")).exits(2).says("not a valid kubeconfig").says("line");

    let address = clean.lines().find_map(|line| line.trim().strip_prefix("server: ")).unwrap();
    with(clean.replace(address, &format!("https://127.0.0.1:{}", free_port())))
        .exits(2)
        .says("Connection refused");
}

#[test]
fn the_published_schemas_are_the_ones_that_the_binary_prints() {
    for (command, published) in [
        ("results schema", include_str!("../../../../manifests/schemas/result.schema.json")),
        ("config schema", include_str!("../../../../manifests/schemas/config.schema.json")),
        ("config audits", include_str!("../../../../manifests/keelwatch/audits.json")),
    ] {
        assert!(
            User::new().run(command).exits(0).stdout == published,
            "run ci/schemas: `keelwatch {command}` prints something else"
        );
    }
}

#[test]
fn explain_prints_the_manual_and_suggests_a_code() {
    assert!(User::new().run("explain clock.stale").exits(0).stdout.contains("stopped renewing"));
    User::new().run("explain clock.nodeskew").exits(2).says("did you mean clock.node-skew?");
}
