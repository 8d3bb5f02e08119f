//! The API calls that keelwatch makes. What differs between the forges is in `dialects`.

use keelwatch_http::{Answer, Error, Http, Repeat};
use keelwatch_results::text::clipped;
use reqwest::{Method, header::HeaderValue};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use url::Url;

use crate::{Repo, dialects::Dialect, repo::encoded};

const MAX_PAGES: usize = 500;
const MAX_STATUS_CHARS: usize = 140;

pub struct Forge {
    pub(crate) http: Http,
    repo: Repo,
    auth: (&'static str, HeaderValue),
}

#[derive(Debug, Clone, Deserialize)]
pub(crate) struct Comment {
    pub id: u64,
    pub body: Option<String>,
    /// `None` once the account is deleted.
    #[serde(alias = "author")]
    pub user: Option<User>,
}

#[derive(Debug, Clone, Deserialize)]
pub(crate) struct User {
    login: Option<String>,
    username: Option<String>,
}

#[derive(Debug)]
pub struct Pull {
    pub number: u64,
    pub body: String,
    pub url: String,
}

pub struct Project {
    pub web_url: String,
}

pub struct CommitStatus<'a> {
    pub name: &'a str,
    pub passes: bool,
    pub description: &'a str,
    pub url: Option<&'a str>,
    pub pipeline: Option<&'a Pipeline>,
}

/// The GitLab pipeline that a status belongs to. For a fork's merge request, it runs in the fork.
#[derive(Debug, Clone, PartialEq)]
pub struct Pipeline {
    pub id: u64,
    pub project: String,
}

impl User {
    /// An app is `name[bot]` in some answers and `name` in others.
    pub fn is(&self, name: &str) -> bool {
        let own = self.login.as_deref().or(self.username.as_deref()).unwrap_or_default();
        own.eq_ignore_ascii_case(name)
            || own.strip_suffix("[bot]").is_some_and(|app| app.eq_ignore_ascii_case(name))
    }
}

impl Forge {
    pub fn new(http: Http, repo: Repo, token: &SecretString) -> Result<Self, Error> {
        let (header, scheme) = repo.kind.dialect().authorization();
        let mut value = HeaderValue::from_str(&format!("{scheme}{}", token.expose_secret()))
            .map_err(|_| Error::Setting("the forge token contains an invalid character".to_owned()))?;
        value.set_sensitive(true);
        Ok(Self { http, repo, auth: (header, value) })
    }

    pub fn repo(&self) -> &Repo {
        &self.repo
    }

    /// The name under which the token writes.
    pub async fn own_name(&self) -> Result<String, Error> {
        let name = match self.call::<User>(Method::GET, &format!("{}/user", self.repo.api), None).await {
            // The token of an app, such as GitHub Actions, does not belong to a user. Only GraphQL returns
            // its name.
            Err(error)
                if error.is_status(403)
                    && let Some(url) = self.dialect().graphql_url(&self.repo.api) =>
            {
                let answer = self
                    .send(Method::POST, &url, Some(json!({"query": "{viewer{login}}"})), Repeat::Safe)
                    .await?;
                parse::<Value>(&answer)?["data"]["viewer"]["login"].as_str().map(str::to_owned)
            }
            other => other.map(|user| user.login.or(user.username))?,
        };
        name.ok_or_else(|| {
            Error::Unexpected("the forge did not return the name of the token's user".to_owned())
        })
    }

    pub(crate) async fn comments(&self, pull: u64) -> Result<Vec<Comment>, Error> {
        self.list(&format!("{}?{}", self.comments_url(pull), self.dialect().comments_query())).await
    }

    pub(crate) async fn create_comment(&self, pull: u64, body: &str) -> Result<(), Error> {
        self.send(Method::POST, &self.comments_url(pull), Some(json!({"body": body})), Repeat::Unsafe)
            .await
            .map(drop)
    }

    pub(crate) async fn edit_comment(&self, pull: u64, id: u64, body: &str) -> Result<(), Error> {
        self.send(
            self.dialect().edit_method(),
            &self.comment_url(pull, id),
            Some(json!({"body": body})),
            Repeat::Safe,
        )
        .await
        .map(drop)
    }

    pub(crate) async fn delete_comment(&self, pull: u64, id: u64) -> Result<(), Error> {
        match self.send(Method::DELETE, &self.comment_url(pull, id), None, Repeat::Safe).await {
            Err(error) if error.is_status(404) => Ok(()),
            other => other.map(drop),
        }
    }

    pub async fn head_of(&self, pull: u64) -> Result<String, Error> {
        let pull: Value = self.call(Method::GET, &format!("{}/{pull}", self.pulls_url()), None).await?;
        text(self.dialect().head_of(&pull), "the head of the pull request")
    }

    pub async fn set_status(&self, commit: &str, status: &CommitStatus<'_>) -> Result<(), Error> {
        let mut body = self.dialect().status(status);
        body["description"] = clipped(status.description, MAX_STATUS_CHARS).into();
        if let Some(url) = status.url {
            body["target_url"] = url.into();
        }
        let name = status.pipeline.map_or(&self.repo.name, |pipeline| &pipeline.project).clone();
        let url = Repo { name, ..self.repo.clone() }.url(&format!("/statuses/{}", encoded(commit)));
        // GitLab returns 409 when two statuses are set at once.
        self.retry_on_status(409, || self.send(Method::POST, &url, Some(body.clone()), Repeat::Safe))
            .await
            .map(drop)
    }

    pub async fn project(&self) -> Result<Project, Error> {
        let project: Value = self.call(Method::GET, &self.repo.url(""), None).await?;
        Ok(Project { web_url: text(self.dialect().page_of(&project), "the repo's page")? })
    }

    /// Finds the open pull request from this branch of the repo itself.
    pub async fn find_pull(&self, branch: &str) -> Result<Option<Pull>, Error> {
        let query = self.dialect().open_pulls_query(&self.repo.name, branch);
        let is_ours = |pull: &&Value| self.dialect().is_from_own_branch(pull, branch);
        // For a moment after the first push, Gitea treats the repo as empty and returns 404 for its pull
        // requests.
        let url = format!("{}?{query}", self.pulls_url());
        let pulls: Vec<Value> = self.retry_on_status(404, || self.list(&url)).await?;
        pulls.iter().find(is_ours).map(|pull| self.pull_in(pull)).transpose()
    }

    /// If an earlier try or another run has already opened the pull request, its title and body are updated.
    pub async fn open_pull(&self, branch: &str, base: &str, title: &str, body: &str) -> Result<Pull, Error> {
        let request = self.dialect().new_pull(branch, base, title, body);
        let mut failures = 0;
        loop {
            let error = match self.call(Method::POST, &self.pulls_url(), Some(request.clone())).await {
                Ok(pull) => return self.pull_in(&pull),
                Err(error) => error,
            };
            if let Some(pull) = self.find_pull(branch).await? {
                return self.edit_pull(&pull, title, body).await.map(|()| pull);
            }
            failures += 1;
            // A forge may learn of a branch a moment after it was pushed.
            let is_retryable = error.is_transient() || error.is_status(404) || error.is_status(422);
            if !is_retryable || !self.http.back_off(failures).await {
                return Err(error);
            }
        }
    }

    pub async fn edit_pull(&self, pull: &Pull, title: &str, body: &str) -> Result<(), Error> {
        self.change_pull(pull, self.dialect().edited_pull(title, body)).await
    }

    pub async fn close_pull(&self, pull: &Pull, body: &str) -> Result<(), Error> {
        self.change_pull(pull, self.dialect().closed_pull(body)).await
    }

    async fn change_pull(&self, pull: &Pull, change: Value) -> Result<(), Error> {
        self.send(
            self.dialect().edit_method(),
            &format!("{}/{}", self.pulls_url(), pull.number),
            Some(change),
            Repeat::Safe,
        )
        .await
        .map(drop)
    }

    async fn retry_on_status<T, F: Future<Output = Result<T, Error>>>(
        &self,
        status: u16,
        call: impl Fn() -> F,
    ) -> Result<T, Error> {
        let mut tries = 0;
        loop {
            tries += 1;
            match call().await {
                Err(error) if error.is_status(status) && self.http.back_off(tries).await => {}
                other => return other,
            }
        }
    }

    fn pull_in(&self, pull: &Value) -> Result<Pull, Error> {
        self.dialect().read_pull(pull).ok_or_else(|| missing("the pull request's number"))
    }

    fn dialect(&self) -> &'static dyn Dialect {
        self.repo.kind.dialect()
    }

    fn pulls_url(&self) -> String {
        self.repo.url(self.dialect().pulls_path())
    }

    fn comments_url(&self, pull: u64) -> String {
        self.repo.url(&self.dialect().comments_path(pull))
    }

    fn comment_url(&self, pull: u64, id: u64) -> String {
        self.repo.url(&self.dialect().comment_path(pull, id))
    }

    /// Continues only while the server names a next page, because Gitea returns the same comments for every
    /// page number.
    async fn list<T: DeserializeOwned>(&self, first: &str) -> Result<Vec<T>, Error> {
        let mut items = Vec::new();
        let mut url = first.to_owned();
        for _ in 0..MAX_PAGES {
            let answer = self.send(Method::GET, &url, None, Repeat::Safe).await?;
            items.extend(parse::<Vec<T>>(&answer)?);
            let Some(next) = next_page(first, &answer) else { return Ok(items) };
            url = next;
        }
        Err(Error::Unexpected(format!("the forge's list has more than {MAX_PAGES} pages")))
    }

    pub(crate) async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        url: &str,
        body: Option<Value>,
    ) -> Result<T, Error> {
        let repeat = if method == Method::POST { Repeat::Unsafe } else { Repeat::Safe };
        parse(&self.send(method, url, body, repeat).await?)
    }

    pub(crate) async fn send(
        &self,
        method: Method,
        url: &str,
        body: Option<Value>,
        repeat: Repeat,
    ) -> Result<Answer, Error> {
        let url = Url::parse(url).map_err(|error| Error::Setting(error.to_string()))?;
        let request = self
            .http
            .request(method, url)
            .header(self.auth.0, self.auth.1.clone())
            .header("accept", "application/json");
        self.http.send(body.iter().fold(request, |request, body| request.json(body)), repeat).await
    }
}

/// Only the link's query is used. Its host may be one that we cannot reach, or must not give the token to.
fn next_page(first: &str, answer: &Answer) -> Option<String> {
    let links = answer.headers.get_all("link").iter().filter_map(|links| links.to_str().ok());
    let mut links = links.flat_map(|links| links.split('<')).filter_map(|link| link.split_once('>'));
    let linked = links
        .find(|(_, about)| about.replace('"', "").contains("rel=next"))
        .and_then(|(url, _)| url.split_once('?'));
    match (linked, answer.header("x-next-page").and_then(|page| page.parse::<u32>().ok())) {
        (Some((_, query)), _) => Some(format!("{}?{query}", first.split('?').next()?)),
        (None, page) => page.map(|page| format!("{first}&page={page}")),
    }
}

pub(crate) fn parse<T: DeserializeOwned>(answer: &Answer) -> Result<T, Error> {
    serde_json::from_slice(&answer.body).map_err(|error| {
        Error::Unexpected(format!(
            "the response is not from this forge's API ({error}): check --forge and --api-url"
        ))
    })
}

fn text(value: Option<&str>, what: &str) -> Result<String, Error> {
    value.map(str::to_owned).ok_or_else(|| missing(what))
}

fn missing(what: &str) -> Error {
    Error::Unexpected(format!("the forge's answer lacks {what}"))
}
