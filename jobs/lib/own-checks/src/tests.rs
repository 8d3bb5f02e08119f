use super::*;

fn findings(text: &str) -> Result<String> {
    let run = read(text, &Name::resembling("own"), Name::resembling("c"), Timestamp::UNIX_EPOCH, 0)?;
    let lines = run.findings.iter().map(|it| format!("{} {} {}", it.severity.as_str(), it.code, it.subject));
    Ok(Vec::from_iter(lines).join(", "))
}

#[test]
fn each_format_gives_its_findings_and_a_check_that_did_not_finish_never_passes() {
    const INCOMPLETE: &str = "unknown own.incomplete check";
    let sarif = |result: &str| {
        let rules = r#"[{"id": "R1", "defaultConfiguration": {"level": "error"}}]"#;
        format!(r#"{{"runs": [{{"tool": {{"driver": {{"rules": {rules}}}}}, "results": [{result}]}}]}}"#)
    };
    let linkerd = |success: bool, result: &str| {
        let check = format!(r#"{{"description": "issuer is valid\n\t* 3 days", "result": "{result}"}}"#);
        format!(
            r#"{{"success": {success}, "categories": [{{"categoryName": "identity", "checks": [{check}]}}]}}"#
        )
    };
    for (text, expected) in [
        (r#"{"findings": []}"#, ""),
        (r#"{"findings": [], "measured": []}"#, INCOMPLETE),
        (
            r#"{"findings": [{"code": "own.old", "severity": "warn", "subject": "db/a"}]}"#,
            "warn own.old db/a",
        ),
        (r#"{"findings": [], "skipped": [{"what": "a", "why": "b"}]}"#, INCOMPLETE),
        (r#"<testsuite name="s"><testcase name="a"/></testsuite>"#, ""),
        (
            r#"<testsuite name="s"><testcase name="a" status="failed"/></testsuite>"#,
            "fail own.failed test/s/a",
        ),
        (
            r#"<testsuite name="s"><testcase name="a"><error/></testcase></testsuite>"#,
            "fail own.failed test/s/a",
        ),
        (
            r#"<testsuite name="s"><testcase name="a"><flakyFailure/></testcase></testsuite>"#,
            "warn own.flaky test/s/a",
        ),
        (r#"<testsuite name="s" errors="1"><testcase name="a"/></testsuite>"#, "fail own.failed suite/s"),
        (r#"<testsuite><testcase name="a"><skipped/></testcase></testsuite>"#, INCOMPLETE),
        ("<testsuites/>", INCOMPLETE),
        (&sarif(""), ""),
        (&sarif(r#"{"ruleIndex": 0}"#), "fail own.R1 cluster"),
        (
            &sarif(
                r#"{"ruleId": "R2", "locations": [{"physicalLocation": {"artifactLocation": {"uri": "a"}}}]}"#,
            ),
            "warn own.R2 file/a",
        ),
        (
            &sarif(
                r#"{"ruleId": "R1", "kind": "pass"}, {"ruleId": "R1", "suppressions": [{"kind": "inSource"}]}"#,
            ),
            "",
        ),
        (&sarif(r#"{"ruleId": "R1", "suppressions": [{"status": "rejected"}]}"#), "fail own.R1 cluster"),
        (r#"{"runs": []}"#, INCOMPLETE),
        (r#"{"runs": [{"results": null}]}"#, INCOMPLETE),
        (r#"{"runs": [{"results": [], "invocations": [{"executionSuccessful": false}]}]}"#, INCOMPLETE),
        (
            r#"{"runs": [{"results": [], "invocations": [{"toolExecutionNotifications": [{"level": "error"}]}]}]}"#,
            INCOMPLETE,
        ),
        (&sarif(r#"{"ruleId": "R1", "kind": "review"}"#), "unknown own.R1 cluster"),
        (r#"<testsuite name="s"><testcase name="a" status="notrun"/></testsuite>"#, INCOMPLETE),
        (r#"<testsuite name="s"><testcase name="a"/><error/></testsuite>"#, "fail own.failed suite/s"),
        (&linkerd(true, "warning"), "warn own.identity check/issuer is valid"),
        (&linkerd(true, "retrying"), "unknown own.identity check/issuer is valid"),
        (&linkerd(true, "success"), ""),
        (&(linkerd(true, "success") + &linkerd(false, "error")), "fail own.identity check/issuer is valid"),
        (&linkerd(false, "success"), "fail own.failed check"),
        (r#"{"success": true, "categories": null}"#, INCOMPLETE),
    ] {
        assert_eq!(findings(text).unwrap(), expected, "{text}");
    }
}

#[test]
fn a_file_that_is_cut_off_or_misspelt_is_refused() {
    for (text, expected) in [
        ("", "it is empty"),
        (r#"{"findings": ["#, "neither JSON nor XML"),
        ("<testsuite><testcase/>", "never closed"),
        ("<html/>", "no <testsuites>"),
        ("{}", "no `findings`"),
        (r#"{"findings": [{"code": "a", "severity": "error", "subject": "b"}]}"#, "unknown variant `error`"),
        (r#"{"runs": [{"results": [{"level": "ERROR"}]}]}"#, "results[0].level is \"ERROR\""),
        (r#"{"findings": []} {"findings": []}"#, "more than one"),
    ] {
        let error = findings(text).unwrap_err().to_string();
        assert!(error.contains(expected), "{text}: {error}");
    }
}
