//! Results that no audit made, for the commands that read them.

use jiff::{SignedDuration, Timestamp};
use keelwatch_results::{Name, Outcome, Run, Scope, network, testing, to_reviewable_json};
use serde_json::json;

use crate::support::User;

pub const SKEW: &str = "fail clock.node-skew node/w1";
pub const REPO: &str = "keelwatch-results";

/// A clock audit of `prod` that measured every node.
pub fn clock(minutes_ago: i64, findings: &[&str]) -> Run {
    let node = |name, offset_ms| json!({"name": name, "offset_ms": offset_ms, "uncertainty_ms": 20});
    run("clock", minutes_ago, findings, json!({"nodes": [node("w1", 45_000), node("w2", 3)]}))
}

/// A sweep of `n0`, `n1`… in three zones, in which the edges from source to destination in `failing` failed.
pub fn sweep(minutes_ago: i64, nodes: usize, failing: &[(usize, usize)], findings: &[&str]) -> Run {
    let row = |src| {
        String::from_iter((0..nodes).map(|dest| if failing.contains(&(src, dest)) { '!' } else { 'k' }))
    };
    let job = |id: &str| {
        json!({"id": id, "check": "tcp", "from": "pod", "to": "pod", "observations": nodes * nodes, "failed": failing.len(),
            "observations_per_edge": 1, "rows": Vec::from_iter((0..nodes).map(row))})
    };
    let nodes = (0..nodes).map(|n| json!({"name": format!("n{n}"), "zone": format!("zone-{}", n % 3)}));
    run(
        network::JOB,
        minutes_ago,
        findings,
        json!({"nodes": Vec::from_iter(nodes), "jobs": [job("tcp-p2p"), job("tcp-n2p")]}),
    )
}

pub fn named(cluster: &str, run: Run) -> Run {
    Run { cluster: cluster.parse().unwrap(), ..run }
}

pub fn run(job: &'static str, minutes_ago: i64, findings: &[&str], data: serde_json::Value) -> Run {
    let started = Timestamp::now() - SignedDuration::from_mins(minutes_ago);
    let findings = findings.iter().copied().map(testing::finding).collect();
    let scope = Scope::default();
    let measured = vec!["node/*".to_owned()];
    let outcome = Outcome {
        job,
        started,
        finished: started,
        scope,
        measured,
        judged: vec![],
        skipped: vec![],
        findings,
        data,
        trouble: None,
    };
    Run::new(Name::resembling("prod"), None, outcome, 0)
}

impl User {
    /// Commits them, oldest first, to the default results repo.
    pub fn store(&self, runs: &[Run]) {
        self.git(".", &format!("init -b main {REPO}"));
        for (run, path) in runs.iter().flat_map(|run| [(run, run.path()), (run, run.latest_path())]) {
            self.write(&format!("{REPO}/{path}"), run.encode());
        }
        self.git(REPO, "add .");
        self.git(REPO, "commit -m runs");
    }

    pub fn commit(&self, path: &str, content: &str) {
        self.write(&format!("{REPO}/{path}"), content);
        self.store(&[]);
    }

    /// As `-o json` prints them.
    pub fn save(&self, file: &str, runs: &[Run]) {
        self.write(file, to_reviewable_json(&runs));
    }
}
