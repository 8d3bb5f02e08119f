//! `keelwatch results add`: another program's findings get history, waivers, comments and alerts.

use keelwatch_testkit::web::{Reply, WebServer};
use serde_json::json;

use crate::support::User;

#[test]
fn an_own_finding_is_announced_waived_and_resolved_only_by_a_check_that_ran() {
    let user = User::new();
    let chat = WebServer::start(|_| Reply::new(200, json!({})));
    let add = |content: &str| {
        user.write("found", format!("\u{feff}{content}\r\n"));
        user.run(&format!("results add found --job backups --cluster prod -o json --notify-url {}", chat.url))
    };
    let finding =
        json!({"code": "too-old", "severity": "fail", "subject": "db/<orders>", "message": "9 days"});
    assert_eq!(
        add(&json!({"findings": [finding]}).to_string()).exits(0).findings(),
        ["fail backups.too-old db/<orders>"]
    );
    assert!(chat.take()[0].body.to_string().contains("backups.too-old"));
    user.run("comment --dry-run --fail-on fail").exits(1).prints("backups.too-old");
    user.run("report --fail-on fail").exits(1);
    let page = user.read("keelwatch-report/clusters/prod/index.html");
    assert!(page.contains("&lt;orders&gt;") && !page.contains("<orders>"));
    user.write(
        "config.yaml",
        "waivers: [{code: backups.too-*, subject: db/*, reason: Moving, expires: 2999-01-01}]",
    );
    user.run("report --fail-on unknown --config config.yaml").exits(0);

    assert_eq!(
        add(r#"{"runs": [{"results": null}]}"#).exits(0).findings(),
        ["unknown backups.incomplete check"]
    );
    user.run("report --fail-on unknown").exits(1).prints("backups.too-old");
    add("").exits(2).says("cannot read found: it is empty");
    add(r#"{"findings": []}"#).exits(0);
    user.run("report --fail-on unknown").exits(0);
    assert_eq!(chat.take().len(), 1);
    user.run("results add found --job clock --cluster prod").exits(2).says("one of keelwatch's own jobs");
}
