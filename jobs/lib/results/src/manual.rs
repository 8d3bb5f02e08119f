//! docs/findings.md, built in so that a binary or a report can explain a code with no network.

const FINDINGS: &str = include_str!("../../../../docs/findings.md");

/// Every finding code with its section's Markdown.
pub fn sections() -> impl Iterator<Item = (&'static str, &'static str)> {
    FINDINGS.split("\n### ").skip(1).filter_map(|section| {
        let (code, rest) = section.split_once('\n')?;
        let body = rest.split("\n## ").next()?;
        Some((code.trim(), body.trim()))
    })
}

/// The first part of each code, with repeats.
pub fn jobs() -> impl Iterator<Item = &'static str> {
    sections().filter_map(|(code, _)| code.split('.').next())
}

pub fn section(code: &str) -> Option<&'static str> {
    sections().find(|(heading, _)| *heading == code).map(|(_, body)| body)
}

/// The bold line that opens a code's section, which states the problem, and the rest of the section.
pub fn title_and_body(code: &str) -> Option<(&'static str, &'static str)> {
    let (title, body) = section(code)?.strip_prefix("**")?.split_once("**")?;
    Some((title, body.trim()))
}

/// A code that only a newer keelwatch knows is its own title.
pub fn title(code: &str) -> &str {
    title_and_body(code).map_or(code, |(title, _)| title)
}

/// `pattern` may hold the wildcards `*` and `?`.
pub fn codes_matching(pattern: &str) -> impl Iterator<Item = &'static str> + use<> {
    let pattern = wildmatch::WildMatch::new(pattern);
    sections().map(|(code, _)| code).filter(move |code| pattern.matches(code))
}

/// The anchor that GitHub and GitLab give to a code's heading.
pub fn anchor(code: &str) -> String {
    code.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '-').collect()
}

pub fn link(code: &str) -> String {
    format!("docs/findings.md#{}", anchor(code))
}

#[test]
fn every_code_has_a_short_title() {
    for (code, _) in sections() {
        assert!(title_and_body(code).is_some_and(|(title, _)| title.len() <= 50), "{code}");
    }
}
