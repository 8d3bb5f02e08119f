//! Every parser that is written here, with valid inputs to start from. A check panics when its property does not hold.

use keelwatch_report::markdown::Summary;
use keelwatch_results::{Baseline, ClusterStatus, History, Policy, Run, Sighting, testing};

pub struct Target {
    pub name: &'static str,
    pub check: fn(&[u8]),
    pub seeds: &'static [&'static [u8]],
}

pub static TARGETS: [Target; 9] = [
    Target {
        name: "agent-port",
        check: keelwatch_agent::fuzzing::port,
        seeds: &[b"kwa1pmarkmarknonce123\0\0\x40\0\0\0\0\x01the proof, of 16 or of 32 bytes.", b"kwa1\x01markmark12timetimethe tag, 16 long"],
    },
    Target {
        name: "agent-messages",
        check: keelwatch_agent::fuzzing::messages,
        seeds: &[
            br#"{"run":{"timeout_ms":5,"tasks":[{"udp":{"to":"[::1]:1","mark":1,"count":2}},{"ping":{"to":"127.0.0.1"}}]}}"#,
            br#"[{"latency_us":1,"reading":{"offset":{"low_us":-1,"high_us":2}}},{"failure":{"class":"reset","detail":""}}]"#,
        ],
    },
    Target {
        name: "nwpd-records",
        check: keelwatch_network::fuzzing::records,
        seeds: &[b"\x7f\x01\0x\x01\x05\0\x08\x01\x12\x01j\x02\x0b\0\x08\x01\x10\x01\x18\x01\x20\x81\x01\x30\x01"],
    },
    Target {
        name: "nwpd-command-line",
        check: |bytes| keelwatch_network::fuzzing::command_line(&String::from_utf8_lossy(bytes)),
        seeds: &[b"checkTCPPort --endpoints a:127.0.0.1:80,b:[::1]:1 --period 1m30s", b"checkHTTPSGet --endpoints=a:1 --scale-period", b"pingHost --hosts a:::1"],
    },
    Target {
        name: "peers",
        check: |bytes| keelwatch_network::fuzzing::peers(&String::from_utf8_lossy(bytes)),
        seeds: &[b"a 127.0.0.1:7 [::1] zone=z pool=p control=b:1 # c\nb\n"],
    },
    Target {
        name: "sntp",
        check: keelwatch_clock::fuzzing::sntp,
        seeds: &[b"\x24\x02\0\0\0\0\0\x01\0\0\0\x01RATEreferencthenonce\xee\0\0\0\0\0\0\0\xee\0\0\0\0\0\0\x01"],
    },
    Target {
        name: "port-list",
        check: |bytes| keelwatch_mesh::fuzzing::port_list(&String::from_utf8_lossy(bytes)),
        seeds: &[b"25, 4000-4100,mysql,"],
    },
    Target { name: "subject", check: subject, seeds: &[b"link/a/b", b"node/a/file/etc/b", b"zones/a/b"] },
    Target { name: "result", check: result, seeds: &[RESULT] },
];

const RESULT: &[u8] = br#"{"schema":1,"tool":"0","cluster":"c","job":"clock","run":"r","status":"fail","measured":["node/*"],
"started":"2026-12-25T09:00:00Z","finished":"2026-12-25T09:00:01Z","data":{"nodes":[{"name":"a","offset_ms":45,"uncertainty_ms":2}]},
"findings":[{"code":"clock.step","severity":"fail","subject":"node/a","message":"m","location":{"file":"f","line":1}}]}"#;

/// Whatever its subject, a finding can be accepted, and a run that measured nothing does not resolve it.
fn subject(bytes: &[u8]) {
    let found = testing::run(1, &[&format!("fail clock.step {}", String::from_utf8_lossy(bytes))]);
    let accepted = standing_of(&found).proposed;
    assert_eq!(Baseline::decode(accepted.encode().as_bytes()).ok(), Some(accepted));
    let blind = Run { measured: Vec::new(), ..testing::run(2, &[]) };
    assert!(!Sighting::of(&blind, [].into_iter()).rules_out(&found.findings[0].subject, &found.scope));
}

/// A result that opens can be saved again, and shown within the size that is asked for.
fn result(bytes: &[u8]) {
    let Ok(run) = Run::decode(bytes) else { return };
    assert!(Run::decode(run.encode().as_bytes()).is_ok() && !run.path().contains("/../"));
    assert!(Summary::of(&standing_of(&run), None).render(4_000).len() <= 4_000);
}

fn standing_of(run: &Run) -> ClusterStatus {
    let history = History::from_iter([run.clone()]);
    let policy =
        Policy { now: testing::hour(3), waivers: Default::default(), max_age: None, confirm_runs: 1 };
    ClusterStatus::of(&run.cluster, &history.clusters[&run.cluster], None, &policy)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_property_holds_near_its_seeds(edits in vec((any::<Index>(), 0..3usize, vec(any::<u8>(), 0..3)), 0..4)) {
            for (target, seed) in TARGETS.iter().flat_map(|target| target.seeds.iter().map(move |seed| (target, seed))) {
                let mut bytes = seed.to_vec();
                for (at, removed, added) in &edits {
                    let at = at.index(bytes.len() + 1);
                    bytes.splice(at..bytes.len().min(at + removed), added.iter().copied());
                }
                (target.check)(&bytes);
            }
        }
    }
}
