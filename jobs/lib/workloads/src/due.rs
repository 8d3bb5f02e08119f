//! Which pods must be restarted, and how each can be.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
};

use kube::core::SelectorExt;

use crate::snapshot::{Labels, Pod, Workload, WorkloadSnapshot};

#[derive(Debug, Clone, Default)]
pub struct Exclusions {
    pub namespaces: Vec<String>,
    /// `KEY` or `KEY=VALUE`, on a pod or on its workload.
    pub labels: Vec<String>,
    /// The namespace and name of the pod that this process runs in.
    pub own_pod: Option<(String, String)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Rollout,
    /// Pods are evicted one at a time. A rollout ignores PodDisruptionBudgets, but an eviction respects them.
    Eviction,
}

impl Method {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Rollout => "rollout",
            Self::Eviction => "eviction",
        }
    }
}

pub struct Restart<'a> {
    pub workload: &'a Workload,
    pub method: Method,
    pub pods: Vec<&'a Pod>,
}

#[derive(Default)]
pub struct Due<'a> {
    pub restarts: Vec<Restart<'a>>,
    pub blockers: Vec<Blocker>,
}

/// A pod or workload that keelwatch cannot restart.
#[derive(Debug, Clone, PartialEq)]
pub struct Blocker {
    pub subject: String,
    pub reason: String,
}

impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} ({})", self.subject, self.reason)
    }
}

impl Exclusions {
    pub fn has(&self, pod: &Pod, workload: Option<&Workload>) -> bool {
        let is_on = |labels: &Labels| {
            self.labels.iter().any(|label| match label.split_once('=') {
                Some((key, value)) => labels.get(key).is_some_and(|own| own == value),
                None => labels.contains_key(label),
            })
        };
        self.namespaces.contains(&pod.namespace)
            || is_on(&pod.labels)
            || workload.is_some_and(|workload| is_on(&workload.labels))
            || pod.labels.get("app.kubernetes.io/name").is_some_and(|name| name == "keelwatch")
            || self
                .own_pod
                .as_ref()
                .is_some_and(|(namespace, name)| (namespace, name) == (&pod.namespace, &pod.name))
    }
}

impl WorkloadSnapshot {
    /// Returns the pods that are neither finished nor excluded, each with its workload.
    pub fn relevant_pods<'a>(
        &'a self,
        exclusions: &Exclusions,
    ) -> impl Iterator<Item = (&'a Pod, Option<&'a Workload>)> {
        let workloads: HashMap<_, _> = self
            .workloads
            .iter()
            .map(|own| ((own.kind, own.namespace.as_str(), own.name.as_str()), own))
            .collect();
        let with_workload = move |pod: &'a Pod| {
            let owner = pod.owner.as_ref().and_then(|(kind, name)| {
                workloads.get(&(kind.as_str(), pod.namespace.as_str(), name.as_str()))
            });
            (pod, owner.copied())
        };
        self.pods
            .iter()
            .filter(|pod| !pod.is_finished)
            .map(with_workload)
            .filter(|(pod, workload)| !exclusions.has(pod, *workload))
    }

    pub fn root_ca_changed(&self, namespace: &str) -> Option<jiff::Timestamp> {
        self.published.get(namespace)?.changed
    }

    /// Times are in whole seconds, so a pod created in the same second as the change may have the old bundle.
    pub fn predates_root_ca(&self, pod: &Pod) -> bool {
        Some(pod.created) <= self.root_ca_changed(&pod.namespace)
    }

    pub fn root_cas(&self) -> keelwatch_x509::Bundle {
        self.published.get("kube-system").map(|published| published.cas.clone()).unwrap_or_default()
    }

    pub fn due(&self, exclusions: &Exclusions, is_due: impl Fn(&Pod) -> bool) -> Due<'_> {
        let mut due = Due::default();
        let mut by_workload = BTreeMap::new();
        for (pod, workload) in self.relevant_pods(exclusions).filter(|(pod, _)| !pod.is_static && is_due(pod))
        {
            match workload {
                Some(workload) => {
                    by_workload.entry(workload.subject()).or_insert((workload, Vec::new())).1.push(pod)
                }
                None if pod.is_terminating => {}
                None => due.blockers.push(Blocker {
                    subject: format!("pod/{}/{}", pod.namespace, pod.name),
                    reason: match &pod.owner {
                        Some((kind, _)) => format!("it belongs to a {kind}"),
                        None => "nothing owns it".to_owned(),
                    },
                }),
            }
        }
        for (subject, (workload, pods)) in by_workload {
            match self.method_for(workload, &pods) {
                Ok(method) => due.restarts.push(Restart { workload, method, pods }),
                Err(reason) => due.blockers.push(Blocker { subject, reason }),
            }
        }
        due
    }

    fn method_for(&self, workload: &Workload, pods: &[&Pod]) -> Result<Method, String> {
        let own = self.budgets.iter().filter(|budget| budget.namespace == workload.namespace);
        let budgets: Vec<_> =
            own.filter(|budget| pods.iter().any(|pod| budget.selector.matches(&pod.labels))).collect();
        match budgets[..] {
            _ if workload.is_paused => Err("it is paused".to_owned()),
            _ if !workload.is_rolled_by_hand && (budgets.is_empty() || workload.takes_down == 0) => {
                Ok(Method::Rollout)
            }
            [only] if only.allows_none => {
                Err(format!("the PodDisruptionBudget {} allows no eviction", only.name))
            }
            [_, _, ..] => {
                Err("it is under two PodDisruptionBudgets, so Kubernetes refuses to evict it".to_owned())
            }
            _ => Ok(Method::Eviction),
        }
    }

    /// Whether all the workload's pods exist and are ready, and none is terminating.
    pub fn is_settled(&self, workload: &Workload) -> bool {
        let is_own = |pod: &&Pod| {
            pod.namespace == workload.namespace
                && pod
                    .owner
                    .as_ref()
                    .is_some_and(|(kind, name)| kind == workload.kind && *name == workload.name)
        };
        let own: Vec<_> = self.pods.iter().filter(|pod| !pod.is_finished).filter(is_own).collect();
        own.len() >= workload.replicas && own.iter().all(|pod| pod.is_ready && !pod.is_terminating)
    }
}

#[cfg(test)]
mod tests {
    use kube::core::Selector;

    use super::*;
    use crate::snapshot::{Budget, Published};

    /// One workload, with one pod from before the bundle changed.
    fn snapshot(change: impl FnOnce(&mut WorkloadSnapshot)) -> String {
        let namespace = "a".to_owned();
        let second = |second| jiff::Timestamp::from_second(second).unwrap();
        let owner = Some(("statefulset".to_owned(), "db".to_owned()));
        let mut snapshot = WorkloadSnapshot {
            pods: vec![Pod {
                namespace: namespace.clone(),
                name: "db-0".to_owned(),
                created: second(100),
                owner,
                ..Pod::default()
            }],
            workloads: vec![Workload {
                kind: "statefulset",
                namespace: namespace.clone(),
                name: "db".to_owned(),
                takes_down: 1,
                ..Workload::default()
            }],
            budgets: Vec::new(),
            published: [(namespace, Published { changed: Some(second(100)), ..Published::default() })].into(),
        };
        change(&mut snapshot);
        let exclusions = Exclusions { labels: vec!["skip=yes".to_owned()], ..Exclusions::default() };
        let due = snapshot.due(&exclusions, |pod| snapshot.predates_root_ca(pod));
        due.restarts
            .iter()
            .map(|restart| format!("{:?}", restart.method))
            .chain(due.blockers.iter().map(Blocker::to_string))
            .collect()
    }

    fn budget(allows_none: bool) -> Budget {
        Budget {
            namespace: "a".to_owned(),
            name: "pdb".to_owned(),
            selector: Selector::default(),
            allows_none,
        }
    }

    #[test]
    fn a_rollout_is_used_only_where_it_replaces_every_pod_and_breaks_no_budget() {
        assert_eq!(snapshot(|_| {}), "Rollout");
        assert_eq!(snapshot(|it| it.workloads[0].is_rolled_by_hand = true), "Eviction");
        assert_eq!(snapshot(|it| it.budgets.push(budget(false))), "Eviction");
        assert_eq!(
            snapshot(|it| (it.budgets, it.workloads[0].takes_down) = (vec![budget(true)], 0)),
            "Rollout"
        );
    }

    #[test]
    fn what_cannot_be_restarted_blocks_with_its_reason() {
        assert_eq!(snapshot(|it| it.workloads[0].is_paused = true), "statefulset/a/db (it is paused)");
        assert_eq!(
            snapshot(|it| it.budgets.push(budget(true))),
            "statefulset/a/db (the PodDisruptionBudget pdb allows no eviction)"
        );
        assert_eq!(snapshot(|it| it.pods[0].owner = None), "pod/a/db-0 (nothing owns it)");
    }

    #[test]
    fn newer_static_finished_excluded_and_our_own_pods_are_left_alone() {
        let label = |key: &str, value: &str| Labels::from([(key.to_owned(), value.to_owned())]);
        assert_eq!(snapshot(|it| it.pods[0].created += jiff::SignedDuration::from_secs(1)), "");
        assert_eq!(snapshot(|it| it.pods[0].is_static = true), "");
        assert_eq!(snapshot(|it| it.pods[0].is_finished = true), "");
        assert_eq!(snapshot(|it| it.workloads[0].labels = label("skip", "yes")), "");
        assert_eq!(snapshot(|it| it.workloads[0].labels = label("skip", "no")), "Rollout");
        assert_eq!(snapshot(|it| it.pods[0].labels = label("app.kubernetes.io/name", "keelwatch")), "");
    }
}
