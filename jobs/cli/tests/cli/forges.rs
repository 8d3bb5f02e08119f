//! Where each forge's CI and its permissions differ from the plain case.

use std::process::Command;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use keelwatch_testkit::{
    fake::Scenario,
    forge::{Dialect, Fault, MockForge, TOKEN, refusal},
    gitea::Gitea,
    openssl::OpenSsl,
    web::{Reply, WebServer},
};
use serde_json::{Value, json};

use crate::{
    made_up::{SKEW, clock},
    support::{Finish, User},
    user_repo::{BADLY_MESHED, PLAIN, REPO, cron_job},
};

fn with_a_bad_change() -> User {
    let user = User::new();
    user.start_repo(&[("a.yaml", &cron_job("a", PLAIN))]);
    user.edit("a.yaml", &cron_job("a", BADLY_MESHED));
    user
}

#[test]
fn on_gitlab_the_status_goes_to_the_pipelines_own_commit_and_project() {
    let user = with_a_bad_change();
    let forge = MockForge::start(Dialect::GitLab);
    let variables = "GITLAB_CI=true CI_MERGE_REQUEST_IID=7 CI_MERGE_REQUEST_PROJECT_PATH=ops/results CI_PROJECT_PATH=fork/results \
        CI_PIPELINE_ID=42 CI_COMMIT_SHA=merged CI_MERGE_REQUEST_SOURCE_BRANCH_SHA=source CI_MERGE_REQUEST_TARGET_BRANCH_NAME=main";
    let mut check = user.in_repo("check");
    check.envs(variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()));
    check
        .env("CI_API_V4_URL", &forge.server.url)
        .env("KEELWATCH_FORGE_TOKEN", TOKEN)
        .ran()
        .exits(1)
        .says("is posted");
    let status = forge.writes().pop().unwrap();
    assert_eq!(status.path, "/api/v4/projects/fork%2Fresults/statuses/merged");
    assert_eq!([&status.body["pipeline_id"], &status.body["state"]], [&json!(42), &json!("failed")]);
}

#[test]
fn a_forks_read_only_token_leaves_the_verdict_in_the_summary_and_the_exit_code() {
    let user = with_a_bad_change();
    user.save("repo/failing.txt", &[clock(1, &[SKEW])]);
    for (command, head_repo, code) in
        [("check", 2, 1), ("comment --from failing.txt --status", 2, 1), ("check", 1, 2)]
    {
        let forge = MockForge::start(Dialect::GitHub);
        let reply = refusal(403, "Resource not accessible by integration");
        forge.state().faults = vec![Fault { method: "POST", reply, takes_effect: false }];
        let pull = json!({"number": 7, "head": {"repo": {"id": head_repo}}, "base": {"repo": {"id": 1}}});
        user.write("event.json", json!({"pull_request": pull}).to_string());
        user.write("summary.md", "");
        let mut run = user.in_repo(command);
        run.envs([
            ("GITHUB_REPOSITORY", "ops/results"),
            ("GITHUB_API_URL", &forge.server.url),
            ("KEELWATCH_FORGE_TOKEN", TOKEN),
        ]);
        run.env("GITHUB_EVENT_PATH", user.path("event.json"))
            .env("GITHUB_STEP_SUMMARY", user.path("summary.md"));
        run.ran().exits(code);
        assert!(user.read("summary.md").contains(": fail"), "{command}");
    }
}

#[test]
fn on_cloud_build_the_token_goes_only_to_the_repos_own_server() {
    let user = with_a_bad_change();
    let check = || {
        let variables =
            [("REPO_FULL_NAME", "ops/config"), ("_PR_NUMBER", "7"), ("KEELWATCH_FORGE_TOKEN", TOKEN)];
        user.in_repo("check").envs(variables).ran().exits(2)
    };
    check().says("--api-url");
    let enterprise = WebServer::start(|_| refusal(401, "Bad credentials"));
    user.git(REPO, &format!("remote add origin {}/ops/config.git", enterprise.url));
    check().says("Bad credentials");
    assert_eq!(enterprise.take()[0].path, "/api/v3/user");
}

/// GitHub's side of an App's sign-in. It gives `token`, which has `seconds` to live, and OpenSSL checks the JWT.
fn app_api(openssl: &OpenSsl, token: String, seconds: i64) -> WebServer {
    let folder = openssl.path("");
    WebServer::start(move |asked| {
        let jwt = asked.headers["authorization"].to_str().unwrap().trim_start_matches("Bearer ");
        let Some((signed, signature)) = jwt.rsplit_once('.') else {
            return refusal(418, jwt.replace(&token, "the App's token").as_str());
        };
        std::fs::write(folder.join("signed"), signed).unwrap();
        std::fs::write(folder.join("signature"), URL_SAFE_NO_PAD.decode(signature).unwrap()).unwrap();
        let verify = "dgst -sha256 -prverify app.pem -signature signature signed".split(' ');
        let is_signed =
            Command::new("openssl").current_dir(&folder).args(verify).output().unwrap().status.success();
        let claims: Value =
            serde_json::from_slice(&URL_SAFE_NO_PAD.decode(signed.split_once('.').unwrap().1).unwrap())
                .unwrap();
        let now = jiff::Timestamp::now();
        let is_current = claims["iat"].as_i64() <= Some(now.as_second())
            && (1..600).contains(&(claims["exp"].as_i64().unwrap() - now.as_second()));
        match asked.path.as_str() {
            _ if !is_signed || !is_current || claims["iss"] != "123" => {
                refusal(401, "A JSON web token could not be decoded")
            }
            "/repos/ops/results/installation" => Reply::new(200, json!({"id": 5})),
            "/app/installations/5/access_tokens" if asked.body["repositories"] == json!(["results"]) => {
                Reply::new(
                    201,
                    json!({"token": token, "expires_at": now + jiff::SignedDuration::from_secs(seconds)}),
                )
            }
            _ => refusal(404, "Not Found"),
        }
    })
}

#[test]
#[ignore = "needs Gitea"]
fn a_github_app_signs_in_for_git_and_the_api_and_a_protected_branch_is_named() {
    let cluster = Scenario { lease_seconds: 40, ..Scenario::with_offsets(&[0]) }.start();
    let user = User::of(&cluster);
    let gitea = Gitea::start("127.0.0.1", None);
    let url = gitea.create_repo("results");
    let openssl = OpenSsl::new();
    openssl.run("genrsa -traditional -out app.pem 2048");
    user.write("app.pem", openssl.text("app.pem").replace('\n', "\r\n"));
    let audit = format!("audit clock --quick --results {url} --config config.yaml");
    // Gitea stands in for GitHub's Git server, so the App's token is Gitea's.
    let sign_ins = [3_600, 60].map(|seconds| {
        let api = app_api(&openssl, gitea.token.clone(), seconds);
        user.write("config.yaml", format!("githubApp: {{id: 123, keyFile: app.pem, apiUrl: '{}'}}", api.url));
        user.run(&audit).exits(0).never_shows(&gitea.token);
        api.take().len() / 2
    });
    assert!(sign_ins[0] == 1 && sign_ins[1] > 1, "only a token near its end is renewed: {sign_ins:?}");
    assert_eq!(user.stored_runs(gitea.repo_path("results"), "main").len(), 2);

    let api = app_api(&openssl, gitea.token.clone(), 3_600);
    user.save("run.json", &[clock(1, &[])]);
    let comment = format!(
        "comment --from run.json --baseline run.json --forge github --api-url {} --pr 7 --config config.yaml",
        api.url
    );
    user.run(&format!("{comment} --repo ops/results")).exits(2).says("418: the App's");
    user.run(&format!("{comment} --repo ops/other")).exits(2).says("not installed on ops/other");

    gitea.api("POST", "repos/ops/results/branch_protections", Some(json!({"rule_name": "main"})));
    user.keelwatch(&audit)
        .env("KEELWATCH_GIT_TOKEN", &gitea.token)
        .ran()
        .exits(2)
        .says("the branch main is protected");
}
