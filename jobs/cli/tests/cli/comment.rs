//! `keelwatch comment`, on a real Gitea and on mocks of GitHub and GitLab.

use std::process::Command;

use keelwatch_testkit::{
    forge::{Dialect, Fault, HEAD, MockForge, TOKEN, refusal},
    gitea::Gitea,
};
use serde_json::{Value, json};

use crate::{
    made_up::{SKEW, clock},
    support::{Finish, User},
};

const DIALECTS: [Dialect; 2] = [Dialect::GitHub, Dialect::GitLab];

fn comment(user: &User, forge: &MockForge, dialect: Dialect, flags: &str) -> Command {
    let target =
        format!("--forge {} --api-url {} --repo ops/results --pr 7", dialect.name(), forge.server.url);
    let mut command = user.keelwatch(&format!("comment {target} {flags}"));
    command.env("KEELWATCH_FORGE_TOKEN", TOKEN);
    command
}

fn bodies(comments: &[Value]) -> Vec<String> {
    comments.iter().map(|comment| comment["body"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn one_comment_is_found_on_any_page_by_marker_and_author_and_only_moves_forward() {
    for dialect in DIALECTS {
        let user = User::new();
        let forge = MockForge::start(dialect);
        user.save("old.json", &[clock(9, &["warn clock.step auditor"])]);
        user.save("failing.json", &[clock(8, &[SKEW])]);
        user.save("same.json", &[clock(7, &[SKEW])]);
        user.save("fixed.json", &[clock(6, &[])]);
        let forged = user.run("comment --dry-run --from fixed.json").exits(0).stdout;
        forge.state().add_comment(dialect, "someone-else", &forged);
        forge.state().add_comment(dialect, dialect.own_user(), &format!("> {forged}"));
        (0..250).for_each(|_| drop(forge.state().add_comment(dialect, "someone-else", "LGTM")));

        let edit = dialect.pick("PATCH", "PUT");
        for (file, writes, shown) in [
            ("failing", &["POST"][..], "fail"),
            ("same", &[], "fail"),
            ("old", &[], "fail"),
            ("fixed", &[edit], "pass"),
        ] {
            comment(&user, &forge, dialect, &format!("--from {file}.json")).ran().exits(0).never_shows(TOKEN);
            assert_eq!(
                Vec::from_iter(forge.writes().into_iter().map(|asked| asked.method)),
                writes,
                "{file}"
            );
            let all = bodies(&forge.state().comments);
            assert!(
                all.len() == 253 && all[0] == forged && all[252].contains(&format!("`prod`: {shown}")),
                "{file}"
            );
        }
    }
}

#[test]
fn rate_limits_are_waited_out_and_a_lost_answer_posts_nothing_twice() {
    for dialect in DIALECTS {
        let user = User::new();
        let forge = MockForge::start(dialect);
        user.store(&[clock(1, &[SKEW])]);
        let limited = |status| refusal(status, "rate limit").with("retry-after", 1);
        forge.state().faults = vec![
            Fault { method: "GET", reply: limited(dialect.pick(403, 429)), takes_effect: false },
            Fault { method: "POST", reply: limited(429), takes_effect: false },
            Fault { method: "POST", reply: refusal(503, "restarting"), takes_effect: false },
            Fault { method: "POST", reply: refusal(502, "Bad Gateway"), takes_effect: true },
        ];
        comment(&user, &forge, dialect, "").ran().exits(0).says("a wait of 1 s");
        let posts = forge.writes();
        assert_eq!((posts.len(), forge.state().comments.len()), (3, 1));
        assert!((posts[1].at - posts[0].at).as_secs() >= 1);
    }
}

#[test]
fn a_refusal_or_a_wait_past_the_deadline_ends_at_once_with_its_cause() {
    let user = User::new();
    let forge = MockForge::start(Dialect::GitHub);
    user.store(&[clock(1, &[])]);
    let in_an_hour = jiff::Timestamp::now().as_second() + 3_600;
    for (reply, cause) in [
        (refusal(403, "Resource not accessible by integration"), "answered 403: Resource not accessible"),
        (
            refusal(403, "").with("x-ratelimit-remaining", 0).with("x-ratelimit-reset", in_an_hour),
            "past the deadline",
        ),
        (refusal(401, &format!("{TOKEN} is not valid")), "answered 401"),
        (refusal(301, "").with("location", &forge.server.url), "it has moved"),
    ] {
        forge.state().faults.push(Fault { method: "POST", reply, takes_effect: false });
        comment(&user, &forge, Dialect::GitHub, "").ran().exits(2).says(cause).never_shows(TOKEN);
        assert_eq!(forge.writes().len(), 1);
    }
    user.run("comment").exits(2).says("--forge");
    comment(&user, &forge, Dialect::GitHub, "")
        .env_remove("KEELWATCH_FORGE_TOKEN")
        .ran()
        .exits(2)
        .says("KEELWATCH_FORGE_TOKEN");
}

#[test]
fn racing_runs_leave_one_comment_for_each_cluster_within_the_size_limit() {
    let user = User::new();
    let forge = MockForge::start(Dialect::GitHub);
    let many: Vec<_> = (0..3_000).map(|n| format!("warn clock.step node/n{n}")).collect();
    let mut staging = clock(1, &Vec::from_iter(many.iter().map(String::as_str).chain([SKEW])));
    staging.cluster = "staging".parse().unwrap();
    user.store(&[clock(1, &[]), staging]);
    let racers: Vec<_> =
        (0..4).map(|_| comment(&user, &forge, Dialect::GitHub, "").spawn().unwrap()).collect();
    racers.into_iter().for_each(|racer| drop(racer.ran().exits(0)));

    let [prod, staging] = bodies(&forge.state().comments).try_into().unwrap();
    assert!(
        prod.contains("`prod`: pass")
            && staging.contains("`node/w1`")
            && staging.contains("findings left out")
    );
}

#[test]
fn the_flags_come_from_the_cis_variables_and_the_status_follows_fail_on() {
    for dialect in DIALECTS {
        let user = User::new();
        let forge = MockForge::start(dialect);
        user.store(&[clock(1, &[SKEW])]);
        let url = &forge.server.url;
        let variables = dialect.pick(
            format!("GITHUB_REPOSITORY=ops/results GITHUB_REF=refs/pull/7/merge GITHUB_API_URL={url}"),
            format!(
                "GITLAB_CI=true CI_PROJECT_PATH=ops/results CI_MERGE_REQUEST_IID=7 CI_API_V4_URL={url}/api/v4"
            ),
        );
        for (flags, code, state) in
            [("", 0, dialect.pick("failure", "failed")), ("--fail-on new --baseline HEAD", 0, "success")]
        {
            let mut command =
                user.keelwatch(&format!("comment --status --report-url https://reports.example/1 {flags}"));
            command
                .envs(variables.split(' ').filter_map(|pair| pair.split_once('=')))
                .env("KEELWATCH_FORGE_TOKEN", TOKEN);
            command.ran().exits(code);
            let status = forge.writes().pop().unwrap();
            assert!(status.path.ends_with(&format!("/statuses/{HEAD}")));
            let expected = json!({"state": state, dialect.pick("context", "name"): "keelwatch/prod", "description": "1 failure",
                "target_url": "https://reports.example/1"});
            assert_eq!(status.body, expected);
        }
    }
}

#[test]
#[ignore = "needs Gitea"]
fn on_gitea_three_runs_among_150_other_comments_leave_one_that_is_current_and_inert() {
    let user = User::new();
    let gitea = Gitea::start("127.0.0.1", None);
    let post = |path: &str, body| gitea.api("POST", path, Some(body));
    post("user/repos", json!({"name": "config", "auto_init": true, "default_branch": "main"}));
    post("repos/ops/config/contents/a.txt", json!({"content": "YQ==", "new_branch": "change"}));
    post("repos/ops/config/pulls", json!({"head": "change", "base": "main", "title": "A change"}));

    let hostile = "@ops #1 <img src=x> [a](http://a.example) http://b.example | **b** `\n/close\n</details>";
    for (minutes_ago, finding) in
        [(3, "warn clock.step auditor"), (2, SKEW), (1, &format!("fail clock.step node/{hostile}"))]
    {
        (0..50).for_each(|_| drop(post("repos/ops/config/issues/1/comments", json!({"body": "LGTM"}))));
        let mut run = clock(minutes_ago, &[finding]);
        run.findings[0].message = hostile.to_owned();
        run.findings[0].remedy = hostile.to_owned();
        user.store(&[run]);
        let flags =
            format!("comment --forge gitea --api-url {} --repo ops/config --pr 1 --status", gitea.url);
        user.keelwatch(&flags).env("KEELWATCH_FORGE_TOKEN", &gitea.token).ran().exits(0);
    }
    let all = bodies(gitea.api("GET", "repos/ops/config/issues/1/comments", None).as_array().unwrap());
    let ours: Vec<_> = all.iter().filter(|body| *body != "LGTM").collect();
    assert_eq!((all.len(), ours.len()), (151, 1));
    assert_eq!(ours[0].trim(), user.run("comment --dry-run").stdout.trim());
    assert_eq!(gitea.api("GET", "repos/ops/config/commits/change/status", None)["state"], "failure");

    let render = |text: &str| {
        gitea.request(
            "POST",
            "markup",
            Some(json!({"Text": text, "Mode": "comment", "Context": "/ops/config"})),
        )
    };
    let html = render(ours[0]);
    assert!(render(hostile).contains("<a ") && html.contains("<table>"));
    assert!(!["<a ", "<img", "</details>", "<strong>b"].iter().any(|tag| html.contains(tag)), "{html}");
}
