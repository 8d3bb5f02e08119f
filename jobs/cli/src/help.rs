//! The help pages. Every command accepts every global flag, but its pages list only those that apply to it.

use clap::{Arg, Command, CommandFactory};

use crate::args::Cli;

/// Global flags by their ids. `-h` lists the first part of each group, and `--help` adds the second.
type Group = (&'static [&'static str], &'static [&'static str]);

/// These apply to every command that does more than print.
const LOG_FLAGS: [&str; 2] = ["log_format", "log_level"];
const CONFIG: Group = (&["config"], &[]);
const OUTPUT: Group = (&["output"], &[]);
const FAIL_ON: Group = (&["fail_on"], &[]);
const BASELINE: Group = (&[], &["baseline"]);
const KUBECONFIG: Group = (&["kubeconfig", "context"], &[]);
const NAMESPACE: Group = (&["namespace"], &[]);
const CLUSTER_NAME: Group = (&["cluster"], &[]);
const IMAGE: Group = (&["image"], &[]);
const NO_STORE: Group = (&["no_store"], &[]);
const MORE_REPOS: Group = (&[], &["also_results"]);
const GITHUB_APP: Group = (&[], &["github-app-id", "github-app-key-file"]);
const RESULTS_URL: Group = (&["results"], &[]);
const AUDIT_ONLY: Group = (&["node_selector"], &["park_in"]);
const REPO: Group = (
    &["results"],
    &[
        "branch",
        "git-token-file",
        "git-user",
        "git-ssh-key",
        "git-known-hosts",
        "git-ca-file",
        "git-timeout",
        "github-app-id",
        "github-app-key-file",
    ],
);

const READS_FLEET: &[Group] = &[CONFIG, OUTPUT, FAIL_ON, BASELINE, CLUSTER_NAME, REPO, MORE_REPOS];
const READS_ROTATION: &[Group] = &[CONFIG, OUTPUT, FAIL_ON, KUBECONFIG, NAMESPACE, CLUSTER_NAME];
const RUNS_JOBS: &[Group] = &[CONFIG, OUTPUT, KUBECONFIG, NAMESPACE, CLUSTER_NAME, IMAGE, REPO, NO_STORE];

/// Flags that a group of commands accepts along with the other agent settings, but never reads.
const NOT_APPLICABLE: [(&str, &str); 4] = [
    ("rotate", "port"),
    ("rotate", "agent-token-file"),
    ("rotate", "agent-namespace"),
    ("rotate", "host_namespace"),
];

/// Each command, with the global flags that apply to it and the arguments of its example.
const PAGES: &[(&str, &[Group], &str)] = &[
    ("", &[], "audit clock certs mesh"),
    ("demo", &[OUTPUT], "demo"),
    (
        "audit",
        &[
            CONFIG,
            OUTPUT,
            FAIL_ON,
            BASELINE,
            KUBECONFIG,
            NAMESPACE,
            CLUSTER_NAME,
            IMAGE,
            REPO,
            NO_STORE,
            AUDIT_ONLY,
        ],
        "audit clock certs --fail-on unknown",
    ),
    (
        "watch",
        &[
            CONFIG,
            OUTPUT,
            FAIL_ON,
            BASELINE,
            KUBECONFIG,
            NAMESPACE,
            CLUSTER_NAME,
            IMAGE,
            REPO,
            NO_STORE,
            AUDIT_ONLY,
        ],
        "watch --duration 15m --image registry.example.com/keelwatch:0.2.0",
    ),
    (
        "init",
        &[CLUSTER_NAME, IMAGE, RESULTS_URL, NAMESPACE],
        "init --cluster prod --image registry.example.com/keelwatch --results https://git.example.com/ops/results.git",
    ),
    ("image", &[], "image push registry.example.com/keelwatch"),
    ("image push", &[(&[], &LOG_FLAGS)], "image push registry.example.com/keelwatch --ci"),
    ("image join", &[(&[], &LOG_FLAGS)], "image join registry.example.com/keelwatch:1 1-amd64 1-arm64"),
    ("check", &[CONFIG, OUTPUT, FAIL_ON, KUBECONFIG, CLUSTER_NAME, GITHUB_APP], "check --base main"),
    (
        "deploy",
        &[CONFIG, OUTPUT, FAIL_ON, KUBECONFIG, CLUSTER_NAME, REPO],
        "deploy -e prod -- helmfile -e prod sync",
    ),
    ("report", READS_FLEET, "report --out public --since 7d"),
    (
        "diff",
        &[CONFIG, OUTPUT, FAIL_ON, CLUSTER_NAME, REPO, MORE_REPOS],
        "diff before.json after.json --fail-on new",
    ),
    (
        "comment",
        &[CONFIG, FAIL_ON, BASELINE, CLUSTER_NAME, REPO],
        "comment --forge github --repo platform/infra --pr 12 --status",
    ),
    (
        "review",
        &[CONFIG, FAIL_ON, CLUSTER_NAME, REPO],
        "review --results https://github.com/platform/results.git",
    ),
    ("stages", &[], "stages run plan.yaml"),
    ("stages run", RUNS_JOBS, "stages run plan.yaml --approve go-ahead"),
    ("stages graph", &[], "stages graph plan.yaml"),
    ("stages argo", &[CONFIG, IMAGE, NAMESPACE], "stages argo plan.yaml"),
    ("stages dismiss", &[CONFIG, CLUSTER_NAME, REPO], "stages dismiss bring-up-3 --reason abandoned"),
    ("stages schema", &[], "stages schema"),
    ("rotate", &[], "rotate plan"),
    (
        "rotate plan",
        &[CONFIG, OUTPUT, FAIL_ON, KUBECONFIG, NAMESPACE, CLUSTER_NAME, IMAGE],
        "rotate plan --secrets --exclude-namespace batch",
    ),
    (
        "rotate run",
        RUNS_JOBS,
        "rotate run --id 2027 --image registry.example.com/keelwatch:0.2.0 --kubeconfig-out ~/.kube/config",
    ),
    ("rotate status", READS_ROTATION, "rotate status -o json"),
    (
        "rotate rollback",
        RUNS_JOBS,
        "rotate rollback --image registry.example.com/keelwatch:0.2.0 --kubeconfig-out ~/.kube/config",
    ),
    (
        "rotate abort",
        &[CONFIG, OUTPUT, FAIL_ON, KUBECONFIG, NAMESPACE, CLUSTER_NAME, REPO, NO_STORE],
        "rotate abort --id 2027",
    ),
    ("rotate restore", &[], "rotate restore"),
    ("rescue", &[OUTPUT], "rescue --host cp1 w1 w2 --kubeconfig-out ~/.kube/config"),
    ("mesh", &[], "mesh restart --stale"),
    ("mesh init", &[CONFIG, OUTPUT, KUBECONFIG], "mesh init --backup anchor.pem"),
    ("mesh restart", &[CONFIG, OUTPUT, KUBECONFIG, NAMESPACE], "mesh restart shop --stale --dry-run"),
    ("query", &[CONFIG, OUTPUT, CLUSTER_NAME, REPO, MORE_REPOS], "query --failed-only --since 2h --src w1"),
    ("agent", &[(&[], &LOG_FLAGS)], "agent --token-file /etc/keelwatch/agent-token --lifetime 8h"),
    ("explain", &[], "explain clock.node-skew"),
    ("results", &[], "results prune --dry-run"),
    (
        "results add",
        &[CONFIG, OUTPUT, FAIL_ON, BASELINE, KUBECONFIG, CLUSTER_NAME, REPO, NO_STORE],
        "results add trivy.sarif --job trivy --cluster prod",
    ),
    (
        "results import-nwpd",
        &[CONFIG, OUTPUT, FAIL_ON, BASELINE, CLUSTER_NAME, REPO, NO_STORE],
        "results import-nwpd collected --cluster prod",
    ),
    ("results prune", &[CONFIG, OUTPUT, CLUSTER_NAME, REPO], "results prune --keep-all 14d"),
    ("results record-change", &[CONFIG, KUBECONFIG, NAMESPACE], "results record-change deploy 3f9a1c2"),
    ("results schema", &[], "results schema"),
    ("config", &[], "config default"),
    ("config default", &[], "config default"),
    ("config check", &[CONFIG], "config check keelwatch.yaml"),
    ("config schema", &[], "config schema"),
    ("completions", &[], "completions bash"),
];

/// The command line's definition, with its help pages. The variables are left out of `-h` to keep it short.
pub fn command(with_variables: bool) -> Command {
    let top = Cli::command();
    let globals: Vec<_> = top.get_arguments().filter(|flag| flag.is_global_set()).cloned().collect();
    with_page(top, "", &globals, with_variables)
}

fn with_page(mut command: Command, path: &str, globals: &[Arg], with_variables: bool) -> Command {
    let Some((_, groups, example)) = PAGES.iter().find(|(name, ..)| *name == path) else { return command };
    // clap passes a global flag down only to a subcommand that lacks one with its id, so each can have its own copy.
    if !path.is_empty() {
        command = command.args(globals);
    }
    let notes = command.get_after_help().map_or(String::new(), |notes| format!("{notes}\n\n"));
    command
        .after_help(format!("{notes}Example:\n  keelwatch {example}"))
        .mut_args(|flag| {
            let is_unused =
                NOT_APPLICABLE.iter().any(|(group, id)| path.starts_with(group) && flag.get_id() == id);
            let flag = if is_unused { flag.hide(true) } else { flag.hide_env(!with_variables) };
            if flag.is_global_set() { shown_if_in(flag, groups) } else { flag }
        })
        .mut_subcommands(|inner| {
            let path = format!("{path} {}", inner.get_name());
            with_page(inner, path.trim_start(), globals, with_variables)
        })
}

fn shown_if_in(flag: Arg, groups: &[Group]) -> Arg {
    let id = flag.get_id().as_str();
    let is_common = groups.iter().any(|(common, _)| common.contains(&id));
    let is_rare =
        groups.iter().any(|(_, rare)| rare.contains(&id)) || !groups.is_empty() && LOG_FLAGS.contains(&id);
    flag.hide(!is_common && !is_rare).hide_short_help(is_rare)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAX_LINES: usize = 60;

    fn visible_commands(command: &Command, path: &str) -> Vec<String> {
        let inner = command.get_subcommands().filter(|inner| !inner.is_hide_set());
        let below = inner
            .flat_map(|inner| visible_commands(inner, format!("{path} {}", inner.get_name()).trim_start()));
        [path.to_owned()].into_iter().chain(below).collect()
    }

    fn page(path: &str, flag: &str) -> String {
        let words = ["keelwatch"].into_iter().chain(path.split_whitespace()).chain([flag]);
        command(flag == "--help").term_width(100).try_get_matches_from(words).unwrap_err().to_string()
    }

    #[test]
    fn every_short_page_fits_a_screen_and_ends_with_an_example_that_parses() {
        for path in visible_commands(&Cli::command(), "") {
            let page = page(&path, "-h");
            assert!(page.lines().count() <= MAX_LINES, "{} lines:\n{page}", page.lines().count());
            let (_, example) = page.split_once("Example:\n").unwrap_or_else(|| panic!("{page}"));
            assert!(example.trim_start().starts_with(&format!("keelwatch {path}")), "{example}");
            command(false).try_get_matches_from(example.split_whitespace()).unwrap();
        }
    }

    #[test]
    fn a_page_lists_only_the_flags_that_apply() {
        for (path, flag, is_listed) in [
            ("explain", "--git-token-file", false),
            ("explain", "--kubeconfig", false),
            ("report", "--kubeconfig", false),
            ("report", "--git-token-file", true),
            ("rotate status", "--results", false),
            ("rotate run", "--agent-port", false),
            ("rotate run", "--kubeconfig ", true),
            ("audit", "KEELWATCH_MAX_SKEW", true),
        ] {
            assert_eq!(page(path, "--help").contains(flag), is_listed, "{path} {flag}");
        }
    }

    #[test]
    fn every_global_flag_is_on_the_long_page_of_audit_or_report() {
        let page = page("audit", "--help") + &page("report", "--help");
        for flag in Cli::command().get_arguments() {
            assert!(
                page.contains(&format!("--{} ", flag.get_long().unwrap()))
                    || page.contains(&format!("--{}[", flag.get_long().unwrap())),
                "{}",
                flag.get_id()
            );
        }
    }
}
