//! Every job that needs no real cluster, under each fault of Git, the disk and the process. `lab::faults` has the API server's.

mod disk;
mod git;
mod process;

use std::{path::Path, process::Command, thread};

use keelwatch_testkit::{
    fake::{FakeCluster, Scenario},
    tls::Identity,
};

pub use self::disk::SmallDisk;
use crate::{
    made_up::{REPO, SKEW, clock},
    network::{Hosts, TOKEN},
    support::{Ran, User},
};

/// Each prints a result, and stores it.
const STORING: [&str; 5] = [
    "audit clock --quick --warn-skew 5s",
    "audit network --peers peers --ping=false --max-latency 10s",
    "audit certs -f ca.pem",
    "audit mesh -f app.yaml",
    "stages run plan.yaml",
];
const PRUNE: &str = "results prune";
const REVIEW: &str = "review --forge gitea";

/// One job with what it reads, and a repo that has both runs to prune and a finding to review.
struct Trial {
    user: User,
    job: &'static str,
    _servers: (FakeCluster, Hosts),
}

/// Side by side, since most of a trial is waiting.
fn each_of(jobs: &[&[&'static str]], trial: impl Fn(Trial) + Sync) {
    thread::scope(|scope| {
        for job in jobs.concat() {
            let trial = &trial;
            thread::Builder::new()
                .name(job.to_owned())
                .spawn_scoped(scope, move || trial(Trial::of(job)))
                .unwrap();
        }
    });
}

impl Trial {
    fn of(job: &'static str) -> Self {
        let cluster = Scenario { lease_seconds: 40, ..Scenario::with_offsets(&[0]) }.start();
        let user = User::of(&cluster);
        let hosts = Hosts::start(2);
        user.write("peers", hosts.peers());
        user.write("ca.pem", Identity::valid_between(-1, 1).ca_pem);
        user.write(
            "app.yaml",
            "{apiVersion: v1, kind: Pod, metadata: {name: p}, spec: {containers: [{name: c}]}}",
        );
        user.write("plan.yaml", "{name: plan, stages: [{name: one, run: ['true']}]}");
        let last_year = 365 * 24 * 60;
        let old = (0..19).rev().map(|minutes| clock(last_year + minutes, &[SKEW]));
        user.store(&Vec::from_iter(old.chain([clock(1, &[SKEW])])));
        Self { user, job, _servers: (cluster, hosts) }
    }

    fn command(&self, flags: &str) -> Command {
        let results = if flags.contains("--results") { String::new() } else { format!("--results {REPO}") };
        let mut command =
            self.user.keelwatch(&format!("{} --cluster prod -o json {results} {flags}", self.job));
        command.env("KEELWATCH_AGENT_TOKEN", TOKEN);
        command
    }

    /// It ended well, what it printed is in the repo once, and Git finds the repo sound.
    #[track_caller]
    fn assert_landed(&self, ran: Ran, repo: impl AsRef<Path>) {
        let ran = ran.exits(0);
        let stored = self.user.stored_runs(&repo, "main");
        match self.job {
            PRUNE => {
                assert!((12..20).contains(&stored.iter().filter(|path| path.contains("/clock/")).count()))
            }
            REVIEW => drop(self.user.git(&repo, "cat-file -e keelwatch-review/prod:prod/baseline.json")),
            _ => {
                let name = ran.result()["run"].as_str().unwrap().to_owned();
                assert_eq!(
                    stored.iter().filter(|path| path.contains(&name)).count(),
                    1,
                    "{name} in {stored:?}"
                );
            }
        }
        self.user.git(repo, "fsck --strict");
    }

    /// It says why, and an audit has still printed what it measured.
    #[track_caller]
    fn assert_failed(&self, ran: Ran, cause: &str) {
        let ran = ran.exits(2).says(cause).never_shows("panicked");
        if self.job.starts_with("audit") {
            assert_eq!(ran.says("not stored").result()["status"], "pass");
        }
    }
}
