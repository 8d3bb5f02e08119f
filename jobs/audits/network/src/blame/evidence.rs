//! Probes, as evidence about one-way paths.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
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
    /// No datagram gets through where TCP works.
    Udp,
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
    /// The symptoms of paths on which every try fails. `Loss` and `Latency` are rates.
    pub const TOTAL: [Self; 4] = [Self::Cut, Self::Mtu, Self::Udp, Self::Icmp];

    /// Whether a firewall may cause it on purpose.
    pub fn may_be_a_filter(self) -> bool {
        matches!(self, Self::Udp | Self::Icmp)
    }

    pub fn of_tcp(class: ErrorClass) -> Option<Self> {
        match class {
            ErrorClass::UploadStalled | ErrorClass::DownloadStalled => Some(Self::Mtu),
            ErrorClass::WrongPeer => None,
            _ => Some(Self::Cut),
        }
    }

    fn check(self) -> Check {
        match self {
            Self::Udp => Check::Udp,
            Self::Icmp => Check::Ping,
            _ => Check::Tcp,
        }
    }

    /// The edge must be of this symptom's check.
    fn shown_by(self, edge: &Edge) -> ProbeEvidence {
        let problem = match (edge.tally.state, &edge.tally.problem) {
            (State::NotRun, _) => return ProbeEvidence::Nothing,
            (State::Ok, _) | (_, None) => return ProbeEvidence::Works,
            (_, Some(problem)) => problem,
        };
        let class = problem.failure.class;
        match Self::of_tcp(class) {
            _ if self.may_be_a_filter() => ProbeEvidence::Fails,
            Some(shown) if shown == self => match problem.answer_lost || class == ErrorClass::DownloadStalled
            {
                true => ProbeEvidence::FailsOnReturn,
                false => ProbeEvidence::Fails,
            },
            Some(Self::Mtu) => ProbeEvidence::Works,
            _ => ProbeEvidence::Nothing,
        }
    }
}

impl Layer {
    pub fn of(job: &Job) -> Option<Self> {
        Some(Self { from: job.from, to: job.mesh()? })
    }

    pub fn reversed(self) -> Self {
        Self { from: self.to.network, to: Mesh { network: self.from, ..self.to } }
    }
}

impl PathEvidence {
    /// The edges in `left_out` count neither as working nor as failing.
    pub fn gather(sweep: &Sweep, symptom: Symptom, left_out: &HashSet<EdgeRef>) -> Self {
        let mut ids: BTreeMap<Layer, u16> =
            sweep.jobs.iter().filter_map(Layer::of).flat_map(|l| [(l, 0), (l.reversed(), 0)]).collect();
        ids.values_mut().zip(0..).for_each(|(id, next)| *id = next);
        let mut evidence = Self { layers: ids.keys().copied().collect(), ..Default::default() };
        let jobs = || {
            let own = sweep.jobs.iter().enumerate().filter(|(_, job)| job.check == symptom.check());
            own.filter_map(|(index, job)| Some((index, job, Layer::of(job)?)))
        };
        let fails = |edge: &Edge| {
            matches!(symptom.shown_by(edge), ProbeEvidence::Fails | ProbeEvidence::FailsOnReturn)
        };
        if !jobs().any(|(_, job, _)| job.edges.iter().any(fails)) {
            return evidence;
        }
        let dead = if symptom.may_be_a_filter() { dead_paths(sweep, &ids) } else { HashSet::default() };

        let mut returns = HashMap::default();
        for (job_index, job, layer) in jobs() {
            let [layer, back] = [layer, layer.reversed()].map(|layer| ids[&layer]);
            for (edge_index, edge) in job.edges.iter().enumerate() {
                let at = (job_index, edge_index);
                let there = Path { layer, src: edge.src, dest: edge.dest };
                let failed = |path| FailedPath {
                    path,
                    confirmed: edge.tally.state == State::Failed,
                    probes: [Some(at), None],
                };
                match symptom.shown_by(edge) {
                    ProbeEvidence::Nothing => {}
                    ProbeEvidence::Works => evidence.working.push(there),
                    _ if left_out.contains(&at) || dead.contains(&there) => {}
                    ProbeEvidence::Fails => evidence.failures.push(failed(there)),
                    ProbeEvidence::FailsOnReturn => {
                        evidence.working.push(there);
                        let path = Path { layer: back, src: edge.dest, dest: edge.src };
                        returns.insert(path, failed(path));
                    }
                }
            }
        }
        evidence.add_returns(returns);
        evidence
    }

    /// A path on which answers are lost may also have been probed from its own source.
    fn add_returns(&mut self, mut returns: HashMap<Path, FailedPath>) {
        self.working.retain(|path| !returns.contains_key(path));
        for failure in &mut self.failures {
            if let Some(from_the_other_end) = returns.remove(&failure.path) {
                failure.confirmed |= from_the_other_end.confirmed;
                failure.probes[1] = from_the_other_end.probes[0];
            }
        }
        let mut rest: Vec<_> = returns.into_values().collect();
        rest.sort_by_key(|failure| failure.probes[0]);
        self.failures.extend(rest);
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
