//! Input past the limits of docs/limits.md, under a cap on memory and on CPU time.

use keelwatch_testkit::process::stdout_of;

use crate::{
    made_up::sweep,
    support::{Finish, User},
};

const READERS: [&str; 8] = [
    "config check FILE",
    "stages graph FILE",
    "audit network --peers peers --nwpd-config FILE",
    "audit network --peers FILE",
    "audit mesh -f FILE",
    "audit certs -f FILE",
    "audit clock --kubeconfig FILE",
    "comment --dry-run --from FILE",
];

fn assert_refused(user: &User, reader: &str, file: &str) -> String {
    let mut capped = user.command("prlimit");
    capped.args(["--data=1000000000", "--cpu=30", env!("CARGO_BIN_EXE_keelwatch")]);
    let ran = capped.args(reader.replace("FILE", file).split(' ')).ran();
    assert!(
        ran.code == Some(2) && ran.stderr.len() < 2_000,
        "{reader} {file}: {:?} {:.2000}",
        ran.code,
        ran.stderr
    );
    let said = ran.stdout + &ran.stderr;
    assert!(said.contains(file), "{reader}: {said}");
    said
}

fn user_with(file: &str, content: String) -> User {
    let user = User::new();
    user.write("peers", "a 127.0.0.1:1");
    user.write(file, content);
    user
}

#[test]
fn an_endless_file_is_refused_with_the_limit() {
    let user = user_with("unused", String::new());
    for reader in READERS {
        let said = assert_refused(&user, reader, "/dev/zero");
        assert!(said.contains(" MiB"), "{reader}: {said}");
    }
}

#[test]
fn nesting_of_any_depth_is_refused() {
    for start in ["[", "{a: ", "- ", "? "] {
        let user = user_with("deep.yaml", format!("kind: List\nitems:\n  {}", start.repeat(900_000)));
        READERS.iter().for_each(|reader| drop(assert_refused(&user, reader, "deep.yaml")));
        let user = user_with("deep.yaml", format!("outputDir:\n  {}", start.repeat(900_000)));
        READERS.iter().for_each(|reader| drop(assert_refused(&user, reader, "deep.yaml")));
    }
}

#[test]
fn aliases_that_multiply_are_refused() {
    let level = |n: usize| format!("- &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9));
    let laughs = format!("outputDir:\n- &a0 [lol]\n{}", String::from_iter((1..12).map(level)));
    // Few nodes, and each alias a copy of a long text.
    let long = "x".repeat(1 << 20);
    let aliases = "*a,".repeat(20_000);
    let in_a_plan = format!("name: p\nstages: [{{name: s, run: [&a {long}, {aliases}]}}]");
    let in_a_config = format!("network: {{isolated: [&a {long}, {aliases}]}}");
    let in_nwpds = format!("podNetwork: {{jobs: [{{jobID: j, args: [&a {long}, {aliases}]}}]}}");
    for bomb in [laughs, in_a_plan, in_a_config, in_nwpds] {
        let user = user_with("bomb.yaml", bomb);
        READERS.iter().for_each(|reader| drop(assert_refused(&user, reader, "bomb.yaml")));
    }
}

#[test]
fn too_many_hosts_or_steps_are_refused_with_the_number() {
    let hosts = user_with("many", String::from_iter((0..20_001).map(|n| format!("h{n} 127.0.0.1:1\n"))));
    assert!(assert_refused(&hosts, "audit network --peers FILE", "many").contains("20000"));
    let items = String::from_iter((0..50_001).map(|n| format!("{n},")));
    let steps =
        user_with("many", format!("name: p\nstages: [{{name: s, run: ['true'], withItems: [{items}]}}]"));
    assert!(assert_refused(&steps, "stages graph FILE", "many").contains("50000"));
}

#[test]
fn no_name_in_a_result_leads_out_of_the_reports_folder() {
    let user = User::new();
    let runs = [sweep(2, 3, &[(0, 1)], &[]), sweep(1, 3, &[(0, 1)], &[])];
    user.store(&runs);
    for (run, path) in runs.iter().flat_map(|run| [(run, run.path()), (run, run.latest_path())]) {
        let escaping = ["n0", "zone-1", "tcp-p2p"].iter().fold(run.encode(), |json, name| {
            json.replace(&format!("\"{name}\""), &format!("\"../../../{name}\""))
        });
        user.commit(&path, &escaping);
    }
    user.run("report --out a/b/site").exits(0).never_shows("skipped");
    let written =
        stdout_of(user.command("find").args([".", "-type", "f", "-not", "-path", "./keelwatch-results/*"]));
    assert!(written.contains("tcp-p2p"), "{written}");
    let is_in_place = |file: &str| {
        let path = file.strip_prefix("./a/b/site/");
        path.is_some_and(|path| {
            path.starts_with("clusters/prod/") || ["index.html", ".keelwatch-files"].contains(&path)
        })
    };
    assert!(written.lines().all(is_in_place), "{written}");
}
