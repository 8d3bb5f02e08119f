//! Properties that must hold for any NWPD file or peers file. ci/fuzz calls these.

use serde_json::json;

use crate::{
    checks::Aim,
    nwpd::{read_config, records},
    parse_peers,
};

/// Damage in a file must not affect the records before it.
pub fn records(bytes: &[u8]) {
    let read = |file| {
        let mut seen = Vec::new();
        let end = records::read(file, |record| {
            seen.push(record);
            Ok(())
        });
        (seen, end)
    };
    if let (seen, Err((offset, _))) = read(bytes) {
        assert_eq!(read(&bytes[..offset]), (seen, Ok(())));
    }
}

/// A job must have something to check, or produce an error that names it.
pub fn command_line(text: &str) {
    let job = json!({"podNetwork": {"jobs": [{"jobID": "j", "args": Vec::from_iter(text.split(' '))}]}});
    match read_config(serde_json::from_value(job).expect("any words are a job"), "", None) {
        Ok(checks) => assert!(
            checks.specs.iter().all(|spec| !matches!(&spec.aim, Aim::Endpoints(all) if all.is_empty()))
        ),
        Err((_, problem)) => assert!(problem.starts_with("job j: ")),
    }
}

/// Each host must have an address, and a name that can be one part of a subject. An error must start with a
/// line number in the file.
pub fn peers(text: &str) {
    match parse_peers(text, 1) {
        Ok(peers) => assert!(peers.iter().all(|peer| !peer.addresses.is_empty() && !peer.name.contains('/'))),
        Err(problem) => {
            let line = problem.split(':').next().and_then(|line| line.parse().ok());
            assert!(line.is_some_and(|line| (1..=text.lines().count().max(1)).contains(&line)));
        }
    }
}
