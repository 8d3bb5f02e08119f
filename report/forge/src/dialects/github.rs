use reqwest::Method;
use serde_json::{Value, json};

use super::Dialect;
use crate::{CommitStatus, Pull, repo::encoded};

const PUBLIC_API: &str = "https://api.github.com";

pub struct GitHub;

impl Dialect for GitHub {
    fn api_of(&self, origin: &str) -> String {
        match origin.strip_prefix("https://") {
            Some("github.com") => PUBLIC_API.to_owned(),
            Some(host) if host.ends_with(".ghe.com") => format!("https://api.{host}"),
            _ => format!("{origin}/api/v3"),
        }
    }

    fn public_api(&self) -> Option<&'static str> {
        Some(PUBLIC_API)
    }

    fn api_suffix(&self) -> &'static str {
        ""
    }

    fn is_repo_name(&self, name: &str) -> bool {
        name.split('/').count() == 2
    }

    fn repo_path(&self, name: &str) -> String {
        format!("/repos/{}", Vec::from_iter(name.split('/').map(encoded)).join("/"))
    }

    fn authorization(&self) -> (&'static str, &'static str) {
        ("authorization", "Bearer ")
    }

    fn graphql_url(&self, api: &str) -> Option<String> {
        Some(format!("{}/graphql", api.strip_suffix("/v3").unwrap_or(api)))
    }

    fn edit_method(&self) -> Method {
        Method::PATCH
    }

    fn comments_path(&self, pull: u64) -> String {
        format!("/issues/{pull}/comments")
    }

    fn comments_query(&self) -> &'static str {
        "per_page=100"
    }

    fn comment_path(&self, _pull: u64, id: u64) -> String {
        format!("/issues/comments/{id}")
    }

    fn status(&self, status: &CommitStatus) -> Value {
        json!({"state": if status.passes { "success" } else { "failure" }, "context": status.name})
    }

    fn pulls_path(&self) -> &'static str {
        "/pulls"
    }

    fn open_pulls_query(&self, repo: &str, branch: &str) -> String {
        let owner = repo.split('/').next().unwrap_or_default();
        format!("state=open&head={}", encoded(&format!("{owner}:{branch}")))
    }

    fn is_from_own_branch(&self, pull: &Value, branch: &str) -> bool {
        pull["head"]["ref"] == branch && pull["head"]["repo"]["id"] == pull["base"]["repo"]["id"]
    }

    fn new_pull(&self, branch: &str, base: &str, title: &str, body: &str) -> Value {
        json!({"head": branch, "base": base, "title": title, "body": body})
    }

    fn edited_pull(&self, title: &str, body: &str) -> Value {
        json!({"title": title, "body": body})
    }

    fn closed_pull(&self, body: &str) -> Value {
        json!({"state": "closed", "body": body})
    }

    fn read_pull(&self, pull: &Value) -> Option<Pull> {
        Some(Pull {
            number: pull["number"].as_u64()?,
            body: pull["body"].as_str().unwrap_or_default().to_owned(),
            url: self.page_of(pull).unwrap_or_default().to_owned(),
        })
    }

    fn head_of<'a>(&self, pull: &'a Value) -> Option<&'a str> {
        pull["head"]["sha"].as_str()
    }

    fn page_of<'a>(&self, object: &'a Value) -> Option<&'a str> {
        object["html_url"].as_str()
    }

    fn image_url(&self, web_url: &str, commit: &str, path: &str) -> String {
        format!("{}?raw=true", self.page_url(web_url, commit, path))
    }

    fn page_url(&self, web_url: &str, commit: &str, path: &str) -> String {
        format!("{web_url}/blob/{commit}/{path}")
    }
}
