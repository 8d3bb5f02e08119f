//! The entries of a parking ConfigMap, and which are dropped when it is full. This module does no I/O.

use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use k8s_openapi::ByteString;
use keelwatch_results::{MAX_RESULT_BYTES, Run};

/// A ConfigMap holds 1 MiB.
pub const CAPACITY: usize = 900 << 10;

/// Gzipped results, under keys that sort from oldest to newest.
pub type Entries = BTreeMap<String, ByteString>;

pub fn key(run: &Run) -> String {
    format!("{}.{}.json.gz", run.run, run.job)
}

pub fn pack(run: &Run) -> io::Result<ByteString> {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
    gzip.write_all(run.encode().as_bytes())?;
    gzip.finish().map(ByteString)
}

pub fn unpack(entry: &ByteString) -> Result<Run, String> {
    let mut json = Vec::new();
    let mut gzip = GzDecoder::new(entry.0.as_slice()).take(MAX_RESULT_BYTES as u64 + 1);
    gzip.read_to_end(&mut json).map_err(|error| format!("it is damaged: {error}"))?;
    Run::decode(&json).map_err(|error| error.to_string())
}

/// Drops entries until the rest fit, and returns their keys.
///
/// Runs with the same findings as the previous run are dropped first. That keeps the first run of each
/// change, and the newest run.
pub fn make_fit(entries: &mut Entries, capacity: usize) -> Vec<String> {
    let weight = |(key, entry): (&String, &ByteString)| key.len() + entry.0.len();
    let mut size: usize = entries.iter().map(weight).sum();
    if size <= capacity {
        return Vec::new();
    }
    let mut previous = BTreeMap::new();
    let mut by_worth: Vec<(bool, String)> = Vec::new();
    for (index, (key, entry)) in entries.iter().enumerate() {
        let is_change = unpack(entry).is_ok_and(|run| {
            let found: Vec<_> = run.findings.into_iter().map(|f| (f.code, f.subject, f.severity)).collect();
            previous.insert(run.job, found.clone()) != Some(found)
        });
        by_worth.push((is_change || index + 1 == entries.len(), key.clone()));
    }
    by_worth.sort();

    let mut dropped = Vec::new();
    for (_, key) in by_worth {
        if size > capacity
            && let Some(entry) = entries.remove(&key)
        {
            size -= weight((&key, &entry));
            dropped.push(key);
        }
    }
    dropped
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn entries(subjects: &[Option<&str>]) -> Entries {
        let run = |(index, subject): (usize, &Option<&str>)| -> Run {
            let finding = subject
                .map(|subject| json!({"code": "a.b", "severity": "fail", "subject": subject, "message": ""}));
            serde_json::from_value(json!({
                "schema": 1, "tool": "", "cluster": "c", "job": "j", "run": index.to_string(), "status": "pass",
                "started": "2026-12-25T09:00:00Z", "finished": "2026-12-25T09:00:00Z", "findings": Vec::from_iter(finding),
            }))
            .unwrap()
        };
        subjects.iter().enumerate().map(run).map(|run| (key(&run), pack(&run).unwrap())).collect()
    }

    #[test]
    fn a_full_lot_keeps_each_change_and_the_newest_run() {
        let mut lot =
            entries(&[None, None, Some("w1"), Some("w1"), Some("w1"), Some("w2"), None, None, None]);
        let wanted = ["0", "2", "5", "6", "8"].map(|run| format!("{run}.j.json.gz"));
        let capacity = wanted.iter().map(|key| key.len() + lot[key].0.len()).sum();
        assert_eq!(make_fit(&mut lot, capacity).len(), 4);
        assert_eq!(Vec::from_iter(lot.into_keys()), wanted);
    }

    #[test]
    fn nothing_goes_while_there_is_room_and_the_bound_always_holds() {
        let mut lot = entries(&[None, None, Some("w1")]);
        assert_eq!(make_fit(&mut lot, CAPACITY).len(), 0);
        assert_eq!(make_fit(&mut lot, 10).len(), 3);
    }
}
