//! JUnit XML. Each test case is a subject.

use anyhow::{Result, ensure};
use keelwatch_results::{Severity, Skipped};
use roxmltree::{Document, Node};

use crate::Checked;

pub fn read(text: &str) -> Result<Checked> {
    let document = Document::parse(text.trim_start())?;
    let root = document.root_element();
    ensure!(
        root.has_tag_name("testsuites") || root.has_tag_name("testsuite"),
        "it is XML, but has no <testsuites> or <testsuite> at the top"
    );
    let mut checked = Checked { checks: Some(0), ..Checked::default() };
    for case in root.descendants().filter(|node| node.has_tag_name("testcase")) {
        let class = case.attribute("classname").or(case.parent().and_then(|suite| suite.attribute("name")));
        let parts = [class, case.attribute("name")].into_iter().flatten().filter(|part| !part.is_empty());
        let name = Vec::from_iter(parts).join("/");
        let child = |tag| case.children().find(|node| node.has_tag_name(tag));
        let status = case.attribute("status").unwrap_or_default();
        if let Some(problem) =
            child("failure").or(child("error")).or(["failed", "error"].contains(&status).then_some(case))
        {
            let subject = checked.ran("test", &name);
            checked.add("failed", Severity::Fail, &subject, explanation(problem));
        } else if child("skipped").is_some() || ["notrun", "disabled", "skipped"].contains(&status) {
            checked.skipped.push(Skipped::one("test", format!("test/{name}"), "skipped"));
        } else if let Some(problem) = child("flakyFailure").or(child("flakyError")) {
            let subject = checked.ran("test", &name);
            checked.add("flaky", Severity::Warn, &subject, explanation(problem));
        } else {
            checked.ran("test", &name);
        }
    }
    // A suite that crashed counts an error that none of its test cases has.
    for suite in root.descendants().filter(|node| node.tag_name().name().starts_with("testsuite")) {
        let is_a_problem = |node: &Node| node.has_tag_name("failure") || node.has_tag_name("error");
        let counts_one = ["failures", "errors"]
            .iter()
            .any(|key| suite.attribute(*key).is_some_and(|it| !["", "0"].contains(&it)));
        if suite.children().any(|node| is_a_problem(&node))
            || counts_one && !suite.descendants().any(|node| is_a_problem(&node))
        {
            let subject = format!("suite/{}", suite.attribute("name").unwrap_or_default());
            checked.add("failed", Severity::Fail, &subject, "The suite failed outside its test cases");
        }
    }
    checked.measured.push("suite/*".to_owned());
    Ok(checked)
}

fn explanation<'a>(problem: Node<'a, '_>) -> &'a str {
    problem
        .attribute("message")
        .filter(|text| !text.trim().is_empty())
        .or(problem.text())
        .unwrap_or("It failed")
}
