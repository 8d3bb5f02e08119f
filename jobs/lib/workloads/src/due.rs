//! Which pods must be restarted, and how each can be.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
};

use kube::core::SelectorExt;

use crate::{Exclusions, Pod, WorkloadSnapshot, snapshot::Budget, workload::Workload};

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
    /// It is enough to wait, as for the pod of a Job.
    pub ends_by_itself: bool,
}

impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} ({})", self.subject, self.reason)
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

    /// Whether the workload exists, and neither it nor a pod of it is excluded.
    pub fn has_workload(&self, subject: &str, exclusions: &Exclusions) -> bool {
        self.workloads.iter().find(|workload| workload.subject() == subject).is_some_and(|workload| {
            !exclusions.has_object(subject, &workload.namespace, &workload.labels)
                && !self.pods.iter().any(|pod| workload.owns(pod) && exclusions.has(pod, None))
        })
    }

    /// Static pods are left out, because only their kubelet can restart them.
    pub fn due(&self, exclusions: &Exclusions, is_due: impl Fn(&Pod) -> bool) -> Due<'_> {
        let mut due = Due::default();
        let mut by_workload = BTreeMap::new();
        for (pod, workload) in
            self.relevant_pods(exclusions).filter(|(pod, _)| !pod.is_static() && is_due(pod))
        {
            match workload {
                Some(workload) => {
                    by_workload.entry(workload.subject()).or_insert((workload, Vec::new())).1.push(pod)
                }
                None => due.blockers.push(Blocker::without_a_workload(pod)),
            }
        }
        for (subject, (workload, pods)) in by_workload {
            match self.method_for(workload, &pods, exclusions) {
                Ok(method) => due.restarts.push(Restart { workload, method, pods }),
                Err(reason) => due.blockers.push(Blocker { subject, reason, ends_by_itself: false }),
            }
        }
        due
    }

    fn method_for(
        &self,
        workload: &Workload,
        pods: &[&Pod],
        exclusions: &Exclusions,
    ) -> Result<Method, String> {
        let is_held_back = pods.iter().any(|pod| workload.holds_back_a_change_to(pod));
        let rollout_is_safe = match workload.takes_down {
            0 => !workload.cannot_surge,
            _ => self.budgets_of(pods).is_empty(),
        };
        if workload.is_paused {
            Err("it is paused".to_owned())
        } else if is_held_back && !exclusions.allows_held_back(workload) {
            Err("a restart would ship a change to its template that is being held back".to_owned())
        } else if workload.by_hand.is_none() && rollout_is_safe {
            Ok(Method::Rollout)
        } else {
            self.require_eviction_to_be_allowed(pods).map(|()| Method::Eviction)
        }
    }

    pub(crate) fn require_eviction_to_be_allowed(&self, pods: &[&Pod]) -> Result<(), String> {
        match self.budgets_of(pods)[..] {
            [only] if only.allows_none => {
                Err(format!("the PodDisruptionBudget {} allows no eviction", only.name))
            }
            [_, _, ..] => {
                Err("it is under two PodDisruptionBudgets, so Kubernetes refuses to evict it".to_owned())
            }
            _ => Ok(()),
        }
    }

    fn budgets_of(&self, pods: &[&Pod]) -> Vec<&Budget> {
        let covers = |budget: &Budget, pod: &Pod| {
            budget.namespace == pod.namespace && budget.selector.matches(&pod.labels)
        };
        self.budgets.iter().filter(|budget| pods.iter().any(|pod| covers(budget, pod))).collect()
    }

    /// How many of the workload's pods are missing, not ready, or terminating.
    pub(crate) fn unsettled_pods(&self, workload: &Workload) -> usize {
        let own: Vec<_> = self.pods.iter().filter(|pod| !pod.is_finished && workload.owns(pod)).collect();
        workload.replicas.saturating_sub(own.len())
            + own.iter().filter(|pod| !pod.is_ready || pod.is_terminating).count()
    }
}

impl Blocker {
    fn without_a_workload(pod: &Pod) -> Self {
        let reason = match &pod.owner {
            _ if pod.is_terminating => "it is terminating".to_owned(),
            Some((kind, _)) => format!("it belongs to a {kind}"),
            None => "nothing owns it".to_owned(),
        };
        let ends_by_itself = pod.is_terminating || pod.owner.is_some() && pod.runs_to_completion;
        Self { subject: pod.subject(), reason, ends_by_itself }
    }
}
