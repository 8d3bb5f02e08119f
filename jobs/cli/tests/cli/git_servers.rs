//! Pushing to a real Gitea, and to servers that are not there.

use std::{
    fs,
    net::{TcpListener, TcpStream},
    os::unix::fs::PermissionsExt,
};

use keelwatch_testkit::{
    fake::{FakeCluster, Scenario},
    gitea::{Gitea, USER},
    process::{Background, free_port, stdout_of, wait_for},
    tls::Identity,
};
use serde_json::json;

use crate::{
    local_store::assert_racing_writers_all_land,
    support::{Finish, User, signal},
};

const AUDIT: &str = "audit clock --quick -o json --log-level debug";

fn cluster() -> FakeCluster {
    Scenario { lease_seconds: 40, ..Scenario::with_offsets(&[0]) }.start()
}

#[test]
#[ignore = "needs Gitea"]
fn twenty_writers_at_once_lose_nothing_on_gitea() {
    let cluster = cluster();
    let gitea = Gitea::start("127.0.0.1", None);
    let user = User::of(&cluster);
    user.write("token", &gitea.token);
    let arguments = format!("--results {} --git-token-file token", gitea.create_repo("race"));
    assert_racing_writers_all_land(&user, &arguments, &gitea.repo_path("race"), "main");
}

#[test]
#[ignore = "needs Gitea"]
fn https_takes_a_token_a_private_ca_and_any_branch_and_leaks_nothing() {
    let cluster = cluster();
    let gitea = Gitea::start("127.0.0.1", Some(&Identity::valid_between(-1, 24)));
    let user = User::of(&cluster);
    let url = gitea.create_repo("r");
    let repo = gitea.repo_path("r");
    let trusting = format!("--git-ca-file {}", gitea.ca_file().display());
    let with_token = |token: &str, arguments: &str| {
        user.keelwatch(&format!("{arguments} --results {url}"))
            .env("KEELWATCH_GIT_TOKEN", token)
            .ran()
            .never_shows(&gitea.token)
    };

    with_token(&gitea.token, AUDIT).exits(2).says("--git-ca-file").result();
    with_token("", &format!("{AUDIT} {trusting}")).exits(2).says("wants credentials");
    with_token("wrong-token", &format!("{AUDIT} {trusting}"))
        .exits(2)
        .says("refused the credentials")
        .never_shows("wrong-token");

    with_token(&gitea.token, &format!("{AUDIT} {trusting} --branch audits/prod")).exits(0);
    wait_for("Gitea to adopt the first branch", 30, || {
        (user.git(&repo, "symbolic-ref HEAD") == "refs/heads/audits/prod").then_some(())
    });
    user.write("token", format!("\u{feff}{}\r\n\r\n", gitea.token));
    user.run(&format!("{AUDIT} {trusting} --results {url} --git-token-file token")).exits(0);
    let with_login = gitea.with_login(&url);
    user.run(&format!("{AUDIT} {trusting} --results {with_login} --branch other"))
        .exits(0)
        .never_shows(&gitea.token);
    assert_eq!(
        [user.stored_runs(&repo, "audits/prod").len(), user.stored_runs(&repo, "other").len()],
        [2, 1]
    );
    assert!(!user.git(&repo, "log --all -p --format=fuller").contains(&gitea.token));

    with_token(&gitea.token, &format!("report {trusting}")).exits(0);
    assert!(user.read("keelwatch-report/index.html").contains("2 runs"));
}

#[test]
#[ignore = "needs Gitea"]
fn a_push_that_a_hook_declines_is_an_error_and_only_the_tip_is_fetched() {
    let cluster = cluster();
    let gitea = Gitea::start("127.0.0.1", None);
    let user = User::of(&cluster);
    let repo = gitea.repo_path("r");
    user.write("token", &gitea.token);
    let audit = format!("{AUDIT} --results {} --git-token-file token", gitea.create_repo("r"));
    user.run(&audit).exits(0);
    let first_latest = user.git(&repo, "rev-parse main:fake/clock");
    user.run(&audit).exits(0);

    let hook = repo.join("hooks/pre-receive.d/freeze");
    fs::write(&hook, "#!/bin/sh\necho 'change freeze' >&2\nexit 1\n").unwrap();
    fs::set_permissions(&hook, fs::Permissions::from_mode(0o755)).unwrap();
    user.run(&audit).exits(2).says("refused the push").says("change freeze").result();
    assert_eq!(user.stored_runs(&repo, "main").len(), 2);

    // With a tree of the first commit gone, the server can send nothing but a shallow fetch.
    fs::remove_file(repo.join("objects").join(&first_latest[..2]).join(&first_latest[2..])).unwrap();
    user.run(&audit.replace(AUDIT, "report")).exits(0);
}

#[test]
#[ignore = "needs Gitea and OpenSSH"]
fn ssh_takes_a_key_and_checks_the_host() {
    let cluster = cluster();
    let gitea = Gitea::start("127.0.0.1", None);
    let user = User::of(&cluster);
    let port = gitea.ssh_port.to_string();
    gitea.create_repo("r");
    for (key, kind) in [("key", "ed25519"), ("stranger", "rsa")] {
        stdout_of(user.command("ssh-keygen").args(["-q", "-t", kind, "-N", "", "-f", key]));
    }
    gitea.api("POST", "user/keys", Some(json!({"title": "key", "key": user.read("key.pub").trim()})));
    let known = stdout_of(user.command("ssh-keyscan").args(["-H", "-p", &port, "127.0.0.1"]));
    let as_on_windows = |text: &str| format!("\u{feff}\r\n{}", text.trim().replace('\n', "\r\n"));
    user.write("known", as_on_windows(&known));
    user.write("key", as_on_windows(&user.read("key")));
    user.write("impostor", format!("[127.0.0.1]:{port} {}", user.read("stranger.pub")));
    user.write("other-kind", format!("[127.0.0.1]:{port} {}", user.read("key.pub")));
    user.write("empty", "");
    let push = |key: &str, hosts: &str| {
        let url = format!("ssh://git@127.0.0.1:{port}/{USER}/r.git");
        user.run(&format!(
            "{AUDIT} --results {url} --git-ssh-key {key} --git-known-hosts {hosts} --git-timeout 30s"
        ))
    };

    for hosts in ["empty", "impostor", "other-kind"] {
        push("key", hosts).exits(2).says("--git-known-hosts");
    }
    push("stranger", "known").exits(2).says("refused the credentials");
    push("key.pub", "known").exits(2).says("not a private key");
    push("key", "known").exits(0).never_shows("PRIVATE KEY");
    push("key", "known").exits(0);
    assert_eq!(user.stored_runs(gitea.repo_path("r"), "main").len(), 2);
}

#[test]
fn a_server_that_is_down_or_hangs_costs_only_the_push() {
    let cluster = cluster();
    let hanging = TcpListener::bind("127.0.0.1:0").unwrap();
    let user = User::of(&cluster);
    fs::create_dir(user.path("tmp")).unwrap();
    for (port, cause) in
        [(free_port(), "Connection refused"), (hanging.local_addr().unwrap().port(), "--git-timeout")]
    {
        let mut audit = user.keelwatch(&format!(
            "{AUDIT} --results http://bot:s3cret@127.0.0.1:{port}/r.git --git-timeout 2s"
        ));
        let ran = audit
            .env("TMPDIR", user.path("tmp"))
            .ran()
            .exits(2)
            .says("not stored")
            .says(cause)
            .never_shows("s3cret");
        assert_eq!(ran.result()["status"], "pass");
        assert_eq!(fs::read_dir(user.path("tmp")).unwrap().count(), 0);
    }
}

#[test]
fn a_signal_during_a_hanging_push_ends_it_with_the_result_printed() {
    let cluster = cluster();
    let hanging = TcpListener::bind("127.0.0.1:0").unwrap();
    let user = User::of(&cluster);
    // With no --cluster, the first fetch would be the search for the cluster's folder, before the audit.
    let audit = user
        .keelwatch(&format!("{AUDIT} --cluster c --results http://{}/r.git", hanging.local_addr().unwrap()))
        .spawn()
        .unwrap();
    hanging.set_nonblocking(true).unwrap();
    let _connection = wait_for("the fetch", 30, || hanging.accept().ok());
    signal(&audit, "TERM");
    signal(&audit, "INT");
    audit.ran().exits(2).says("stopped by SIG").result();
}

#[test]
#[ignore = "needs Gitea and tinyproxy"]
fn git_and_the_forge_go_through_a_proxy() {
    let cluster = cluster();
    let gitea = Gitea::start("127.0.0.1", Some(&Identity::valid_between(-1, 24)));
    let user = User::of(&cluster);
    let port = free_port();
    let log = user.path("proxy.log");
    user.write("proxy.conf", format!("Listen 127.0.0.1\nPort {port}\nLogFile {log:?}\n"));
    let _proxy = Background::start(user.command("tinyproxy").args(["-d", "-c", "proxy.conf"]));
    wait_for("the proxy to listen", 30, || TcpStream::connect(("127.0.0.1", port)).ok());
    let flags = format!("--results {} --git-ca-file {}", gitea.create_repo("r"), gitea.ca_file().display());
    let tunnels_of = |arguments: &str| {
        let mut command = user.keelwatch(&format!("{arguments} {flags}"));
        command.env("https_proxy", format!("http://127.0.0.1:{port}"));
        let before = user.read("proxy.log").len();
        command.env("KEELWATCH_GIT_TOKEN", &gitea.token).ran().exits(0);
        user.read("proxy.log")[before..].to_owned()
    };
    let to_gitea = format!("CONNECT {}", gitea.url.trim_start_matches("https://"));
    assert!(tunnels_of(AUDIT).contains(&to_gitea));
    let [of_git, with_the_forge] =
        ["review --dry-run", "review --forge gitea"].map(|it| tunnels_of(it).matches(&to_gitea).count());
    assert!(with_the_forge > of_git, "{with_the_forge} against {of_git}");
}
