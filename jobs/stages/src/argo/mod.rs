//! A plan as an Argo Workflow. Each stage is a task of one DAG, and a template of steps around its container.

mod rbac;

use std::{collections::BTreeMap, num::NonZeroUsize, time::Duration};

pub use rbac::rbac;
use serde_json::{Map, Value, json};

use crate::{
    Action, Command, Items, Plan, Stage,
    command::{Placeholder, Pod},
};

const ANY_END: [&str; 5] = ["Succeeded", "Failed", "Errored", "Skipped", "Omitted"];
/// This is longer than the name of any stage's task.
const VERDICT: &str = "every-stage-succeeded-or-the-workflow-fails-at-this-task";
/// Keeps the last line if it begins a list, and otherwise all of the output. Argo saves a step's output only if
/// a template names it in exactly this form.
const LIST_IN_OUTPUT: &str =
    r#"sprig.regexReplaceAll("(?s)^.*\\n(\\[[^\\n]*)\\s*$", steps['step'].outputs.result, "$1")"#;

pub struct Options<'a> {
    /// For stages that name none.
    pub image: Option<&'a str>,
    pub service_account: &'a str,
    /// It lists the nodes of `withNodes`.
    pub kubectl_image: &'a str,
}

pub fn workflow(plan: &Plan<Command>, options: &Options) -> Result<Value, String> {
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
            options,
        )?);
    }
    Ok(without_empty_values(json!({
        "apiVersion": "argoproj.io/v1alpha1",
        "kind": "Workflow",
        "metadata": {"generateName": format!("{}-", label(plan.name.as_str()))},
        "spec": {"entrypoint": "plan", "serviceAccountName": options.service_account, "parallelism": plan.parallelism, "templates": templates},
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
    // Argo judges a DAG by its last tasks alone, so an `always` stage that succeeds would hide a failure before it.
    let all_succeeded = Vec::from_iter(names.iter().map(|name| format!("{name}.Succeeded"))).join(" && ");
    let verdict = json!({"name": VERDICT, "template": "barrier", "depends": all_succeeded});
    let has_always = plan.stages.iter().any(|stage| stage.always);
    plan.stages.iter().enumerate().map(task).chain(has_always.then_some(verdict)).collect()
}

fn templates_of(
    stage: &Stage<Command>,
    name: &str,
    gives_output: bool,
    options: &Options,
) -> Result<Vec<Value>, String> {
    let mut groups =
        Vec::from_iter(stage.approval.then(|| json!([{"name": "approval", "template": "approval"}])));
    let (Action::Run(command) | Action::Until(command, _)) = &stage.action else {
        groups.extend((!stage.approval).then(|| json!([{"name": "barrier", "template": "barrier"}])));
        return Ok(vec![json!({"name": name, "steps": groups})]);
    };
    if !command.has_image() && options.image.is_none() {
        return Err(format!(
            "the stage `{}` has no image: give it or the plan an `image`, or use --image",
            stage.name
        ));
    }
    let pod = name.replacen("stage", "step", 1);
    let (container, arguments) = container_template(stage, command, &pod, options.image)?;
    // `failFast` counts every failed pod directly under its template, even one that is about to be retried.
    let has_items = stage.items != Items::None;
    let wrapper = (has_items && !container["retryStrategy"].is_null())
        .then(|| wrapper_of(&container, &name.replacen("stage", "item", 1)));
    let inner = wrapper.as_ref().unwrap_or(&container)["name"].clone();
    let step = |name: &str, key: &str, items: Value| {
        let mut step = json!({"name": name, "template": inner, "arguments": {"parameters": arguments}});
        step[key] = items;
        json!([step])
    };
    let mut templates = Vec::from_iter([container].into_iter().chain(wrapper));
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
            // The first fails if no node matches. Argo would skip an empty list, and call the stage a success.
            let queries = [
                ("any-node", "jsonpath={.items[0].metadata.name}"),
                ("nodes", "jsonpath-as-json={.items[*].metadata.name}"),
            ];
            for (step, format) in queries {
                let template = name.replacen("stage", step, 1);
                groups.push(json!([{"name": step, "template": template}]));
                templates.push(node_query(&template, selector, format, command, options));
            }
            groups.push(step("step", "withParam", "{{steps.nodes.outputs.result}}".into()));
        }
    }
    let output = json!({"parameters": [{"name": "items", "valueFrom": {"expression": LIST_IN_OUTPUT}}]});
    let input = matches!(stage.items, Items::OutputOf(_)).then(|| json!({"parameters": [{"name": "items"}]}));
    let outer = json!({"name": name, "inputs": input, "parallelism": stage.parallelism, "failFast": has_items, "steps": groups,
        "outputs": gives_output.then_some(output)});
    Ok([vec![outer], templates].concat())
}

/// A template that runs `container` as its only step, and so fails only after the last try.
fn wrapper_of(container: &Value, name: &str) -> Value {
    let pass_on = |input: &Value| {
        let name = input["name"].as_str().unwrap_or_default();
        json!({"name": name, "value": format!("{{{{inputs.parameters.{name}}}}}")})
    };
    let arguments =
        Vec::from_iter(container["inputs"]["parameters"].as_array().into_iter().flatten().map(pass_on));
    let step =
        json!({"name": "tries", "template": container["name"], "arguments": {"parameters": arguments}});
    json!({"name": name, "inputs": container["inputs"], "steps": [[step]]})
}

fn node_query(name: &str, selector: &str, format: &str, command: &Command, options: &Options) -> Value {
    let arguments = ["kubectl", "get", "nodes", &format!("--selector={selector}"), "--output", format];
    let pod = Pod { run_as_user: Some(65_532), ..Pod::default() };
    let kubectl = Command { arguments: arguments.map(str::to_owned).into(), pod, ..Command::default() };
    json!({
        "name": name,
        "serviceAccountName": command.pod.service_account,
        "metadata": without_a_proxy(),
        "timeout": "300s",
        "container": kubectl.container(Some(options.kubectl_image)),
    })
}

fn without_a_proxy() -> Value {
    json!({"annotations": {"linkerd.io/inject": "disabled"}, "labels": {"sidecar.istio.io/inject": "false"}})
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
        "metadata": without_a_proxy(),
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
        let options = Options { image: None, service_account: "a", kubectl_image: "k" };
        let workflow = workflow(&parse_plan(plan).unwrap(), &options).unwrap();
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
                Some("up.Succeeded && report.Succeeded"),
                Some("n1st-step.Succeeded && up.Succeeded && report.Succeeded && last.Succeeded")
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
