//! The README and docs/: their examples work, their links lead somewhere, and they leave no key or code out.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use keelwatch_results::manual;
use keelwatch_testkit::fake::Scenario;

use crate::{
    made_up::{REPO, SKEW, clock, sweep},
    support::{Finish, NONE, User, path_with_keelwatch, source_root},
};

/// An example with one of these needs a real cluster, a server or files of the reader's, and is only parsed.
const NEEDS_MORE: [&str; 22] = [
    "github.com",
    "audit network",
    "--hosts",
    "keelwatch check",
    "keelwatch deploy",
    "results add",
    "keelwatch init",
    "keelwatch watch",
    "keelwatch rescue",
    "example.com",
    "--image",
    "--pr ",
    "/etc/",
    "rotate ",
    "mesh init",
    "mesh restart",
    "agent",
    "import-nwpd",
    "record-change",
    "Z-",
    "k8s/",
    "demo",
];

fn files_under(folder: &Path, ending: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut files = Vec::from_iter(
        paths.flat_map(|path| if path.is_dir() { files_under(&path, ending) } else { vec![path] }),
    );
    files.retain(|path| path.extension().is_some_and(|own| own == ending));
    files.sort();
    files
}

fn pages() -> impl Iterator<Item = (PathBuf, String)> {
    let paths =
        [source_root().join("README.md")].into_iter().chain(files_under(&source_root().join("docs"), "md"));
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
}

fn blocks(language: &str) -> Vec<String> {
    let of_page =
        |(_, page): (_, String)| {
            let fenced = page.split("```").skip(1).step_by(2);
            Vec::from_iter(fenced.filter_map(|block| {
                Some(block.strip_prefix(language)?.strip_prefix('\n')?.replace("\\\n", ""))
            }))
        };
    pages().flat_map(of_page).collect()
}

/// The parts of each line that call keelwatch, without what is piped from or to other programs.
fn examples() -> Vec<String> {
    let of_line = |line: &str| {
        let line = line.split(" #").next().unwrap().replace("cargo run --", "keelwatch");
        Vec::from_iter(
            line.split('|').map(str::trim).filter(|part| part.starts_with("keelwatch ")).map(str::to_owned),
        )
    };
    blocks("sh").iter().flat_map(|block| block.lines().flat_map(of_line)).collect()
}

#[test]
fn every_example_parses_and_those_that_need_no_server_run() {
    let mut scenario = Scenario::with_offsets(&[0, 0]);
    let lists = ["/api/v1/configmaps", "/api/v1/namespaces", "/api/v1/secrets"];
    scenario.lists.extend(lists.map(|path| (path, Vec::new())));
    let cluster = scenario.start();
    let user = User::of(&cluster);
    for minutes_ago in (1..12).rev() {
        user.store(&[clock(minutes_ago, &[SKEW]), sweep(minutes_ago, 3, &[(0, 1)], &[])]);
    }
    for clone in ["eu.git", "us.git", "edge.git"] {
        user.git(".", &format!("clone --bare {REPO} {clone}"));
    }
    user.git("edge.git", "branch sites/one main");
    user.save("before.json", &[clock(2, &[])]);
    user.save("after.json", &[clock(1, &[SKEW])]);
    user.write("app.yaml", "{apiVersion: v1, kind: Namespace, metadata: {name: shop}}");
    user.write("overlays/prod/kustomization.yaml", "resources: [shop.yaml]");
    user.write("overlays/prod/shop.yaml", "{apiVersion: v1, kind: Namespace, metadata: {name: shop}}");
    user.write("plan.yaml", blocks("yaml").into_iter().find(|block| block.starts_with("name:")).unwrap());
    for program in ["boot", "halt", "ping"] {
        user.write(program, "#!/bin/sh\n");
        fs::set_permissions(user.path(program), PermissionsExt::from_mode(0o755)).unwrap();
    }
    let shell = |line: &str| {
        let mut shell = user.command("sh");
        shell.args(["-c", line]).env("PATH", path_with_keelwatch()).env("KEELWATCH_WATCH_TIME", "1s");
        shell.stdin(fs::File::open(user.path("app.yaml")).unwrap()).ran()
    };

    let examples = examples();
    let mut run = 0;
    for example in &examples {
        // The config is read once every flag has been accepted, and before anything is done.
        let parsed = shell(&format!("KEELWATCH_CONFIG=stop-here {example}"));
        assert!(parsed.stderr.contains("cannot read stop-here"), "{example}: {}", parsed.stderr);
        if !NEEDS_MORE.iter().any(|sign| example.contains(sign)) {
            let ran = shell(example);
            assert!(matches!(ran.code, Some(0 | 1)), "{example}: {}", ran.stderr);
            run += 1;
        }
    }
    assert!(run > 20 && examples.len() > 40, "{run} of {}", examples.len());
}

#[test]
#[ignore = "needs helmfile"]
fn every_yaml_example_is_accepted_by_what_reads_it() {
    for block in blocks("yaml") {
        let user = User::new();
        user.write("example.yaml", &block);
        let checked = match block.trim_start().split(':').next().unwrap() {
            "name" => user.run("stages graph example.yaml"),
            "keelwatch" | "renewal" => {
                let mut values = keelwatch_input::manifests::only_document(&block).unwrap();
                // An example may show only what it adds to an installation.
                if values["keelwatch"]["image"].is_null() {
                    values["keelwatch"]["cluster"] = "prod".into();
                    values["keelwatch"]["image"]["repository"] = "registry.example.com/keelwatch".into();
                    values["keelwatch"]["results"]["url"] = "git@git.example.com:platform/results.git".into();
                }
                user.fork(&values);
                user.helmfile("template")
            }
            _ => user.run("config check example.yaml"),
        };
        checked.exits(0);
    }
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    for (path, page) in pages() {
        let targets = page.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for target in targets.filter(|target| !target.contains("://")) {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let linked = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            assert!(linked.exists(), "{path:?}: {target}");
            let text = fs::read_to_string(linked).unwrap_or_default();
            let headings = text.lines().filter_map(|line| line.strip_prefix('#')?.split_once(' '));
            let mut anchors =
                headings.map(|(_, title)| manual::anchor(&title.to_lowercase().replace(' ', "-")));
            assert!(anchor.is_empty() || anchors.any(|own| own == anchor), "{path:?}: {target}");
        }
    }
}

/// All the Rust code, without its tests.
pub fn product_source() -> String {
    let sources = ["jobs", "report"].iter().flat_map(|folder| files_under(&source_root().join(folder), "rs"));
    let sources = sources.filter(|path| !path.to_string_lossy().contains("test"));
    String::from_iter(sources.map(|path| {
        fs::read_to_string(path).unwrap().split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned()
    }))
}

#[test]
fn the_finding_codes_of_the_source_and_of_the_manual_are_the_same() {
    let code = product_source();

    let documented = Vec::from_iter(manual::sections().map(|(code, _)| code));
    let is_a_code = |text: &&str| {
        text.split_once('.').is_some_and(|(job, rest)| {
            documented.iter().any(|own| own.starts_with(&format!("{job}.")))
                && !rest.is_empty()
                && !["json", "svg", "html"].contains(&rest)
                && rest.chars().all(|c| c.is_ascii_lowercase() || c == '-')
        })
    };
    let used = Vec::from_iter(code.split('"').filter(is_a_code));
    assert_eq!(Vec::from_iter(used.iter().filter(|code| !documented.contains(code)).copied()), NONE);
    assert_eq!(Vec::from_iter(documented.iter().filter(|code| !used.contains(code)).copied()), NONE);
}
