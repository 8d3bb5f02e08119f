//! Probes, as evidence about one-way paths.

use std::collections::{BTreeMap, HashMap, HashSet};

use keelwatch_results::network::{Check, ErrorClass, Network};

use crate::{
    model::{Edge, EdgeRef, HostId, Job, Mesh, Sweep},
    tally::State,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Symptom {
    /// Nothing gets through.
    Cut,
    /// Only small packets get through.
    Mtu,
    Loss,
    Latency,
    /// Ping fails where TCP works.
    Icmp,
}

/// From one network to another, in one address family. A fault may break some layers and spare others.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Layer {
    pub from: Network,
    pub to: Mesh,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Path {
    /// A position in `PathEvidence::layers`.
    pub layer: u16,
    pub src: HostId,
    pub dest: HostId,
}

#[derive(Debug, Clone)]
pub struct FailedPath {
    pub path: Path,
    /// This is false for a failure that was never retried. Such a failure counts only as part of a pattern.
    pub confirmed: bool,
    /// The probe from each end may show the same failure.
    pub probes: [Option<EdgeRef>; 2],
}

#[derive(Debug, Default)]
pub struct PathEvidence {
    pub layers: Vec<Layer>,
    pub failures: Vec<FailedPath>,
    pub working: Vec<Path>,
}

enum ProbeEvidence {
    Nothing,
    Works,
    Fails,
    /// The request arrives, but the response is lost.
    FailsOnReturn,
}

impl Symptom {
    pub const ALL: [Self; 5] = [Self::Cut, Self::Mtu, Self::Loss, Self::Latency, Self::Icmp];

    /// Loss and latency are partial symptoms: they appear on only some of the paths that a fault affects.
    pub fn is_graded(self) -> bool {
        matches!(self, Self::Loss | Self::Latency)
    }

    fn of_tcp(class: ErrorClass) -> Option<Self> {
        match class {
            ErrorClass::UploadStalled | ErrorClass::DownloadStalled => Some(Self::Mtu),
            ErrorClass::Slow => Some(Self::Latency),
            ErrorClass::WrongPeer => None,
            _ => Some(Self::Cut),
        }
    }

    fn shown_by(self, check: Check, edge: &Edge) -> ProbeEvidence {
        let Some(problem) = edge.tally.problem.as_ref().filter(|_| edge.tally.state >= State::Suspect) else {
            return match (check, self) {
                _ if edge.tally.state == State::NotRun => ProbeEvidence::Nothing,
                (Check::Tcp, Self::Loss) if edge.tally.is_flaky() => ProbeEvidence::Fails,
                (Check::Tcp, Self::Cut | Self::Mtu | Self::Latency)
                | (Check::Udp, Self::Loss)
                | (Check::Ping, Self::Icmp) => ProbeEvidence::Works,
                _ => ProbeEvidence::Nothing,
            };
        };
        match (check, Self::of_tcp(problem.failure.class)) {
            (Check::Udp, _) if self == Self::Loss => ProbeEvidence::Fails,
            (Check::Ping, _) if self == Self::Icmp => ProbeEvidence::Fails,
            (Check::Tcp, Some(shown)) if shown == self => {
                match problem.answer_lost || problem.failure.class == ErrorClass::DownloadStalled {
                    true => ProbeEvidence::FailsOnReturn,
                    false => ProbeEvidence::Fails,
                }
            }
            (Check::Tcp, Some(Self::Mtu | Self::Latency)) if self == Self::Cut => ProbeEvidence::Works,
            _ => ProbeEvidence::Nothing,
        }
    }
}

impl Layer {
    fn of(job: &Job) -> Option<Self> {
        Some(Self { from: job.from, to: job.mesh()? })
    }

    fn reversed(self) -> Self {
        Self { from: self.to.network, to: Mesh { network: self.from, ..self.to } }
    }
}

impl PathEvidence {
    pub fn gather(sweep: &Sweep, symptom: Symptom) -> Self {
        let mut ids: BTreeMap<Layer, u16> =
            sweep.jobs.iter().filter_map(Layer::of).flat_map(|l| [(l, 0), (l.reversed(), 0)]).collect();
        ids.values_mut().zip(0..).for_each(|(id, next)| *id = next);
        let mut evidence = Self { layers: ids.keys().copied().collect(), ..Default::default() };
        let dead = if matches!(symptom, Symptom::Loss | Symptom::Icmp) {
            dead_paths(sweep, &ids)
        } else {
            HashSet::new()
        };

        let mut positions: HashMap<Path, usize> = HashMap::new();
        for (job_index, job) in sweep.jobs.iter().enumerate() {
            let Some((layer, back)) = Layer::of(job).map(|layer| (ids[&layer], ids[&layer.reversed()]))
            else {
                continue;
            };
            for (edge_index, edge) in job.edges.iter().enumerate() {
                let there = Path { layer, src: edge.src, dest: edge.dest };
                let path = match symptom.shown_by(job.check, edge) {
                    ProbeEvidence::Nothing => continue,
                    ProbeEvidence::Works => {
                        evidence.working.push(there);
                        continue;
                    }
                    ProbeEvidence::Fails if dead.contains(&there) => continue,
                    ProbeEvidence::Fails => there,
                    ProbeEvidence::FailsOnReturn => {
                        evidence.working.push(there);
                        Path { layer: back, src: edge.dest, dest: edge.src }
                    }
                };
                let position = *positions.entry(path).or_insert_with(|| {
                    evidence.failures.push(FailedPath { path, confirmed: false, probes: [None; 2] });
                    evidence.failures.len() - 1
                });
                let failure = &mut evidence.failures[position];
                failure.confirmed |= edge.tally.state != State::Suspect;
                failure.probes[usize::from(failure.probes[0].is_some())] = Some((job_index, edge_index));
            }
        }
        if !positions.is_empty() {
            evidence.working.retain(|path| !positions.contains_key(path));
        }
        evidence
    }

    pub fn layer(&self, path: Path) -> Layer {
        self.layers[usize::from(path.layer)]
    }
}

/// Returns the paths on which TCP does not reach the agent. Lost datagrams and pings add no information
/// there.
fn dead_paths(sweep: &Sweep, ids: &BTreeMap<Layer, u16>) -> HashSet<Path> {
    let is_dead = |edge: &Edge| {
        edge.tally.state >= State::Suspect
            && edge
                .tally
                .class()
                .is_some_and(|class| matches!(Symptom::of_tcp(class), None | Some(Symptom::Cut)))
    };
    let tcp = sweep
        .jobs
        .iter()
        .filter(|job| job.check == Check::Tcp)
        .filter_map(|job| Some((ids[&Layer::of(job)?], job)));
    tcp.flat_map(|(layer, job)| {
        job.edges.iter().filter(|edge| is_dead(edge)).map(move |edge| Path {
            layer,
            src: edge.src,
            dest: edge.dest,
        })
    })
    .collect()
}
