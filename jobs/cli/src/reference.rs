//! The manual's page of flags, made from the same definitions as `--help`.

use clap::{Arg, Command};

use crate::{help, settings};

const INTRODUCTION: &str = "# Flags\n\n\
    `ci/schemas` writes this page from the program's own help. [cli.md](cli.md) explains how flags, variables and the\n\
    config file work together.\n\n## Flags that several commands share\n\n";
const HEADINGS: &str = "| Flag | Variable | Meaning |\n|---|---|---|\n";

pub fn page() -> String {
    let top = help::command(true);
    let shared = String::from_iter(top.get_arguments().filter(|flag| flag.is_global_set()).map(row));
    let mut listed = Vec::new();
    let sections =
        String::from_iter(top.get_subcommands().map(|command| section(command, "keelwatch", &mut listed)));
    format!(
        "{INTRODUCTION}{HEADINGS}{shared}{sections}\n## The config file\n\n```yaml\n{}```\n",
        settings::default_file()
    )
}

/// `listed` has each row so far with its command, so that a long group of flags is printed once.
fn section(command: &Command, parent: &str, listed: &mut Vec<(String, String)>) -> String {
    let path = format!("{parent} {}", command.get_name());
    if command.is_hide_set() {
        return String::new();
    } else if command.has_subcommands() {
        return command.get_subcommands().map(|inner| section(inner, &path, listed)).collect();
    }
    let mut rows = String::new();
    let mut elsewhere = Vec::<(String, Vec<String>)>::new();
    for flag in command.get_arguments().filter(|flag| !flag.is_hide_set()) {
        let row = row(flag);
        let first = listed
            .iter()
            .find(|(other, _)| *other == row && !flag.is_positional())
            .map(|(_, path)| format!("Flags as for `{path}`"));
        match first.or(flag.is_global_set().then(|| "Shared flags".to_owned())) {
            Some(place) if let Some((_, names)) = elsewhere.iter_mut().find(|(other, _)| *other == place) => {
                names.push(name(flag))
            }
            Some(place) => elsewhere.push((place, vec![name(flag)])),
            None => {
                rows += &row;
                listed.push((row, path.clone()));
            }
        }
    }
    let table = if rows.is_empty() { rows } else { format!("\n{HEADINGS}{rows}") };
    let others = String::from_iter(
        elsewhere.iter().map(|(place, names)| format!("\n{place}: `{}`.\n", names.join("`, `"))),
    );
    format!(
        "\n## {path}\n\n{}.\n{table}{others}",
        command.get_about().map(ToString::to_string).unwrap_or_default()
    )
}

fn name(flag: &Arg) -> String {
    flag.get_long().map_or(flag.get_id().as_str().to_uppercase(), |long| format!("--{long}"))
}

fn row(flag: &Arg) -> String {
    let takes_a_value = flag.get_action().takes_values() && !flag.is_require_equals_set();
    let value =
        flag.get_value_names().and_then(<[_]>::first).filter(|_| takes_a_value).map(ToString::to_string);
    let short = flag.get_short().map(|letter| format!("-{letter},"));
    let long = Some(name(flag)).filter(|_| !flag.is_positional() || value.is_none());
    let usage = Vec::from_iter([short, long, value].into_iter().flatten()).join(" ");
    let variable = flag.get_env().map_or(String::new(), |name| format!("`{}`", name.to_string_lossy()));

    let help = flag.get_help().map(ToString::to_string).unwrap_or_default().replace('*', "\\*");
    let (help, said_default) =
        help.split_once(" [default: ").unwrap_or((help.trim_start_matches("[default: "), ""));
    let choices = Vec::from_iter(
        flag.get_possible_values().iter().filter(|_| takes_a_value).map(|it| format!("`{}`", it.get_name())),
    );
    let default = flag
        .get_default_values()
        .first()
        .filter(|_| takes_a_value)
        .map(|it| format!("`{}`", it.to_string_lossy()));
    let default = default.or(said_default.strip_suffix(']').map(str::to_owned));
    let sentences = [
        Some(help.trim_end_matches(']').to_owned()).filter(|help| !help.is_empty()),
        (!choices.is_empty()).then(|| format!("One of {}", choices.join(", "))),
        default.map(|default| format!("Default: {default}")),
    ];
    let meaning = Vec::from_iter(sentences.into_iter().flatten()).join(". ");
    format!("| `{}` | {variable} | {} |\n", usage.replace('|', "\\|"), meaning.replace('|', "\\|"))
}
