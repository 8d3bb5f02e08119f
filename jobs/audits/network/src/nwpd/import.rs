//! Converts the folder that `nwpdcli collect` writes into results: one for each hour, like its files.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use foldhash::{HashMap, HashMapExt};
use jiff::Timestamp;
use keelwatch_agent::protocol::ProbeFailure;
use keelwatch_results::{
    Outcome, Scope,
    network::{Check, ErrorClass, Network},
};
use walkdir::WalkDir;

use super::records::{self, Observation, Record};
use crate::{
    blame,
    model::{
        API_EXTERNAL, API_INTERNAL, CLUSTER_DNS, Destinations, Edge, EndpointTarget, Host, IpFamily, Job,
        Mesh, Sweep,
    },
    publish,
    tally::{Grade, State, Tally},
};

/// An hour of one agent is under 1 MB.
const MAX_FILE_BYTES: u64 = 256 << 20;
const MAX_DEPTH: usize = 5;
/// NWPD never retries, so this many failures in a row count as a confirmed failure.
const LASTING_STREAK: u8 = 3;

pub struct Imported {
    /// Oldest first.
    pub outcomes: Vec<Outcome>,
    /// Each file that could not be read to its end, and why.
    pub problems: Vec<String>,
}

pub fn import(folder: &Path) -> io::Result<Imported> {
    let mut by_hour: BTreeMap<String, Vec<PathBuf>> = BTreeMap::new();
    for path in record_files(folder)? {
        let stem = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let hour = stem
            .get(stem.len().saturating_sub("YYYY-MM-DD-HH".len())..)
            .filter(|hour| hour.chars().all(|c| c.is_ascii_digit() || c == '-'));
        by_hour.entry(hour.unwrap_or_default().to_owned()).or_default().push(path);
    }
    let mut imported = Imported { outcomes: Vec::new(), problems: Vec::new() };
    for files in by_hour.into_values() {
        let mut hour = Hour::default();
        let problem_with = |path: &PathBuf| {
            Some(format!(
                "{}: {}",
                path.strip_prefix(folder).unwrap_or(path).display(),
                hour.add_file(path).err()?
            ))
        };
        let problems: Vec<_> = files.iter().filter_map(problem_with).collect();
        imported.outcomes.extend(hour.into_outcome(problems.clone()));
        imported.problems.extend(problems);
    }
    Ok(imported)
}

fn record_files(folder: &Path) -> io::Result<BTreeSet<PathBuf>> {
    let mut files = BTreeSet::new();
    for entry in WalkDir::new(folder).max_depth(MAX_DEPTH) {
        let path = entry?.into_path();
        if path.is_file() && path.extension().is_some_and(|extension| extension == "records") {
            files.insert(path);
        }
    }
    Ok(files)
}

/// A text's position in `Hour::texts`.
type TextId = u32;

#[derive(Default)]
struct Hour {
    texts: Vec<String>,
    ids: HashMap<String, TextId>,
    /// The tallies by job, then by source and destination. Each has its current number of consecutive
    /// failures.
    jobs: BTreeMap<TextId, JobTallies>,
    span_ms: Option<[i64; 2]>,
}

#[derive(Default)]
struct JobTallies {
    from_pod: bool,
    edges: HashMap<(TextId, TextId), (Tally, u8)>,
}

impl Hour {
    fn add_file(&mut self, path: &Path) -> Result<(), String> {
        if fs::metadata(path).is_ok_and(|metadata| metadata.len() > MAX_FILE_BYTES) {
            return Err(format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20));
        }
        let bytes = fs::read(path).map_err(|error| error.to_string())?;
        let from_pod = path.file_name().is_some_and(|name| name.to_string_lossy().contains("pod"));
        let mut texts: HashMap<u64, TextId> = HashMap::new();
        let read = records::read(&bytes, |record| {
            match record {
                Record::Text { id, text } => drop(texts.insert(id, self.intern(text))),
                Record::Observation(seen) => {
                    let [job, src, dest] = [seen.job, seen.src, seen.dest].map(|id| texts.get(&id).copied());
                    let ((job, src), dest) =
                        job.zip(src).zip(dest).ok_or("a record uses a name that the file has not defined")?;
                    self.add(job, (src, dest), from_pod, seen);
                }
            }
            Ok(())
        });
        read.map_err(|(offset, problem)| {
            format!("{problem} at byte {offset}, so its last {} bytes are skipped", bytes.len() - offset)
        })
    }

    fn intern(&mut self, text: &str) -> TextId {
        self.ids.get(text).copied().unwrap_or_else(|| {
            self.texts.push(text.to_owned());
            self.ids.insert(text.to_owned(), self.texts.len() as TextId - 1);
            self.texts.len() as TextId - 1
        })
    }

    fn add(&mut self, job: TextId, ends: (TextId, TextId), from_pod: bool, seen: Observation) {
        let [first, last] = self.span_ms.get_or_insert([seen.time_ms; 2]);
        *first = seen.time_ms.min(*first);
        *last = seen.time_ms.max(*last);
        let job = self.jobs.entry(job).or_default();
        job.from_pod = from_pod;
        let (tally, streak) = job.edges.entry(ends).or_default();
        tally.observations += 1;
        if seen.ok {
            // NWPD rounds down to milliseconds, so the middle of one is the best guess.
            let latency_us =
                u32::try_from(seen.duration_ms.saturating_mul(1_000).saturating_add(500)).unwrap_or(u32::MAX);
            tally.latency_us = Some(tally.latency_us.map_or(latency_us, |lowest| lowest.min(latency_us)));
            *streak = 0;
        } else {
            *streak = streak.saturating_add(1);
            // NWPD stores no cause.
            let problem =
                tally.note(&ProbeFailure::new(ErrorClass::Other, ""), Grade::Failed, seen.time_ms / 1_000);
            problem.longest_outage = problem.longest_outage.max((*streak).into());
            tally.failed += 1;
            tally.in_outage += match *streak {
                ..LASTING_STREAK => 0,
                LASTING_STREAK => LASTING_STREAK.into(),
                _ => 1,
            };
        }
        tally.set_ongoing(!seen.ok);
        tally.state = tally.state.max(if *streak >= LASTING_STREAK { State::Failed } else { State::Ok });
    }

    fn into_outcome(self, notes: Vec<String>) -> Option<Outcome> {
        let span = self.span_ms?.map(|ms| Timestamp::from_millisecond(ms).unwrap_or_default());
        let sweep = Sweep { notes, began: Some(span[0]), ..self.into_sweep() };
        Some(publish::outcome(
            &sweep,
            blame::explain(&sweep),
            Scope { sources: vec!["nwpd".to_owned()], node_selector: None, at: None },
            span,
        ))
    }

    fn into_sweep(self) -> Sweep {
        let text = |id: &TextId| self.texts[*id as usize].as_str();
        let sources: BTreeSet<TextId> =
            self.jobs.values().flat_map(|job| job.edges.keys().map(|(src, _)| *src)).collect();
        let kinds: Vec<_> = self
            .jobs
            .iter()
            .map(|(id, job)| {
                ImportedJobKind::of(
                    text(id),
                    job.from_pod,
                    job.edges.keys().any(|(_, dest)| sources.contains(dest)),
                )
            })
            .collect();
        let mesh_jobs = self.jobs.values().zip(&kinds).filter(|(_, kind)| kind.mesh.is_some());
        let hosts = Numbering::of(
            mesh_jobs.flat_map(|(job, _)| job.edges.keys().map(|(_, dest)| *dest)).chain(sources),
            &self.texts,
        );

        let job = |((id, tallies), kind): ((TextId, JobTallies), ImportedJobKind)| {
            let endpoints = kind
                .mesh
                .is_none()
                .then(|| Numbering::of(tallies.edges.keys().map(|(_, dest)| *dest), &self.texts));
            let edge = |((src, dest), (mut tally, _)): (_, (Tally, u8))| {
                if tally.state == State::Ok && tally.failed * 20 >= tally.observations {
                    tally.state = State::Suspect;
                }
                Edge {
                    src: hosts.positions[&src],
                    dest: endpoints.as_ref().unwrap_or(&hosts).positions[&dest],
                    tally,
                }
            };
            let mut edges: Vec<_> = tallies.edges.into_iter().map(edge).collect();
            edges.sort_by_key(|edge| (edge.src, edge.dest));
            let targets = || {
                endpoints
                    .iter()
                    .flat_map(|endpoints| &endpoints.names)
                    .map(|name| target(text(&id), kind.check, name))
                    .collect()
            };
            let to = kind.mesh.map_or_else(|| Destinations::Endpoints(targets()), Destinations::Hosts);
            Job {
                id: text(&id).to_owned(),
                check: kind.check,
                from: kind.from,
                to,
                period: Duration::ZERO,
                edges,
            }
        };
        let mut jobs: Vec<_> = self.jobs.into_iter().zip(kinds).map(job).collect();
        jobs.sort_by(|a, b| a.id.cmp(&b.id));
        Sweep {
            hosts: hosts.names.into_iter().map(|name| Host { name, ..Default::default() }).collect(),
            jobs,
            ..Default::default()
        }
    }
}

/// Texts in alphabetical order.
struct Numbering {
    names: Vec<String>,
    positions: HashMap<TextId, u32>,
}

impl Numbering {
    fn of(ids: impl Iterator<Item = TextId>, texts: &[String]) -> Self {
        let mut ids = Vec::from_iter(ids.collect::<BTreeSet<_>>());
        ids.sort_by_key(|id| &texts[*id as usize]);
        Self {
            names: ids.iter().map(|id| texts[*id as usize].clone()).collect(),
            positions: ids.into_iter().zip(0..).collect(),
        }
    }
}

/// Records hold only a job's ID, so the kind of job is inferred from the ID.
struct ImportedJobKind {
    check: Check,
    from: Network,
    mesh: Option<Mesh>,
}

impl ImportedJobKind {
    fn of(id: &str, in_pod_file: bool, aims_at_nodes: bool) -> Self {
        let parts: Vec<_> = id.split('-').collect();
        let has = |wanted: &[&str]| parts.iter().any(|part| wanted.contains(part));
        let check = match parts[0] {
            "https" => Check::Https,
            "nslookup" => Check::Dns,
            "ping" => Check::Ping,
            _ => Check::Tcp,
        };
        let from_pod = parts.iter().any(|part| part.starts_with("p2"))
            || in_pod_file && !parts.iter().any(|part| part.starts_with("n2"));
        let network = if has(&["n2p", "p2p"]) { Network::Pod } else { Network::Host };
        let is_mesh = matches!(check, Check::Tcp | Check::Ping)
            && (aims_at_nodes || has(&["n2n", "n2p", "p2n", "p2p"]));
        let mesh = is_mesh.then_some(Mesh {
            network,
            family: if has(&["ipv6"]) { IpFamily::V6 } else { IpFamily::V4 },
            port: None,
        });
        Self { check, from: if from_pod { Network::Pod } else { Network::Host }, mesh }
    }
}

/// Uses the same subjects that a sweep uses for the same endpoints.
fn target(job: &str, check: Check, name: &str) -> EndpointTarget {
    let subject = match check {
        Check::Dns if name.starts_with("kubernetes.default.") => CLUSTER_DNS,
        _ if job.ends_with("2api-int") => API_INTERNAL,
        _ if job.ends_with("2api-ext") => API_EXTERNAL,
        _ => name,
    };
    EndpointTarget { name: name.to_owned(), subject: subject.to_owned(), ..Default::default() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nwpd::records::tests::file;

    const START_MS: u64 = 1_767_225_600_000;

    /// Five nodes probe each other's pods `rounds` times. `fails` is given the source, destination and round.
    fn findings(rounds: u64, fails: impl Fn(usize, usize, u64) -> bool) -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        let names = ["a", "b", "c", "d", "e"];
        for (src, name) in names.into_iter().enumerate() {
            let each = (0..rounds).flat_map(|round| (0..5).map(move |dest| (round, dest)));
            let seen: Vec<_> = each
                .map(|(round, dest)| {
                    ("tcp-p2p", name, names[dest], START_MS + round * 1_000, !fails(src, dest, round))
                })
                .collect();
            fs::create_dir(folder.path().join(name)).unwrap();
            fs::write(folder.path().join(name).join("agent-pod-2026-01-01-00.records"), file(&seen)).unwrap();
        }
        let outcome = import(folder.path()).unwrap().outcomes.remove(0);
        assert_eq!(outcome.data["observations"], 25 * rounds);
        outcome.findings.iter().map(|f| format!("{} {} {}", f.severity.as_str(), f.code, f.subject)).collect()
    }

    #[test]
    fn a_single_failure_is_chance_and_a_streak_or_a_pattern_is_not() {
        assert_eq!(findings(1, |src, dest, _| (src, dest) == (0, 1)), [""; 0]);
        assert_eq!(
            findings(9, |src, dest, round| (src, dest) == (0, 1) && round >= 6),
            ["fail network.link link/a/b"]
        );
        assert_eq!(
            findings(1, |src, dest, _| dest == 2 && src != 2),
            ["fail network.node-unreachable node/c"]
        );
    }

    #[test]
    fn an_outage_that_ended_within_the_hour_is_a_warning() {
        assert_eq!(
            findings(9, |src, dest, round| dest == 2 && src != 2 && round == 4),
            ["warn network.node-unreachable node/c"]
        );
    }
}
