//! Which nodes get agents, as the node affinity of a DaemonSet. It does no I/O.
//!
//! The affinity repeats the selector and does not list the nodes, because the DaemonSet controller parses it again
//! for every node.

use std::collections::HashSet;

use keelwatch_kube::{Node, VIRTUAL_NODE_LABELS};
use keelwatch_results::network::Network;
use serde_json::{Value, json};

pub struct AgentPlan<'a> {
    /// Every node that matches the selector.
    pub listed: &'a [Node],
    /// Those of them that get agents.
    pub wanted: &'a [&'a Node],
    pub networks: &'a [Network],
    /// The agents on nodes with one of these labels are left out of the Service that `Fleet::expose` creates.
    pub isolated: &'a [NodeLabel],
}

#[derive(Debug, Clone)]
pub struct NodeLabel {
    pub key: String,
    /// `None` matches any value.
    pub value: Option<String>,
}

/// The agents of one DaemonSet.
pub struct Group<'a> {
    pub network: Network,
    pub in_service: bool,
    pub nodes: Vec<&'a Node>,
    pub node_terms: Vec<Value>,
}

impl NodeLabel {
    /// Returns the node's value, if the node has this label.
    pub fn on<'a>(&self, node: &'a Node) -> Option<&'a str> {
        node.label(&self.key).filter(|value| self.value.as_deref().is_none_or(|wanted| wanted == *value))
    }

    fn requirement(&self, is_wanted: bool) -> Value {
        let operator = match (&self.value, is_wanted) {
            (Some(_), true) => "In",
            (Some(_), false) => "NotIn",
            (None, true) => "Exists",
            (None, false) => "DoesNotExist",
        };
        requirement(&self.key, operator, self.value.as_deref())
    }
}

impl<'a> AgentPlan<'a> {
    pub(crate) fn groups_on(&self, network: Network, selector: Option<&str>) -> Vec<Group<'a>> {
        let isolated = if network == Network::Pod { self.isolated } else { &[] };
        let (apart, others) =
            self.wanted.iter().partition(|node| isolated.iter().any(|label| label.on(node).is_some()));
        let in_no_pool = self.term(selector, isolated.iter().map(|label| label.requirement(false)));
        let in_a_pool = isolated.iter().map(|label| self.term(selector, [label.requirement(true)]));
        let mut groups = vec![
            Group {
                network,
                in_service: network == Network::Pod,
                nodes: others,
                node_terms: vec![in_no_pool],
            },
            Group { network, in_service: false, nodes: apart, node_terms: in_a_pool.collect() },
        ];
        groups.retain(|group| !group.nodes.is_empty());
        groups
    }

    fn term(&self, selector: Option<&str>, more: impl IntoIterator<Item = Value>) -> Value {
        let never = [("kubernetes.io/os", "windows")].into_iter().chain(VIRTUAL_NODE_LABELS);
        let mut labels: Vec<_> =
            never.clone().map(|(key, value)| requirement(key, "NotIn", [value])).collect();
        labels.extend(selector.into_iter().flat_map(requirements_of).chain(more));

        let wanted: HashSet<_> = self.wanted.iter().map(|node| node.name()).collect();
        let needs_naming = |node: &&Node| {
            !wanted.contains(node.name()) && never.clone().all(|(key, value)| node.label(key) != Some(value))
        };
        let left_out = self.listed.iter().filter(needs_naming);
        let names: Vec<_> =
            left_out.map(|node| requirement("metadata.name", "NotIn", [node.name()])).collect();
        json!({"matchExpressions": labels, "matchFields": names})
    }
}

/// The API server has already accepted the selector, when the nodes were listed with it.
fn requirements_of(selector: &str) -> Vec<Value> {
    let mut is_in_set = false;
    let ends_a_requirement = |c: char| {
        is_in_set = c == '(' || is_in_set && c != ')';
        c == ',' && !is_in_set
    };
    selector.split(ends_a_requirement).map(str::trim).filter(|text| !text.is_empty()).map(parse).collect()
}

fn parse(text: &str) -> Value {
    if let Some((head, set)) = text.split_once('(') {
        let (key, word) = head.trim().split_once(char::is_whitespace).unwrap_or_default();
        let operator = if word.trim() == "in" { "In" } else { "NotIn" };
        return requirement(key, operator, set.trim_end_matches(')').split(','));
    }
    for (sign, operator) in [("!=", "NotIn"), ("==", "In"), ("=", "In"), (">", "Gt"), ("<", "Lt")] {
        if let Some((key, value)) = text.split_once(sign) {
            return requirement(key, operator, [value]);
        }
    }
    match text.strip_prefix('!') {
        Some(key) => requirement(key, "DoesNotExist", []),
        None => requirement(text, "Exists", []),
    }
}

fn requirement<'a>(key: &str, operator: &str, values: impl IntoIterator<Item = &'a str>) -> Value {
    json!({"key": key.trim(), "operator": operator, "values": Vec::from_iter(values.into_iter().map(str::trim))})
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(requirements: &[Value]) -> Vec<String> {
        let describe =
            |it: &Value| format!("{} {} {}", it["key"], it["operator"], it["values"]).replace('"', "");
        requirements.iter().map(describe).collect()
    }

    #[test]
    fn every_form_of_a_label_selector_becomes_a_requirement() {
        assert_eq!(
            words(&requirements_of("a=1, b == 2,c!=,d in (x, y),e notin(z),f,!g,h>3")),
            [
                "a In [1]",
                "b In [2]",
                "c NotIn []",
                "d In [x,y]",
                "e NotIn [z]",
                "f Exists []",
                "g DoesNotExist []",
                "h Gt [3]"
            ]
        );
    }

    #[test]
    fn isolated_nodes_get_a_daemon_set_of_their_own_and_only_odd_nodes_are_named() {
        let node = |name: &str, labels: Value| json!({"metadata": {"name": name, "labels": labels}});
        let listed: Vec<Node> = serde_json::from_value(json!([
            node("plain", json!({})),
            node("pci", json!({"pool": "pci"})),
            node("dead", json!({})),
            node("fargate", json!({"eks.amazonaws.com/compute-type": "fargate"})),
        ]))
        .unwrap();
        let isolated = [NodeLabel { key: "pool".to_owned(), value: None }];
        let plan = AgentPlan {
            listed: &listed,
            wanted: &[&listed[0], &listed[1]],
            networks: &[],
            isolated: &isolated,
        };
        let groups = plan.groups_on(Network::Pod, None);
        let summary = groups.iter().map(|group| (group.nodes[0].name(), group.in_service));
        assert_eq!(Vec::from_iter(summary), [("plain", true), ("pci", false)]);
        assert_eq!(
            words(groups[0].node_terms[0]["matchFields"].as_array().unwrap()),
            ["metadata.name NotIn [dead]"]
        );
        assert_eq!(plan.groups_on(Network::Host, None).len(), 1);
    }
}
