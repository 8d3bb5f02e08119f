//! A long history of clock audits, as a stream for `git fast-import`.

use std::io::{self, Write};

use jiff::{SignedDuration, Timestamp};
use keelwatch_results::{Name, Run, testing};
use serde_json::json;

const NODES: usize = 100;

pub fn write(runs: i64, mut out: impl Write) -> io::Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    let now = Timestamp::now();
    writeln!(out, "commit refs/heads/main\ncommitter bench <bench@example.com> 0 +0000\ndata 0")?;
    for age in (0..runs).rev() {
        let started = now - SignedDuration::from_mins(5 * age);
        let finding = format!("warn clock.node-skew node/worker-{:03}", random.usize(..NODES));
        let node = |number| {
            json!({"name": format!("worker-{number:03}"), "offset_ms": random.i64(-40..40), "uncertainty_ms": random.i64(5..40),
                "method": "watch", "status": "pass"})
        };
        let run = Run {
            run: Name::resembling(&started.strftime("%Y%m%dT%H%M%SZ").to_string()),
            started,
            finished: started,
            data: json!({"nodes": Vec::from_iter((0..NODES).map(node))}).into(),
            ..testing::run(0, &Vec::from_iter((age % 20 == 0).then_some(finding.as_str())))
        };
        let json = run.encode();
        for path in [run.path()].into_iter().chain((age == 0).then(|| run.latest_path())) {
            write!(out, "M 644 inline {path}\ndata {}\n{json}\n", json.len())?;
        }
    }
    out.flush()
}
