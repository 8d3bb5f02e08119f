use reqwest::Method;
use serde_json::{Value, json};

use super::Dialect;
use crate::{CommitStatus, Pull, repo::encoded};

pub struct GitLab;

impl Dialect for GitLab {
    fn public_api(&self) -> Option<&'static str> {
        Some("https://gitlab.com")
    }

    fn api_suffix(&self) -> &'static str {
        "/api/v4"
    }

    /// A path with any number of subgroups, or a project's number.
    fn is_repo_name(&self, name: &str) -> bool {
        name.contains('/') || name.parse::<u64>().is_ok()
    }

    fn repo_path(&self, name: &str) -> String {
        format!("/projects/{}", encoded(name))
    }

    fn authorization(&self) -> (&'static str, &'static str) {
        ("private-token", "")
    }

    fn edit_method(&self) -> Method {
        Method::PUT
    }

    fn comments_path(&self, pull: u64) -> String {
        format!("/merge_requests/{pull}/notes")
    }

    fn comments_query(&self) -> &'static str {
        "per_page=100&sort=asc"
    }

    fn comment_path(&self, pull: u64, id: u64) -> String {
        format!("{}/{id}", self.comments_path(pull))
    }

    /// With no pipeline named, GitLab may make one for the status, which then stands for the merge request.
    fn status(&self, status: &CommitStatus) -> Value {
        let mut body =
            json!({"state": if status.passes { "success" } else { "failed" }, "name": status.name});
        if let Some(pipeline) = status.pipeline {
            body["pipeline_id"] = pipeline.id.into();
        }
        body
    }

    fn pulls_path(&self) -> &'static str {
        "/merge_requests"
    }

    fn open_pulls_query(&self, _repo: &str, branch: &str) -> String {
        format!("state=opened&source_branch={}", encoded(branch))
    }

    fn is_from_own_branch(&self, pull: &Value, branch: &str) -> bool {
        pull["source_branch"] == branch && pull["source_project_id"] == pull["target_project_id"]
    }

    fn new_pull(&self, branch: &str, base: &str, title: &str, body: &str) -> Value {
        json!({"source_branch": branch, "target_branch": base, "title": title, "description": body, "remove_source_branch": true})
    }

    fn edited_pull(&self, title: &str, body: &str) -> Value {
        json!({"title": title, "description": body})
    }

    fn closed_pull(&self, body: &str) -> Value {
        json!({"state_event": "close", "description": body})
    }

    fn read_pull(&self, pull: &Value) -> Option<Pull> {
        Some(Pull {
            number: pull["iid"].as_u64()?,
            body: pull["description"].as_str().unwrap_or_default().to_owned(),
            url: self.page_of(pull).unwrap_or_default().to_owned(),
        })
    }

    fn head_of<'a>(&self, pull: &'a Value) -> Option<&'a str> {
        pull["sha"].as_str()
    }

    fn page_of<'a>(&self, object: &'a Value) -> Option<&'a str> {
        object["web_url"].as_str()
    }

    fn image_url(&self, web_url: &str, commit: &str, path: &str) -> String {
        format!("{web_url}/-/raw/{commit}/{path}")
    }

    fn page_url(&self, web_url: &str, commit: &str, path: &str) -> String {
        format!("{web_url}/-/blob/{commit}/{path}")
    }
}
