//! The ServiceAccounts and roles that an exported Workflow needs.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::{Action, Command, Items, Plan};

const API: &str = "rbac.authorization.k8s.io";

/// `account` is for the stages that name none. The accounts that stages name must already exist.
pub fn rbac(plan: &Plan<Command>, account: &str, namespace: &str) -> Value {
    let mut all = BTreeSet::new();
    let mut listing_nodes = BTreeSet::new();
    for stage in &plan.stages {
        let (Action::Run(command) | Action::Until(command, _)) = &stage.action else { continue };
        let own = command.pod.service_account.as_deref().unwrap_or(account);
        all.insert(own);
        listing_nodes.extend(matches!(stage.items, Items::Nodes(_)).then_some(own));
    }
    let grant = |kind: &str, metadata: Value, rule: Value, accounts: BTreeSet<&str>| {
        let subject = |name| json!({"kind": "ServiceAccount", "name": name, "namespace": namespace});
        let version = format!("{API}/v1");
        [
            json!({"apiVersion": version, "kind": kind, "metadata": metadata, "rules": [rule]}),
            json!({"apiVersion": version, "kind": format!("{kind}Binding"), "metadata": metadata,
                "roleRef": {"apiGroup": API, "kind": kind, "name": metadata["name"]},
                "subjects": Vec::from_iter(accounts.into_iter().map(subject))}),
        ]
    };
    let name = format!("keelwatch-plan-{}", super::label(plan.name.as_str()));
    let mut items = vec![
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": account, "namespace": namespace}}),
    ];
    let report_results = json!({"apiGroups": ["argoproj.io"], "resources": ["workflowtaskresults"], "verbs": ["create", "patch"]});
    items.extend(grant("Role", json!({"name": name, "namespace": namespace}), report_results, all));
    if !listing_nodes.is_empty() {
        let list_nodes = json!({"apiGroups": [""], "resources": ["nodes"], "verbs": ["list"]});
        items.extend(grant(
            "ClusterRole",
            json!({"name": format!("{namespace}:{name}")}),
            list_nodes,
            listing_nodes,
        ));
    }
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}
