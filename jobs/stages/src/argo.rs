//! A plan as an Argo Workflow. Each stage is a task of one DAG, and a template of steps around its container.

use std::{collections::BTreeMap, num::NonZeroUsize, time::Duration};

use serde_json::{Map, Value, json};

use crate::{Action, Command, Items, Plan, Stage, command::Placeholder};

const ANY_END: [&str; 5] = ["Succeeded", "Failed", "Errored", "Skipped", "Omitted"];

pub fn workflow(plan: &Plan<Command>, default_image: Option<&str>) -> Result<Value, String> {
    let names = task_names(plan);
    let mut templates =
        vec![json!({"name": "plan", "dag": {"failFast": false, "tasks": tasks(plan, &names)}})];
    templates.push(json!({"name": "approval", "suspend": {}}));
    templates.push(json!({"name": "barrier", "suspend": {"duration": "0"}}));
    for (at, stage) in plan.stages.iter().enumerate() {
        templates.extend(templates_of(
            stage,
            &format!("stage-{}", names[at]),
            plan.gives_output(at),
            default_image,
        )?);
    }
    Ok(without_empty_values(json!({
        "apiVersion": "argoproj.io/v1alpha1",
        "kind": "Workflow",
        "metadata": {"generateName": format!("{}-", label(plan.name.as_str()))},
        "spec": {"entrypoint": "plan", "parallelism": plan.parallelism, "templates": templates},
    })))
}

/// Argo's names have only letters, digits and hyphens, and no digit first.
fn task_names(plan: &Plan<Command>) -> Vec<String> {
    let mut taken = std::collections::HashSet::new();
    let name = |stage: &Stage<Command>| {
        let plain = label(stage.name.as_str());
        let mut candidates =
            [plain.clone()].into_iter().chain((2..).map(|number| format!("{plain}-{number}")));
        candidates.find(|name| taken.insert(name.clone())).unwrap_or_default()
    };
    plan.stages.iter().map(name).collect()
}

fn label(name: &str) -> String {
    let plain: String = name.to_lowercase().replace(['.', '_'], "-").chars().take(45).collect();
    format!(
        "{}{}",
        if plain.starts_with(|c: char| c.is_ascii_digit()) { "n" } else { "" },
        plain.trim_end_matches('-')
    )
}

fn tasks(plan: &Plan<Command>, names: &[String]) -> Vec<Value> {
    // Argo runs a task once the `always` task before it has succeeded. keelwatch also requires the stages
    // before that one to succeed.
    let mut must_succeed: Vec<Vec<usize>> = plan.needs.clone();
    for at in plan.in_order.iter().copied() {
        let behind = plan.needs[at]
            .iter()
            .filter(|need| plan.stages[**need].always)
            .flat_map(|need| must_succeed[*need].clone());
        let behind: Vec<_> = behind.collect();
        must_succeed[at].extend(behind);
        must_succeed[at].sort_unstable();
        must_succeed[at].dedup();
    }
    let task = |(at, stage): (usize, &Stage<Command>)| {
        // A bare name would also accept a task that was skipped.
        let (needs, ends) =
            if stage.always { (&plan.needs[at], &ANY_END[..]) } else { (&must_succeed[at], &ANY_END[..1]) };
        let either = |need: &usize| {
            Vec::from_iter(ends.iter().map(|end| format!("{}.{end}", names[*need]))).join(" || ")
        };
        let terms: Vec<_> = needs
            .iter()
            .map(|need| if stage.always { format!("({})", either(need)) } else { either(need) })
            .collect();
        let items = plan
            .source_of(at)
            .map(|source| format!("{{{{tasks.{}.outputs.parameters.items}}}}", names[source]));
        json!({
            "name": names[at],
            "template": format!("stage-{}", names[at]),
            "depends": (!terms.is_empty()).then(|| terms.join(" && ")),
            "arguments": items.map(|value| json!({"parameters": [{"name": "items", "value": value}]})),
        })
    };
    plan.stages.iter().enumerate().map(task).collect()
}

fn templates_of(
    stage: &Stage<Command>,
    name: &str,
    gives_output: bool,
    default_image: Option<&str>,
) -> Result<Vec<Value>, String> {
    let mut groups =
        Vec::from_iter(stage.approval.then(|| json!([{"name": "approval", "template": "approval"}])));
    let (Action::Run(command) | Action::Until(command, _)) = &stage.action else {
        groups.extend((!stage.approval).then(|| json!([{"name": "barrier", "template": "barrier"}])));
        return Ok(vec![json!({"name": name, "steps": groups})]);
    };
    if !command.has_image() && default_image.is_none() {
        return Err(format!(
            "the stage `{}` has no image: give it or the plan an `image`, or use --image",
            stage.name
        ));
    }
    let inner = name.replacen("stage", "step", 1);
    let lister = name.replacen("stage", "nodes", 1);
    let (container, arguments) = container_template(stage, command, &inner, default_image)?;
    let step = |name: &str, key: &str, items: Value| {
        let mut step = json!({"name": name, "template": inner, "arguments": {"parameters": arguments}});
        step[key] = items;
        json!([step])
    };
    let mut templates = vec![container];
    match &stage.items {
        Items::None => groups.push(step("step", "withItems", Value::Null)),
        Items::List(items) if items.is_empty() => {
            groups.push(json!([{"name": "barrier", "template": "barrier"}]))
        }
        // Argo promises no order among the items of a loop.
        Items::List(items) if stage.parallelism == NonZeroUsize::new(1) => {
            groups.extend(
                items
                    .iter()
                    .zip(1..)
                    .map(|(item, number)| step(&format!("step-{number}"), "withItems", json!([item]))),
            );
        }
        Items::List(items) => groups.push(step("step", "withItems", json!(items))),
        Items::OutputOf(_) => groups.push(step("step", "withParam", "{{inputs.parameters.items}}".into())),
        Items::Nodes(selector) => {
            groups.push(json!([{"name": "nodes", "template": lister}]));
            groups.push(step("step", "withParam", "{{steps.nodes.outputs.parameters.names}}".into()));
            templates.push(json!({
                "name": lister,
                "serviceAccountName": command.pod.service_account,
                "resource": {"action": "get", "flags": ["nodes", format!("--selector={selector}")]},
                "outputs": {"parameters": [{"name": "names", "valueFrom": {"jqFilter": "[.items[].metadata.name]"}}]},
            }));
        }
    }
    let output = json!({"parameters": [{"name": "items", "valueFrom": {"parameter": "{{steps.step.outputs.result}}"}}]});
    let input = matches!(stage.items, Items::OutputOf(_)).then(|| json!({"parameters": [{"name": "items"}]}));
    let outer = json!({"name": name, "inputs": input, "parallelism": stage.parallelism, "failFast": true, "steps": groups,
        "outputs": gives_output.then_some(output)});
    Ok([vec![outer], templates].concat())
}

/// Also returns the arguments that pass the item to the template.
fn container_template(
    stage: &Stage<Command>,
    command: &Command,
    name: &str,
    default_image: Option<&str>,
) -> Result<(Value, Vec<Value>), String> {
    let mut parameters = BTreeMap::new();
    let command = command.filled(|placeholder| {
        let value = match placeholder {
            Placeholder::Run => return Ok("{{workflow.name}}".to_owned()),
            Placeholder::Item => "{{item}}".to_owned(),
            Placeholder::Field(key) => format!("{{{{item.{key}}}}}"),
        };
        let next = format!("item-{}", parameters.len() + 1);
        Ok(format!("{{{{inputs.parameters.{}}}}}", parameters.entry(value).or_insert(next)))
    })?;
    // A check is a pod that is retried, so between tries it holds none of Argo's slots either.
    let (limit, wait, factor) = match stage.action {
        Action::Until(_, interval) => (seconds(stage.timeout).div_ceil(seconds(interval)), interval, 1),
        _ => (stage.retries.into(), stage.backoff, 2),
    };
    let in_seconds = |time| format!("{}s", seconds(time));
    let backoff = json!({"duration": in_seconds(wait), "factor": factor.to_string(), "cap": in_seconds(wait.max(Duration::from_secs(300))),
        "maxDuration": in_seconds(stage.timeout)});
    let mut template = json!({
        "name": name,
        "inputs": {"parameters": Vec::from_iter(parameters.values().map(|name| json!({"name": name})))},
        "metadata": {"annotations": {"linkerd.io/inject": "disabled"}, "labels": {"sidecar.istio.io/inject": "false"}},
        "timeout": in_seconds(stage.timeout),
        "activeDeadlineSeconds": stage.try_timeout.map(|timeout| seconds(timeout).to_string()),
        "retryStrategy": (limit > 0).then(|| json!({"limit": limit.to_string(), "retryPolicy": "Always", "backoff": backoff})),
        "container": command.container(default_image),
    });
    command
        .placement()
        .as_object()
        .into_iter()
        .flatten()
        .for_each(|(key, value)| template[key] = value.clone());
    Ok((template, parameters.iter().map(|(value, name)| json!({"name": name, "value": value})).collect()))
}

fn seconds(time: Duration) -> u64 {
    time.as_secs_f64().ceil().max(1.0) as u64
}

/// Keeps an empty `suspend`, which has a meaning, and leaves the user's items unchanged.
fn without_empty_values(value: Value) -> Value {
    let is_empty = |value: &Value| value.is_null() || *value == json!([]) || *value == json!({});
    match value {
        Value::Array(entries) => entries.into_iter().map(without_empty_values).collect(),
        Value::Object(fields) => {
            let cleaned = |(key, value): (String, Value)| {
                if key == "withItems" { (key, value) } else { (key, without_empty_values(value)) }
            };
            fields
                .into_iter()
                .map(cleaned)
                .filter(|(key, value)| key == "suspend" || !is_empty(value))
                .collect::<Map<_, _>>()
                .into()
        }
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::parse_plan;

    #[test]
    fn order_retries_deadlines_and_approvals_carry_over() {
        let plan = "{name: p, image: i, stages: [
            {name: 1st_Step, run: [x, '{{item}}'], withItems: [a, b], parallelism: 1, retries: 2, timeout: 5m},
            {name: up, depends: [1st_Step], until: [y], interval: 10s, timeout: 1m, approval: true},
            {name: report, always: true, run: [z]}, {name: last, depends: [report]}]}";
        let workflow = workflow(&parse_plan(plan).unwrap(), None).unwrap();
        let template = |name: &str| {
            workflow["spec"]["templates"].as_array().unwrap().iter().find(|t| t["name"] == name).unwrap()
        };
        let depends: Vec<_> = template("plan")["dag"]["tasks"]
            .as_array()
            .unwrap()
            .iter()
            .map(|task| task["depends"].as_str())
            .collect();
        let after_any_end = "(up.Succeeded || up.Failed || up.Errored || up.Skipped || up.Omitted)";
        assert_eq!(
            depends,
            [
                None,
                Some("n1st-step.Succeeded"),
                Some(after_any_end),
                Some("up.Succeeded && report.Succeeded")
            ]
        );

        let first = template("step-n1st-step");
        let check = template("step-up");
        assert_eq!(
            [&first["retryStrategy"]["limit"], &first["timeout"], &check["retryStrategy"]["limit"]],
            ["2", "300s", "6"]
        );
        assert_eq!(first["container"]["command"], json!(["x", "{{inputs.parameters.item-1}}"]));
        assert_eq!(template("stage-n1st-step")["steps"][1][0]["withItems"], json!(["b"]));
        assert_eq!(
            (&template("stage-up")["steps"][0][0]["template"], &template("approval")["suspend"]),
            (&json!("approval"), &json!({}))
        );
    }
}
