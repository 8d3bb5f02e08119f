//! What scripts may rely on since 0.1.0. `interface.json` was taken from that release, and is never edited.

use std::{collections::BTreeSet, ffi::OsStr, fs, os::unix::ffi::OsStrExt};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    fork::read_yaml,
    manual::product_source,
    released::user_with_repo_of,
    support::{Finish, NONE, Ran, User, source_root},
};

/// The config file is read once every flag and variable has been accepted, and before anything is done.
const ACCEPTED: &str = "cannot read stop-here";

#[derive(Deserialize)]
struct ReleasedCommand {
    command: String,
    flags: Vec<ReleasedFlag>,
}

#[derive(Deserialize)]
struct ReleasedFlag {
    flag: String,
    short: Option<String>,
    variable: Option<String>,
    /// It may be given with no value.
    #[serde(default)]
    switch: bool,
    #[serde(default)]
    values: Vec<String>,
}

#[derive(Deserialize)]
struct ReleasedPipeline {
    script: String,
    steps: Vec<String>,
    variables: Vec<String>,
    build: String,
    substitutions: Vec<String>,
}

fn released<T: serde::de::DeserializeOwned>(part: &str) -> T {
    let interface: Value = serde_json::from_str(include_str!("../released/0.1.0/interface.json")).unwrap();
    serde_json::from_value(interface[part].clone()).unwrap()
}

fn parse(user: &User, arguments: &str, variable: Option<(&str, &OsStr)>) -> Ran {
    user.keelwatch(arguments).env("KEELWATCH_CONFIG", "stop-here").envs(variable).ran().exits(2)
}

impl ReleasedFlag {
    fn spellings(&self) -> Vec<String> {
        let mut spellings = Vec::new();
        for name in [&self.flag].into_iter().chain(&self.short) {
            spellings.extend(self.switch.then(|| name.clone()));
            let separator = if self.switch { "=" } else { " " };
            spellings.extend(self.values.iter().map(|value| format!("{name}{separator}{value}")));
        }
        spellings
    }

    fn assert_works_with(&self, command: &str, user: &User) {
        for spelling in self.spellings() {
            parse(user, &format!("{command} {spelling}"), None).says(ACCEPTED);
        }
        let Some(variable) = self.variable.as_deref() else { return };
        parse(user, command, Some((variable, self.values[0].as_ref()))).says(ACCEPTED);
        // A variable that is no longer read would be accepted with any value.
        let is_refused = |value: &[u8]| {
            let complaint = parse(user, command, Some((variable, OsStr::from_bytes(value)))).stderr;
            complaint.contains(&format!("'{}", self.flag)) || complaint.contains("invalid UTF-8")
        };
        assert!(is_refused(b"") || is_refused(b"\xff"), "{command} ignores {variable}");
    }
}

#[test]
fn every_command_takes_its_flags_and_variables() {
    let user = User::new();
    let global_flags: Vec<ReleasedFlag> = released("global_flags");
    let all_global = Vec::from_iter(global_flags.iter().map(|flag| flag.spellings().remove(0))).join(" ");
    for ReleasedCommand { command, flags } in released::<Vec<_>>("commands") {
        parse(&user, &format!("{command} {all_global}"), None).says(ACCEPTED);
        parse(&user, &format!("{all_global} {command}"), None).says(ACCEPTED);
        flags.iter().for_each(|flag| flag.assert_works_with(&command, &user));
    }
    global_flags.iter().for_each(|flag| flag.assert_works_with("audit", &user));
    assert!(user.run("--version").exits(0).stdout.starts_with("keelwatch "));
}

#[test]
fn every_variable_that_has_no_flag_is_still_read() {
    let source = product_source();
    let variables: Vec<String> = released("other_variables");
    let unread = variables.iter().filter(|name| {
        !source.contains(&format!("(\"{name}\")")) && !source.contains(&format!(", \"{name}\")"))
    });
    assert_eq!(Vec::from_iter(unread), NONE);
}

#[test]
fn every_config_key_is_accepted() {
    let user = User::new();
    user.write("config.yaml", released::<Value>("config").to_string());
    user.run("config check config.yaml").exits(0);
}

/// Each property of a JSON Schema as a dotted path. A job's `data` starts with the job's name and a colon.
fn add_fields(schema: &Value, root: &Value, prefix: &str, fields: &mut BTreeSet<String>) {
    let referenced = schema["$ref"].as_str().and_then(|pointer| root.pointer(&pointer[1..]));
    let alternatives =
        ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
    for inner in referenced.into_iter().chain(alternatives).chain(schema.get("items")) {
        add_fields(inner, root, prefix, fields);
    }
    if let Some(job) = schema["if"]["properties"]["job"]["const"].as_str() {
        add_fields(&schema["then"], root, &format!("{job}:"), fields);
    }
    for (name, inner) in schema["properties"].as_object().into_iter().flatten() {
        fields.insert(format!("{prefix}{name}"));
        add_fields(inner, root, &format!("{prefix}{name}."), fields);
    }
}

#[test]
fn every_field_of_a_result_and_every_key_of_a_plan_is_still_there() {
    for (command, part) in [("results schema", "result_fields"), ("stages schema", "plan_keys")] {
        let schema: Value = serde_json::from_str(&User::new().run(command).exits(0).stdout).unwrap();
        let mut fields = BTreeSet::new();
        add_fields(&schema, &schema, "", &mut fields);
        assert_eq!(Vec::from_iter(released::<BTreeSet<String>>(part).difference(&fields)), NONE);
    }
}

/// Another test checks that every code that `explain` lists is used in the source.
#[test]
fn every_finding_code_is_still_explained() {
    let listed = User::new().run("explain").exits(0).stdout.lines().map(str::to_owned).collect();
    assert_eq!(Vec::from_iter(released::<BTreeSet<String>>("finding_codes").difference(&listed)), NONE);
}

#[test]
fn every_metric_keeps_its_name_and_labels() {
    let exposition = user_with_repo_of("0.1.0").run("report -o prometheus").exits(0).stdout;
    for (name, labels) in released::<std::collections::BTreeMap<String, Vec<String>>>("metrics") {
        let sample = exposition.lines().find(|line| line.starts_with(&format!("{name}{{")));
        let sample = sample.unwrap_or_else(|| panic!("there is no metric {name}"));
        let has =
            |label: &String| ['{', ','].iter().any(|before| sample.contains(&format!("{before}{label}=\"")));
        assert!(labels.iter().all(has), "{sample} should have {labels:?}");
    }
}

#[test]
#[ignore = "needs helm"]
fn every_chart_value_still_changes_what_is_rendered() {
    let user = User::new();
    let render = |values: &Value| {
        user.write("values.json", values.to_string());
        let mut helm = user.command("helm");
        helm.args(["template", "keelwatch", "-f", "values.json"])
            .arg(source_root().join("manifests/keelwatch"));
        helm.ran().exits(0).stdout
    };
    for release in released::<Value>("chart").as_object().unwrap().values() {
        let unchanged = render(&release["base"]);
        for (path, value) in release["values"].as_object().unwrap() {
            let mut values = release["base"].clone();
            *path.split('.').fold(&mut values, |inner, key| &mut inner[key]) = value.clone();
            assert!(render(&values) != unchanged, "{path} has no effect");
        }
    }
}

#[test]
fn helmfile_keeps_its_environments_and_values() {
    let defaults = read_yaml("manifests/helmfile/defaults.yaml");
    for path in released::<Vec<String>>("helmfile_values") {
        assert!(!path.split('.').fold(&defaults, |inner, key| &inner[key]).is_null(), "{path}");
    }
    let helmfile = fs::read_to_string(source_root().join("helmfile.yaml")).unwrap();
    let first_part = keelwatch_input::manifests::documents(&helmfile).next().unwrap().content.unwrap();
    for name in released::<Vec<String>>("helmfile_environments") {
        assert_ne!(first_part["environments"][&name], json!(null), "{name}");
    }
}

#[test]
fn the_pipelines_keep_their_steps_variables_and_substitutions() {
    let read = |path: &str| fs::read_to_string(source_root().join(path)).unwrap();
    // The scripts pass their variables on to keelwatch.
    let program = product_source();
    for pipeline in released::<Vec<ReleasedPipeline>>("pipelines") {
        let mut with_an_unknown_step = User::new().command("bash");
        with_an_unknown_step
            .current_dir(source_root())
            .args([&pipeline.script, "no-such-step"])
            .env("CLUSTER", "prod");
        let listed = with_an_unknown_step.ran().exits(2).stderr;
        assert!(
            pipeline.steps.iter().all(|step| listed.split_whitespace().any(|word| word == step)),
            "{listed}"
        );

        let script = read(&pipeline.script) + &read("ci/pipeline/steps.sh");
        let is_read = |name: &&String| {
            [format!("${{{name}:"), format!("${name}\"")].iter().any(|usage| script.contains(usage))
                || name.starts_with("KEELWATCH_") && program.contains(&format!("\"{name}\""))
        };
        assert_eq!(Vec::from_iter(pipeline.variables.iter().filter(|name| !is_read(name))), NONE);

        let build = read(&pipeline.build);
        let declared = read_yaml(&pipeline.build)["substitutions"].clone();
        for name in &pipeline.substitutions {
            assert!(declared.get(name).is_some() && build.contains(&format!("${name}")), "{name}");
        }
    }
}
