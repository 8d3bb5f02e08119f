//! Names the one DNS pod or API server that is behind the failures of its Service.

use std::collections::{BTreeMap, BTreeSet};

use keelwatch_results::network::{ErrorClass, Network};

use super::{confirm::Failure, is_lookup, is_of_the_path, wording};
use crate::{
    blame::Explained,
    model::{API_EXTERNAL, API_INTERNAL, CLUSTER_DNS, EdgeRef, Sweep},
};

#[derive(Default)]
struct Backend {
    probed_by: usize,
    failures: Vec<EdgeRef>,
}

impl Backend {
    /// If only one or a few of many nodes fail to use it, the fault is theirs.
    fn is_bad(&self) -> bool {
        self.failures.len() >= self.probed_by.clamp(1, 2).max(self.probed_by / 4)
    }
}

/// Returns the Services whose backends are all bad. No backend is named for those.
pub fn take_bad_ones(
    sweep: &Sweep,
    failures: &mut Vec<Failure>,
    explained: &mut Vec<Explained>,
) -> Vec<&'static str> {
    let mut failing_services = Vec::new();
    for service in [API_INTERNAL, CLUSTER_DNS] {
        let backends = backends_of(sweep, service, failures);
        let all = backends.len();
        let bad: Vec<_> = backends.into_iter().filter(|(_, backend)| backend.is_bad()).collect();
        if bad.len() == all {
            failing_services.extend((all > 0).then_some(service));
            continue;
        }
        let direct: BTreeSet<_> = bad.iter().flat_map(|(_, backend)| &backend.failures).copied().collect();
        failures.retain(|failure| !direct.contains(&failure.at));
        for (subject, backend) in bad {
            let class = sweep.tally(backend.failures[0]).class();
            let follows = |failure: &mut Failure| follows_from(sweep, failure.at, service, class);
            let indirect: Vec<_> = failures.extract_if(.., follows).map(|failure| failure.at).collect();
            explained.push(wording::backend(sweep, service, subject, all, backend.failures, indirect));
        }
    }
    failing_services
}

fn backends_of<'a>(sweep: &'a Sweep, service: &str, failures: &[Failure]) -> BTreeMap<&'a str, Backend> {
    let subject_of =
        |at: EdgeRef| sweep.target(at).filter(|target| target.subject == service)?.backend_subject.as_deref();
    let mut backends: BTreeMap<_, Backend> = BTreeMap::new();
    for (index, job) in sweep.jobs.iter().enumerate().filter(|(_, job)| job.mesh().is_none()) {
        for subject in (0..job.edges.len()).filter_map(|edge| subject_of((index, edge))) {
            backends.entry(subject).or_default().probed_by += 1;
        }
    }
    for (subject, at) in failures.iter().filter_map(|failure| Some((subject_of(failure.at)?, failure.at))) {
        backends.entry(subject).or_default().failures.push(at);
    }
    backends
}

/// Whether the edge may have been led to a backend of `service` that fails with `backend_class`.
fn follows_from(sweep: &Sweep, at: EdgeRef, service: &str, backend_class: Option<ErrorClass>) -> bool {
    let (job, edge) = sweep.edge(at);
    let class = edge.tally.class().unwrap_or(ErrorClass::Other);
    let Some(target) = job.target(edge).filter(|target| target.backend_subject.is_none()) else {
        return false;
    };
    let uses_the_service = match service {
        CLUSTER_DNS => job.from == Network::Pod && is_lookup(job.check, class),
        _ => [API_INTERNAL, API_EXTERNAL].contains(&target.subject.as_str()),
    };
    uses_the_service && (is_of_the_path(class) || Some(class) == backend_class)
}
