//! The config file.

use std::path::Path;

use anyhow::{Result, anyhow};
use keelwatch_input::yaml;

use super::Settings;
use crate::audits;

/// What `keelwatch config default` prints.
pub fn default_file() -> String {
    let sections: Vec<_> = audits::all().iter().map(|about| about.default_config).collect();
    include_str!("default.yaml").replace("{{audits}}", &sections.join("\n"))
}

pub fn load(path: &Path) -> Result<Settings> {
    parse(&keelwatch_input::files::read_text(path)?).map_err(|problem| anyhow!("{}{problem}", path.display()))
}

/// `config` is what the chart gives to its CronJobs.
pub fn from_chart(config: &serde_json::Value) -> Result<Settings> {
    parse(&format!("{config:#}")).map_err(|problem| anyhow!("the chart's config.yaml{problem}"))
}

pub(super) fn parse(text: &str) -> Result<Settings, String> {
    yaml::parse(text, section_with_key).map(Option::unwrap_or_default)
}

/// Where a key that was indented wrongly does exist.
fn section_with_key(key: &str) -> Option<String> {
    let schema = schemars::schema_for!(Settings).to_value();
    let keys = schema["properties"].as_object()?;
    let has_key = |section: &serde_json::Value| {
        let definition =
            section["$ref"].as_str().and_then(|pointer| schema.pointer(pointer.strip_prefix('#')?));
        definition.is_some_and(|definition| definition["properties"].get(key).is_some())
    };
    let section =
        keys.iter().find(|(_, section)| has_key(section)).map(|(name, _)| format!("under `{name}:`"));
    section.or(keys.contains_key(key).then(|| "at the top level".to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mistakes_get_their_line_and_a_suggestion() {
        for (yaml, expected) in [
            ("cluster: a\nresluts: b\n", ":2:1: unknown key `resluts`; did you mean `results`?"),
            ("clock:\n  max_skew: 5s\n", ":2:3: clock: unknown key `max_skew`; did you mean `maxSkew`?"),
            ("\nmaxSkew: 5s\n", ":2:1: unknown key `maxSkew`; it belongs under `clock:`"),
            ("git:\n  branch: a\n", ":2:3: git: unknown key `branch`; it belongs at the top level"),
            ("failOn: warning\n", ":1:9: failOn: unknown value `warning`; did you mean `warn`?"),
            ("output: xml\n", ":1:9: output: unknown value `xml`; use one of table, json"),
            ("clock:\n  quick: true\n  maxSkew: 10\n", ":3:12: clock.maxSkew: \"10\" is not a duration"),
            ("cluster: a\ncluster: b\n", ":1:1: duplicate field `cluster`"),
            ("cluster: a\n---\ncluster: b\n", ": it holds more than one YAML document"),
            (
                "waivers:\n- code: clock.node-skwe\n",
                ":2:9: waivers[0].code: there is no finding code \"clock.node-skwe\"; did you mean clock.node-skew?",
            ),
            (
                "waivers:\n- {code: clock.*, subject: a, reason: b}\n",
                ":2:3: waivers[0]: missing field `expires`",
            ),
            ("waivers:\n- expires: 31.1.2027\n", ":2:12: waivers[0].expires: \"31.1.2027\" is not a date"),
            ("clock: [\n", ":1:8: clock: invalid type"),
        ] {
            let message = parse(yaml).unwrap_err();
            assert!(message.starts_with(expected), "{message}");
        }
    }

    #[test]
    fn empty_files_sections_and_documents_are_fine() {
        for yaml in ["", "# nothing\n", "---\n", "clock:\ngit:\n", "---\ncluster: a\n---\n"] {
            parse(yaml).unwrap();
        }
    }

    #[test]
    fn the_default_file_holds_the_defaults() {
        let options = |settings: Settings| {
            let shared = settings.shared();
            let network =
                keelwatch_network::Options { seed: 0, ..settings.network.options(&shared).unwrap() };
            let judging = (settings.policy(jiff::Timestamp::UNIX_EPOCH), settings.prune.retention());
            let audits = (settings.clock.options(&shared), settings.certs.options(&shared));
            format!("{audits:?} {network:?} {} {judging:?}", settings.agents.port())
        };
        assert_eq!(options(parse(&default_file()).unwrap()), options(Settings::default()));
    }

    #[test]
    fn the_default_file_names_every_key() {
        let schema = schemars::schema_for!(Settings).to_value();
        let sections = schema["$defs"].as_object().unwrap().values().chain([&schema]);
        for key in
            sections.filter_map(|section| section["properties"].as_object()).flat_map(|keys| keys.keys())
        {
            assert!(
                default_file()
                    .lines()
                    .any(|line| line.trim_start_matches([' ', '#', '-']).starts_with(&format!("{key}:"))),
                "{key}"
            );
        }
    }
}
