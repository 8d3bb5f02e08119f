//! `results import-nwpd`, on records from the generator in the shared samples. Skipped where that is absent.

use std::fs;

use keelwatch_testkit::process::stdout_of;
use serde_json::Value;

use crate::support::{User, findings};

const IMPORT: &str = "results import-nwpd records -o json";

/// The totals of observations and of failures that the generator reports.
fn make_records(user: &User, arguments: &str) -> Option<[u64; 2]> {
    let generator = keelwatch_testkit::samples::shared("samples/nwpd/make_records.py")?;
    let said = stdout_of(
        std::process::Command::new("python3")
            .arg(generator)
            .arg(user.path("records"))
            .args(arguments.split(' ')),
    );
    Vec::from_iter(said.split(' ').filter_map(|word| word.parse().ok())).try_into().ok()
}

fn totals(results: &[Value]) -> [u64; 2] {
    ["observations", "failed"]
        .map(|key| results.iter().map(|result| result["data"][key].as_u64().unwrap()).sum())
}

#[test]
fn an_import_has_nwpds_totals_and_names_the_culprit_in_every_hour() {
    let user = User::new();
    let Some(expected) = make_records(&user, "20 63 --unreachable 8") else { return };
    let results: Vec<Value> = serde_json::from_str(&user.run(IMPORT).exits(0).stdout).unwrap();
    assert_eq!((results.len(), totals(&results)), (2, expected));
    for result in &results {
        assert_eq!(
            findings(result),
            ["fail network.node-unreachable node/node-0008.eu-west-1.compute.internal"]
        );
        let incidents = &result["data"]["incidents"];
        assert!(
            incidents[0]["subject"] == result["findings"][0]["subject"] && incidents[1].is_null(),
            "{incidents}"
        );
    }
    user.run(IMPORT).exits(0);
    assert_eq!(user.stored_runs("keelwatch-results", "main").len(), 2);
}

#[test]
fn a_truncated_file_is_named_and_costs_only_its_tail_and_random_loss_is_no_finding() {
    let user = User::new();
    let Some([observations, _]) = make_records(&user, "10 30") else { return };
    let file = user.path(
        "records/node-0003.eu-west-1.compute.internal/network-problem-detector-pod-2026-01-01-00.records",
    );
    let bytes = fs::read(&file).unwrap();
    fs::write(&file, &bytes[..bytes.len() - 3]).unwrap();

    let ran = user.run(IMPORT).exits(0).says("node-0003").says("truncated");
    assert_eq!(
        (ran.result()["data"]["observations"].as_u64(), ran.findings().len()),
        (Some(observations - 1), 0)
    );
}

#[test]
fn a_folder_with_no_records_is_an_error() {
    let user = User::new();
    user.run(IMPORT).exits(2).says("cannot read records");
    user.write("records/junk.records", "not records at all");
    user.run(IMPORT).exits(2).says("junk.records").says("no observations");
}
