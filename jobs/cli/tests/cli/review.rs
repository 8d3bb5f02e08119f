//! `keelwatch review`. The repo is on a real Gitea; the pull requests are there, or on mocks of the other forges.

use std::cell::Cell;

use keelwatch_testkit::{
    browser::Browser,
    forge::{Dialect, Fault, MockForge, TOKEN, refusal},
    gitea::{Gitea, USER},
    process::wait_for,
};
use serde_json::{Value, json};

use crate::{
    made_up::{REPO, SKEW, clock, sweep},
    support::{Finish, Ran, User},
};

const BRANCH: &str = "keelwatch-review/prod";

struct Team {
    user: User,
    gitea: Gitea,
    url: String,
    minutes_ago: Cell<i64>,
}

impl Team {
    fn new() -> Self {
        let gitea = Gitea::start("127.0.0.1", None);
        Self { user: User::new(), url: gitea.create_repo("results"), gitea, minutes_ago: 50.into() }
    }

    fn audit(&self, findings: &[&str]) {
        let minutes_ago = self.minutes_ago.replace(self.minutes_ago.get() - 1);
        self.user.store(&[clock(minutes_ago, findings), sweep(minutes_ago, 3, &[], &[])]);
        self.git("push", "main");
    }

    fn git(&self, verb: &str, rest: &str) -> String {
        self.user.git(
            REPO,
            &format!(
                "{verb} {} {rest}",
                self.url.replace("://", &format!("://{USER}:{}@", self.gitea.token))
            ),
        )
    }

    fn keelwatch(&self, arguments: &str, forge_token: &str) -> Ran {
        let mut command = self.user.keelwatch(&format!("{arguments} --results {}", self.url));
        command.env("KEELWATCH_GIT_TOKEN", &self.gitea.token).env("KEELWATCH_FORGE_TOKEN", forge_token).ran()
    }

    /// Every pull request, newest first, after a review that has only the Git token.
    fn review(&self) -> Vec<Value> {
        self.keelwatch("review --forge gitea", "").exits(0);
        serde_json::from_value(self.gitea.api("GET", "repos/ops/results/pulls?state=all", None)).unwrap()
    }
}

/// Opens the pull request and its report as a reader would, and counts the charts that the browser could draw.
pub fn charts_drawn(gitea: &Gitea, pull: &Value) -> [u64; 2] {
    gitea.api("PATCH", "repos/ops/results", Some(json!({"private": false})));
    let browser = Browser::start(gitea.url.split([':', '/']).nth(3).unwrap());
    browser.open(pull["html_url"].as_str().unwrap());
    let report = browser
        .evaluate("[...document.querySelectorAll('.markup a')].find(a => a.text == 'Full report').href");
    [pull["html_url"].as_str().unwrap(), report.as_str().unwrap()].map(|page| {
        browser.open(page);
        let images = "[...document.querySelectorAll('.markup img')]";
        let loaded =
            format!("{images}.map(image => (image.loading = 'eager', image)).every(image => image.complete)");
        wait_for("the charts to load", 60, || (browser.evaluate(&loaded) == true).then_some(()));
        assert_eq!(
            browser.evaluate(&format!(
                "{images}.filter(image => image.naturalWidth < 100).map(image => image.src)"
            )),
            json!([])
        );
        browser.evaluate(&format!("{images}.length")).as_u64().unwrap()
    })
}

#[test]
#[ignore = "needs Gitea and Chromium"]
fn a_lasting_finding_opens_a_pull_request_that_closes_itself_or_is_accepted_by_merging() {
    let team = Team::new();
    team.audit(&["info clock.step auditor"]);
    team.audit(&[SKEW, "info clock.step auditor"]);
    assert_eq!(team.review().len(), 0);
    team.audit(&[SKEW]);
    let [opened] = team.review().try_into().unwrap();
    assert_eq!((&opened["title"], &opened["head"]["ref"]), (&json!("prod: 1 new finding"), &json!(BRANCH)));
    assert_eq!(charts_drawn(&team.gitea, &opened), [5, 5]);

    let essence = |pulls: Vec<Value>| {
        Vec::from_iter(pulls.iter().map(|pull| json!([pull["state"], pull["body"], pull["head"]["sha"]])))
    };
    for findings in [&[SKEW][..], &[]] {
        team.audit(findings);
        assert_eq!(essence(team.review()), essence(vec![opened.clone()]));
    }
    team.audit(&[]);
    assert_eq!(team.review()[0]["state"], "closed");
    assert_eq!(team.git("ls-remote", BRANCH), "");

    for findings in [&[SKEW][..], &[SKEW, "warn clock.step node/w2"], &[SKEW, "warn clock.step node/w2"]] {
        team.audit(findings);
        team.review();
    }
    let pulls = team.review();
    assert_eq!((pulls.len(), &pulls[0]["title"]), (2, &json!("prod: 2 new findings")));
    team.keelwatch("report --fail-on new", "").exits(1);
    wait_for("Gitea to allow the merge", 60, || {
        team.gitea.try_request("POST", "repos/ops/results/pulls/2/merge", Some(json!({"Do": "squash"})))
    });
    team.keelwatch("report --fail-on new", "").exits(0);
    assert!(team.review().iter().all(|pull| pull["state"] == "closed"));
    assert!(team.keelwatch("diff HEAD~3 main", "").exits(0).stdout.contains("node/w2"));

    team.git("pull", "main");
    (0..2).for_each(|_| team.audit(&[SKEW]));
    assert_eq!(team.review()[0]["title"], "prod: 1 resolved or less severe finding");
}

#[test]
#[ignore = "needs Gitea"]
fn github_and_gitlab_get_one_pull_request_with_pinned_charts_and_never_the_git_token() {
    let team = Team::new();
    for dialect in [Dialect::GitHub, Dialect::GitLab] {
        let forge = MockForge::start(dialect);
        let flags =
            format!("review --forge {} --api-url {} --confirm-runs 1", dialect.name(), forge.server.url);
        let review = || {
            team.keelwatch(&flags, TOKEN).exits(0);
            forge.writes().len()
        };
        team.audit(&[SKEW]);
        team.keelwatch(&flags, "").exits(2).says("KEELWATCH_FORGE_TOKEN");
        forge.state().faults.push(Fault { method: "POST", reply: refusal(502, ""), takes_effect: true });
        assert_eq!((review(), review(), forge.state().pulls.len()), (2, 0, 1));

        let commit = team.git("ls-remote", BRANCH)[..40].to_owned();
        let chart = dialect.pick(
            format!(
                "(https://forge.example/ops/results/blob/{commit}/prod/report/clock-offsets.svg?raw=true)"
            ),
            format!("(https://forge.example/ops/results/-/raw/{commit}/prod/report/clock-offsets.svg)"),
        );
        assert!(
            forge.state().pulls[0][dialect.pick("body", "description")].as_str().unwrap().contains(&chart)
        );
        team.audit(&[]);
        team.user.commit("prod/mesh/latest.json", "{");
        team.git("push", "main");
        team.keelwatch(&flags, TOKEN).exits(2).says("stays open");
        team.user.git(REPO, "revert --no-edit HEAD");
        team.git("push", "main");
        assert_eq!((review(), review()), (1, 0));
        assert_eq!(forge.state().pulls[0]["state"], "closed");
    }
}

#[test]
fn a_review_needs_a_forge_unless_it_is_a_dry_run() {
    let user = User::new();
    user.store(&[clock(2, &[SKEW]), clock(1, &[SKEW])]);
    user.run("review").exits(2).says("URL on its forge");
    assert!(user.run("review --dry-run").exits(0).stdout.contains("#### New (1)"));
    assert_eq!(user.run("review --dry-run --confirm-runs 3").exits(0).stdout, "Nothing is up for review.\n");
}
