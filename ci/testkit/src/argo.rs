//! The rules by which Argo's controller runs a Workflow, one pod at a time, from `workflow/` of argo-workflows 4.1.
//! It is no controller: it has no clock, no parallelism, and only the features that `stages argo` uses.

use std::collections::{BTreeMap, BTreeSet};

use regex::Regex;
use serde_json::Value;

/// Given a pod's command, it returns the pod's stdout, or `None` if the pod fails.
pub type Pods<'a> = &'a mut dyn FnMut(&[String]) -> Option<String>;
type Variables = BTreeMap<String, String>;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Phase {
    Succeeded,
    Failed,
    Omitted,
}

pub struct Controller<'a> {
    pub workflow: &'a Value,
    /// The ServiceAccounts that may create and patch `workflowtaskresults`.
    pub accounts: BTreeSet<String>,
    pub pods: Pods<'a>,
}

/// What the `failFast` of a template of steps sees: the pods and templates directly under it.
#[derive(Default)]
struct Boundary {
    fails_fast: bool,
    failed_children: usize,
}

impl Controller<'_> {
    /// Returns the phase of the Workflow, and that of each task.
    pub fn run(mut self) -> (Phase, BTreeMap<String, Phase>) {
        let entry = self.template(&self.workflow["spec"]["entrypoint"]);
        let tasks = entry["dag"]["tasks"].as_array().unwrap();
        let needs = |task: &Value| {
            let pattern = Regex::new(r"([\w-]+)\.\w+").unwrap();
            BTreeSet::from_iter(
                pattern.captures_iter(text(&task["depends"])).map(|found| found[1].to_owned()),
            )
        };
        let mut phases = BTreeMap::new();
        let mut failed_branches = BTreeSet::new();
        let mut variables = Variables::new();
        while let Some(task) = tasks.iter().find(|it| {
            !phases.contains_key(text(&it["name"])) && needs(it).iter().all(|it| phases.contains_key(it))
        }) {
            let name = text(&task["name"]).to_owned();
            let mut phase = Phase::Omitted;
            if is_met(text(&task["depends"]), &phases) {
                let outputs = self.call(task, &variables, &mut Boundary::default());
                phase = if outputs.is_some() { Phase::Succeeded } else { Phase::Failed };
                variables.extend(
                    outputs.into_iter().flatten().map(|(key, value)| (format!("tasks.{name}.{key}"), value)),
                );
            }
            // `assessDAGPhase`: a task that ran gives its own phase to its branch, and one that did not passes on a failure.
            if phase == Phase::Failed || phase == Phase::Omitted && !needs(task).is_disjoint(&failed_branches)
            {
                failed_branches.insert(name.clone());
            }
            phases.insert(name, phase);
        }
        let is_a_leaf = |name: &String| tasks.iter().all(|task| !needs(task).contains(name));
        (if failed_branches.iter().any(is_a_leaf) { Phase::Failed } else { Phase::Succeeded }, phases)
    }

    /// Runs the template of a task or a step. Returns its outputs, or `None` if it failed.
    fn call(&mut self, caller: &Value, variables: &Variables, boundary: &mut Boundary) -> Option<Variables> {
        let template = self.template(&caller["template"]);
        let mut inputs = Variables::from([("workflow.name".to_owned(), "workflow".to_owned())]);
        for parameter in each(&caller["arguments"]["parameters"]) {
            inputs.insert(
                format!("inputs.parameters.{}", text(&parameter["name"])),
                filled(text(&parameter["value"]), variables),
            );
        }
        for _ in 0..=text(&template["retryStrategy"]["limit"]).parse().unwrap_or(0) {
            // `checkParallelism` comes before each try, and `getUnsuccessfulChildren` counts the tries that failed.
            if boundary.fails_fast && boundary.failed_children > 0 {
                return None;
            }
            match self.execute(&template, &inputs, text(&caller["name"])) {
                None => boundary.failed_children += 1,
                outputs => return outputs,
            }
        }
        None
    }

    fn execute(&mut self, template: &Value, inputs: &Variables, name: &str) -> Option<Variables> {
        if template.get("steps").is_some() {
            return self.steps(template, inputs.clone());
        } else if template.get("suspend").is_some() {
            return Some(Variables::new());
        }
        let spec = &self.workflow["spec"];
        let account = template["serviceAccountName"]
            .as_str()
            .or(spec["serviceAccountName"].as_str())
            .unwrap_or("default");
        let stdout = match template.get("resource") {
            // `ExecResource` needs a kind and a name in what kubectl prints, and a list has no name.
            Some(resource) if each(&resource["flags"]).any(|flag| text(flag).starts_with("--selector")) => {
                None
            }
            Some(_) => panic!("{name} is a resource, which this does not run"),
            None => (self.pods)(&Vec::from_iter(
                each(&template["container"]["command"]).map(|it| filled(text(it), inputs)),
            )),
        };
        // `CaptureScriptResult` drops one final newline.
        let result = stdout.filter(|_| self.accounts.contains(account))?;
        Some([("outputs.result".to_owned(), result.strip_suffix('\n').unwrap_or(&result).to_owned())].into())
    }

    fn steps(&mut self, template: &Value, mut variables: Variables) -> Option<Variables> {
        let mut boundary = Boundary { fails_fast: template["failFast"] == true, ..Boundary::default() };
        for step in each(&template["steps"]).flat_map(each) {
            // `expandStep` parses the whole of `withParam`.
            let items: Vec<Value> = match (step.get("withItems"), step["withParam"].as_str()) {
                (Some(items), _) => each(items).cloned().collect(),
                (None, Some(list)) => serde_json::from_str(&filled(list, &variables)).ok()?,
                (None, None) => vec![Value::Null],
            };
            let mut has_failed = false;
            for item in items {
                let plain = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
                variables.insert("item".to_owned(), plain(&item));
                variables.extend(
                    item.as_object()
                        .into_iter()
                        .flatten()
                        .map(|(key, value)| (format!("item.{key}"), plain(value))),
                );
                let outputs = self.call(step, &variables, &mut boundary);
                has_failed |= outputs.is_none();
                // `hasOutputResultRef`: a result is saved only if the template names it in one of two ways.
                let name = text(&step["name"]);
                let forms =
                    [format!("steps.{name}.outputs.result"), format!("steps['{name}'].outputs.result")];
                let is_saved = forms.iter().any(|form| template.to_string().contains(form));
                variables.extend(
                    outputs
                        .into_iter()
                        .flatten()
                        .filter(|_| is_saved)
                        .map(|(key, value)| (format!("steps.{name}.{key}"), value)),
                );
            }
            if has_failed {
                return None;
            }
        }
        let output = |parameter: &Value| {
            let source = &parameter["valueFrom"];
            let value = source["expression"].as_str().map_or_else(
                || filled(text(&source["parameter"]), &variables),
                |it| evaluated(it, &variables),
            );
            (format!("outputs.parameters.{}", text(&parameter["name"])), value)
        };
        Some(each(&template["outputs"]["parameters"]).map(output).collect())
    }

    fn template(&self, name: &Value) -> Value {
        each(&self.workflow["spec"]["templates"])
            .find(|it| it["name"] == *name)
            .unwrap_or_else(|| panic!("no template {name}"))
            .clone()
    }
}

/// The export joins terms with `&&`, and each term is a choice between results.
fn is_met(depends: &str, phases: &BTreeMap<String, Phase>) -> bool {
    let holds = |result: &str| {
        let (task, phase) = result.trim_matches(['(', ')', ' ']).split_once('.').unwrap();
        format!("{:?}", phases[task]) == phase
    };
    depends.is_empty() || depends.split("&&").all(|term| term.split("||").any(holds))
}

fn filled(template: &str, variables: &Variables) -> String {
    let value = |found: &regex::Captures| {
        variables.get(&found[1]).unwrap_or_else(|| panic!("failed to resolve {}", &found[0])).clone()
    };
    Regex::new(r"\{\{([^{}]+)\}\}").unwrap().replace_all(template, value).into_owned()
}

/// Only Sprig's `regexReplaceAll(PATTERN, TEXT, REPLACEMENT)`. Go and the regex crate read such a pattern alike.
fn evaluated(expression: &str, variables: &Variables) -> String {
    let call = Regex::new(r#"^sprig\.regexReplaceAll\((".*"), steps\['(.+)'\]\.(\S+), (".*")\)$"#)
        .unwrap()
        .captures(expression)
        .unwrap();
    let [pattern, replacement] = [1, 4].map(|at| serde_json::from_str::<String>(&call[at]).unwrap());
    Regex::new(&pattern)
        .unwrap()
        .replace_all(&variables[&format!("steps.{}.{}", &call[2], &call[3])], replacement)
        .into_owned()
}

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
