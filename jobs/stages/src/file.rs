//! A plan as YAML.

use std::{collections::BTreeMap, fmt, num::NonZeroUsize, time::Duration};

use keelwatch_input::{
    ObjectName, Parsed, Span, SpanOrZero, closest, span_or,
    yaml::{self, PathSegment},
};
use keelwatch_results::Name;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};
use serde_json::{Value, json};

use crate::{
    Action, Command, Items, Plan, PlanError, Stage,
    command::{Placeholder, Pod, Toleration, pieces},
    journal::short_hash,
};

const DEFAULT_PARALLELISM: NonZeroUsize = NonZeroUsize::new(10).expect("it is not zero");
const DEFAULT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a plan, with name and stages")]
#[schemars(title = "keelwatch stage plan")]
struct PlanFile {
    name: Parsed<Name>,
    /// How many tries may run at once [default: 10]
    parallelism: Option<NonZeroUsize>,
    /// For stages that name none, on Kubernetes
    image: Option<String>,
    stages: Vec<StageFile>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "a stage, with at least a name")]
struct StageFile {
    name: Parsed<Name>,
    /// Stages that must have succeeded
    depends: Option<Vec<String>>,
    /// A command as a list of arguments, which must exit 0
    run: Option<Vec<String>>,
    /// A command that is tried until it exits 0
    until: Option<Vec<String>>,
    /// What --undo runs for each step that finished
    undo: Option<Vec<String>>,
    /// One step for each of these
    with_items: Option<Vec<Item>>,
    /// One step for each node that matches this label selector; "" is all
    with_nodes: Option<String>,
    /// One step for each entry of the JSON list that this stage printed
    with_param: Option<String>,
    /// How many of its steps may be under way
    parallelism: Option<NonZeroUsize>,
    retries: Option<u32>,
    /// The wait before the first retry, which then doubles [default: 1s]
    backoff: Option<Parsed<SpanOrZero>>,
    /// The wait between tries of `until` [default: 1s]
    interval: Option<Parsed<Span>>,
    /// For the whole stage, from when it may start [default: 1h]
    timeout: Option<Parsed<Span>>,
    /// For one try [default: 1m with `until`]
    try_timeout: Option<Parsed<Span>>,
    /// It starts only with --approve
    approval: Option<bool>,
    /// It runs after a failure too
    always: Option<bool>,
    env: Option<BTreeMap<String, String>>,
    image: Option<String>,
    service_account: Option<Parsed<ObjectName>>,
    /// The node to run on, such as "{{item}}"
    node: Option<String>,
    node_selector: Option<BTreeMap<String, String>>,
    tolerations: Option<Vec<Toleration>>,
    /// Secrets whose keys become variables
    secrets: Option<Vec<Parsed<ObjectName>>>,
    run_as_user: Option<u32>,
}

/// A text, a whole number, or a mapping of those.
#[derive(JsonSchema)]
struct Item(Value);

type FieldError = (&'static str, String);

pub fn json_schema() -> Value {
    schemars::schema_for!(PlanFile).to_value()
}

/// An error is ":LINE:COLUMN: cause", to follow the file's name.
pub fn parse_plan(text: &str) -> Result<Plan<Command>, String> {
    let file: PlanFile =
        yaml::parse(text, |_| None)?.ok_or(": it is empty, and a plan needs `name` and `stages`")?;
    if file.stages.is_empty() {
        return Err(format!(
            "{}: the plan has no stages",
            yaml::place_of(text, &[PathSegment::Key("stages")])
        ));
    }
    let stage = |(at, stage): (usize, StageFile)| {
        stage.into_stage(file.image.as_ref()).map_err(|(key, message)| PlanError {
            stage: at,
            key,
            entry: None,
            message,
        })
    };
    let stages = file.stages.into_iter().enumerate().map(stage).collect::<Result<_, _>>();
    let plan = stages
        .and_then(|stages| Plan::new(file.name.0, file.parallelism.unwrap_or(DEFAULT_PARALLELISM), stages));
    plan.map_err(|PlanError { stage, key, entry, message }| {
        let path = [PathSegment::Key("stages"), PathSegment::Index(stage), PathSegment::Key(key)]
            .into_iter()
            .chain(entry.map(PathSegment::Index));
        format!("{}: {message}", yaml::place_of(text, &Vec::from_iter(path)))
    })
}

impl StageFile {
    fn into_stage(self, plan_image: Option<&String>) -> Result<Stage<Command>, FieldError> {
        self.refuse_clashes()?;
        let items = match (&self.with_items, &self.with_nodes, &self.with_param) {
            (Some(items), _, _) => Items::List(items.iter().map(|item| item.0.clone()).collect()),
            (_, Some(selector), _) => Items::Nodes(selector.clone()),
            (_, _, Some(stage)) => Items::OutputOf(stage.clone()),
            _ => Items::None,
        };
        let command = |key, arguments: &Option<Vec<String>>| {
            let command = arguments.as_ref().map(|arguments| self.command(arguments, plan_image));
            command
                .map(|command| check(&command, &items).map(|()| command).map_err(|message| (key, message)))
                .transpose()
        };
        let run = command("run", &self.run)?;
        let until = command("until", &self.until)?;
        let undo = command("undo", &self.undo)?;
        // The fingerprint leaves out limits and undo, because changing those does not affect what a finished
        // step has done.
        let listed = self.with_items.iter().flatten().map(|item| &item.0);
        let selector = &self.with_nodes;
        let source = &self.with_param;
        let does = [&run, &until].map(|command| {
            command.as_ref().map(|command| (&command.arguments, &command.env, &command.pod.image))
        });
        let fingerprint = short_hash(&json!([does, Vec::from_iter(listed), selector, source]).to_string());

        let waiting = until.map(|command| Action::Until(command, span_or(self.interval, DEFAULT_INTERVAL)));
        let usual = Stage::new(self.name.0, run.map(Action::Run).or(waiting).unwrap_or(Action::Barrier));
        Ok(Stage {
            depends: self.depends.unwrap_or_default(),
            undo,
            items,
            parallelism: self.parallelism,
            retries: self.retries.unwrap_or(usual.retries),
            backoff: self.backoff.map_or(usual.backoff, |span| span.0.0),
            timeout: span_or(self.timeout, usual.timeout),
            try_timeout: self.try_timeout.map(|span| span.0.0).or(usual.try_timeout),
            approval: self.approval == Some(true),
            always: self.always == Some(true),
            fingerprint,
            ..usual
        })
    }

    /// A key that would be ignored is probably a mistake, so it is refused.
    fn refuse_clashes(&self) -> Result<(), FieldError> {
        let sources = [
            ("withItems", self.with_items.is_some()),
            ("withNodes", self.with_nodes.is_some()),
            ("withParam", self.with_param.is_some()),
        ];
        let sources: Vec<_> =
            sources.into_iter().filter_map(|(key, is_given)| is_given.then_some(key)).collect();
        let runs = self.run.is_some();
        let waits = self.until.is_some();
        let clash = match sources[..] {
            _ if runs && waits => ("until", "has both `run` and `until`: make them two stages"),
            [_, second, ..] => (second, "has more than one of `withItems`, `withNodes` and `withParam`"),
            [source] if !runs && !waits => (source, "has items, but no `run` or `until` for them"),
            _ if self.undo.is_some() && !runs && !waits => {
                ("undo", "has an `undo`, but no `run` or `until` to undo")
            }
            _ if self.interval.is_some() && !waits => {
                ("interval", "has an `interval`, which is for `until`; retries have `backoff`")
            }
            _ if self.retries.is_some() && waits && self.undo.is_none() => {
                ("retries", "has `retries`, but `until` is tried until its `timeout`")
            }
            _ => return Ok(()),
        };
        Err((clash.0, format!("`{}` {}", self.name.0, clash.1)))
    }

    fn command(&self, arguments: &[String], plan_image: Option<&String>) -> Command {
        let pod = Pod {
            image: self.image.as_ref().or(plan_image).cloned(),
            service_account: self.service_account.as_ref().map(|name| name.to_string()),
            node: self.node.clone(),
            node_selector: self.node_selector.clone().unwrap_or_default(),
            tolerations: self.tolerations.clone().unwrap_or_default(),
            secrets: self.secrets.iter().flatten().map(|name| name.to_string()).collect(),
            run_as_user: self.run_as_user,
        };
        Command { arguments: arguments.to_vec(), env: self.env.clone().unwrap_or_default(), pod }
    }
}

fn check(command: &Command, items: &Items) -> Result<(), String> {
    if command.arguments.first().is_none_or(|program| program.trim().is_empty()) {
        return Err("a command needs a program: write [PROGRAM, ARGUMENT, …]".to_owned());
    }
    let mut in_braces = command.texts().flat_map(|text| pieces(text)).filter_map(|(_, inner)| inner);
    let is_a_typo = |inner: &&str| {
        !inner.starts_with('.')
            && closest(inner.split('.').next().unwrap_or(inner), ["item"].into_iter()).is_some()
    };
    if let Some(typo) = in_braces.find(|inner| Placeholder::of(inner).is_none() && is_a_typo(inner)) {
        return Err(format!("unknown placeholder {{{{{typo}}}}}; did you mean {{{{item}}}}?"));
    }
    let try_with = |item| command.for_step(&Name::resembling(""), item).map(drop);
    match items {
        Items::None => try_with(None),
        Items::List(items) => items.iter().try_for_each(|item| try_with(Some(item))),
        Items::Nodes(_) => try_with(Some(&json!("NODE"))),
        Items::OutputOf(_) => Ok(()),
    }
}

impl<'de> Deserialize<'de> for Item {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl<'de> de::Visitor<'de> for Visitor {
            type Value = Item;

            // YAML reads the version 1.10 as the number 1.1.
            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a string, a whole number or a mapping; put anything else in quotes")
            }

            fn visit_str<E>(self, text: &str) -> Result<Item, E> {
                Ok(Item(text.into()))
            }

            fn visit_bool<E>(self, value: bool) -> Result<Item, E> {
                Ok(Item(value.into()))
            }

            fn visit_i64<E>(self, number: i64) -> Result<Item, E> {
                Ok(Item(number.into()))
            }

            fn visit_u64<E>(self, number: u64) -> Result<Item, E> {
                Ok(Item(number.into()))
            }

            fn visit_map<M: de::MapAccess<'de>>(self, map: M) -> Result<Item, M::Error> {
                let fields =
                    BTreeMap::<String, String>::deserialize(de::value::MapAccessDeserializer::new(map))?;
                Ok(Item(json!(fields)))
            }
        }

        deserializer.deserialize_any(Visitor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mistake_gets_its_line_and_what_to_do() {
        for (stages, expected) in [
            (
                "- {name: a, depends: [c]}\n- {name: b, depends: [a]}\n- {name: c, depends: [b]}",
                ":3:22: these stages depend on each other in a cycle: a -> c -> b -> a",
            ),
            (
                "- {name: x, depends: [a]}\n- {name: a, depends: [a]}",
                ":4:22: these stages depend on each other in a cycle: a -> a",
            ),
            (
                "- name: boot\n- name: b\n  depends:\n  - boot\n  - boto",
                ":7:5: `b` depends on the unknown stage `boto`; did you mean `boot`?",
            ),
            ("- name: a\n\n- name: a", ":5:9: duplicate name: stage 1 is `a` too"),
            (
                "- name: a\n  withItem: [x]",
                ":4:3: stages[0]: unknown key `withItem`; did you mean `withItems`?",
            ),
            (
                "- name: a\n  run: echo hi",
                ":4:8: stages[0].run: invalid type: string \"echo hi\", expected a sequence",
            ),
            ("- name: a\n  run: []", ":4:8: a command needs a program"),
            ("- {name: a, run: [x], until: [y]}", ":3:30: `a` has both `run` and `until`"),
            ("- name: a\n  run: [x, '{{item}}']", ":4:8: {{item}} needs withItems"),
            (
                "- name: a\n  run: [x, '{{itme}}']\n  withItems: [b]",
                ":4:8: unknown placeholder {{itme}}; did you mean {{item}}?",
            ),
            (
                "- name: a\n  run: ['{{item.ip}}']\n  withItems: [{name: b}]",
                ":4:8: the item {\"name\":\"b\"} has no `ip`",
            ),
            (
                "- name: a\n  run: [x]\n  withItems: [1.10]",
                ":5:15: stages[0].withItems[0]: invalid type: floating point",
            ),
            ("- name: a\n  run: [x]\n  withItems: [b, c, b]", ":5:21: the item \"b\" is listed twice"),
            ("- name: a\n- {name: b, run: [x], withParam: a}", ":4:34: `a` must be one step"),
            ("- {name: a, parallelism: 0}", ":3:26: stages[0].parallelism: invalid value"),
            ("  []", ":3:3: the plan has no stages"),
        ] {
            let message = parse_plan(&format!("name: p\nstages:\n{stages}")).unwrap_err();
            assert!(message.starts_with(expected), "{message}");
        }
    }

    #[test]
    fn values_reach_the_command_as_they_were_written() {
        let plan = parse_plan("name: p\nstages:\n- {name: a, run: [x, 1.10, no, '{{item.v}}', '{{.items}}'], withItems: [{v: 2.50}]}").unwrap();
        let Stage { action: Action::Run(command), items: Items::List(items), .. } = &plan.stages[0] else {
            panic!()
        };
        assert_eq!(
            command.for_step(plan.name(), items.first()).unwrap().arguments,
            ["x", "1.10", "no", "2.50", "{{.items}}"]
        );
    }

    #[test]
    fn an_always_stage_with_no_dependencies_comes_last_but_for_what_follows_it() {
        let stages = "[{name: report, always: true}, {name: a}, {name: b, depends: [a]}, {name: c}, {name: mail, depends: [report, c]}]";
        assert_eq!(parse_plan(&format!("name: p\nstages: {stages}")).unwrap().needs[0], [2, 3]);
    }
}
