//! The parts of GitHub's and GitLab's REST APIs that keelwatch uses, for the repo `ops/results`.

use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, json};

use crate::web::{Asked, Reply, WebServer};

pub const TOKEN: &str = "mock-forge-token";
pub const HEAD: &str = "0123abcd";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Dialect {
    /// With an app's token, as in GitHub Actions, which may not ask for `/user`.
    GitHub,
    GitLab,
}

pub struct MockForge {
    pub server: WebServer,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    pub comments: Vec<Value>,
    pub pulls: Vec<Value>,
    /// Each answers the next request with its method, once.
    pub faults: Vec<Fault>,
    last_id: u64,
}

pub struct Fault {
    pub method: &'static str,
    pub reply: Reply,
    /// The request is carried out, and only its answer is lost.
    pub takes_effect: bool,
}

impl Dialect {
    pub fn name(self) -> &'static str {
        self.pick("github", "gitlab")
    }

    pub fn own_user(self) -> &'static str {
        self.pick("github-actions[bot]", "project_1_bot")
    }

    pub fn pick<T>(self, github: T, gitlab: T) -> T {
        if self == Self::GitHub { github } else { gitlab }
    }
}

impl MockForge {
    pub fn start(dialect: Dialect) -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let shared = Arc::clone(&state);
        let server = WebServer::start(move |asked| {
            let mut state = shared.lock().unwrap();
            let fault = state
                .faults
                .iter()
                .position(|fault| fault.method == asked.method && asked.path != "/graphql");
            match fault.map(|at| state.faults.remove(at)) {
                None => state.answer(dialect, asked),
                Some(fault) => {
                    fault.takes_effect.then(|| state.answer(dialect, asked));
                    fault.reply
                }
            }
        });
        Self { server, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The requests since the last look that could change something.
    pub fn writes(&self) -> Vec<Asked> {
        self.server
            .take()
            .into_iter()
            .filter(|asked| asked.method != "GET" && asked.path != "/graphql")
            .collect()
    }
}

impl State {
    pub fn add_comment(&mut self, dialect: Dialect, author: &str, body: &str) -> Value {
        self.last_id += 1;
        let (user, name) = dialect.pick(("user", "login"), ("author", "username"));
        let comment = json!({"id": self.last_id, "body": body, user: {name: author}});
        self.comments.push(comment.clone());
        comment
    }

    fn answer(&mut self, dialect: Dialect, asked: &Asked) -> Reply {
        let (header, expected) =
            dialect.pick(("authorization", format!("Bearer {TOKEN}")), ("private-token", TOKEN.to_owned()));
        if asked.headers.get(header).is_none_or(|given| *given != expected) {
            return refusal(401, "Bad credentials");
        }
        if asked.body["body"]
            .as_str()
            .is_some_and(|body| body.chars().count() > dialect.pick(65_536, 1_000_000))
        {
            return refusal(422, "Body is too long");
        }
        let repo = dialect.pick("/repos/ops/results", "/api/v4/projects/ops%2Fresults");
        match (dialect, asked.path.as_str(), asked.path.strip_prefix(repo)) {
            (Dialect::GitHub, "/user", _) => refusal(403, "Resource not accessible by integration"),
            (Dialect::GitHub, "/graphql", _) => {
                Reply::new(200, json!({"data": {"viewer": {"login": dialect.own_user()}}}))
            }
            (Dialect::GitLab, "/api/v4/user", _) => {
                Reply::new(200, json!({"id": 9, "username": dialect.own_user()}))
            }
            (Dialect::GitLab, path, None)
                if path.starts_with("/api/v4/projects/fork%2Fresults/statuses/") =>
            {
                self.answer_in_repo(dialect, asked, &["statuses", ""])
            }
            (_, _, Some("")) => Reply::new(
                200,
                json!({dialect.pick("html_url", "web_url"): "https://forge.example/ops/results"}),
            ),
            (_, _, Some(rest)) => {
                self.answer_in_repo(dialect, asked, &Vec::from_iter(rest.split('/').skip(1)))
            }
            _ => refusal(404, "Not Found"),
        }
    }

    fn answer_in_repo(&mut self, dialect: Dialect, asked: &Asked, path: &[&str]) -> Reply {
        use Dialect::*;
        match (dialect, asked.method.as_str(), path) {
            (GitHub, "GET", ["issues", "7", "comments"]) => page(dialect, asked, self.comments.clone()),
            (GitLab, "GET", ["merge_requests", "7", "notes"]) => {
                let newest_first = self.comments.iter().rev().cloned().collect();
                page(
                    dialect,
                    asked,
                    if asked.parameter("sort") == Some("asc") { self.comments.clone() } else { newest_first },
                )
            }
            (GitHub, "POST", ["issues", "7", "comments"])
            | (GitLab, "POST", ["merge_requests", "7", "notes"]) => Reply::new(
                201,
                self.add_comment(dialect, dialect.own_user(), asked.body["body"].as_str().unwrap()),
            ),
            (GitHub, "PATCH" | "DELETE", ["issues", "comments", id])
            | (GitLab, "PUT" | "DELETE", ["merge_requests", "7", "notes", id]) => {
                let Some(at) =
                    self.comments.iter().position(|comment| comment["id"].as_u64() == id.parse().ok())
                else {
                    return refusal(404, "Not Found");
                };
                self.comments[at]["body"] = asked.body["body"].clone();
                Reply::new(
                    200,
                    if asked.method == "DELETE" {
                        self.comments.remove(at)
                    } else {
                        self.comments[at].clone()
                    },
                )
            }
            (_, "POST", ["statuses", _]) => match asked.body["state"].as_str() {
                Some(state) if ["success", dialect.pick("failure", "failed")].contains(&state) => {
                    Reply::new(201, json!({}))
                }
                _ => refusal(dialect.pick(422, 400), "state does not have a valid value"),
            },
            (GitHub, "GET", ["pulls", "7"]) => Reply::new(200, json!({"head": {"sha": HEAD}})),
            (GitLab, "GET", ["merge_requests", "7"]) => Reply::new(200, json!({"sha": HEAD})),
            (GitHub, _, ["pulls", rest @ ..]) | (GitLab, _, ["merge_requests", rest @ ..]) => {
                self.answer_pulls(dialect, asked, rest)
            }
            _ => refusal(404, "Not Found"),
        }
    }

    fn answer_pulls(&mut self, dialect: Dialect, asked: &Asked, path: &[&str]) -> Reply {
        let open = dialect.pick("open", "opened");
        let given = &asked.body;
        match (asked.method.as_str(), path) {
            ("GET", []) => {
                let wanted =
                    self.pulls.iter().filter(|pull| pull["state"].as_str() == asked.parameter("state"));
                page(dialect, asked, wanted.cloned().collect())
            }
            ("POST", []) if self.pulls.iter().any(|pull| pull["state"] == open) => {
                refusal(dialect.pick(422, 409), "It already exists")
            }
            ("POST", []) => {
                let number = self.pulls.len() + 1;
                self.pulls.push(dialect.pick(
                    json!({"number": number, "state": open, "title": given["title"], "body": given["body"],
                        "head": {"ref": given["head"], "repo": {"id": 1}}, "base": {"ref": given["base"], "repo": {"id": 1}}}),
                    json!({"id": 900 + number, "iid": number, "state": open, "title": given["title"], "description": given["description"],
                        "source_branch": given["source_branch"], "source_project_id": 1, "target_project_id": 1}),
                ));
                Reply::new(201, self.pulls[number - 1].clone())
            }
            (method, [number]) if method == dialect.pick("PATCH", "PUT") => {
                let pull = &mut self.pulls[number.parse::<usize>().unwrap() - 1];
                for key in ["title", dialect.pick("body", "description")]
                    .into_iter()
                    .filter(|key| given.get(key).is_some())
                {
                    pull[key] = given[key].clone();
                }
                if dialect.pick(given["state"] == "closed", given["state_event"] == "close") {
                    pull["state"] = "closed".into();
                }
                Reply::new(200, pull.clone())
            }
            _ => refusal(404, "Not Found"),
        }
    }
}

/// The link names a host that does not exist, as a forge behind a proxy may.
fn page(dialect: Dialect, asked: &Asked, items: Vec<Value>) -> Reply {
    let number = |name, default: usize| asked.parameter(name).map_or(default, |text| text.parse().unwrap());
    let page = number("page", 1);
    let size = number("per_page", dialect.pick(30, 20)).min(100);
    let reply = Reply::new(200, items.chunks(size).nth(page - 1).unwrap_or_default().into());
    let others = Vec::from_iter(asked.query.split('&').filter(|pair| !pair.starts_with("page="))).join("&");
    let link = |page: usize, relation: &str| {
        format!("<http://forge.invalid{}?{others}&page={page}>; rel=\"{relation}\"", asked.path)
    };
    match page * size < items.len() {
        true => reply.with("link", format!("{}, {}", link(1, "first"), link(page + 1, "next"))),
        false => reply.with("link", link(1, "first")),
    }
}

pub fn refusal(status: u16, message: &str) -> Reply {
    Reply::new(status, json!({"message": message}))
}
