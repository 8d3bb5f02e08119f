//! Gitea's API follows GitHub's. The methods that come first here are where it does not.

use reqwest::Method;
use serde_json::Value;

use super::{Dialect, github::GitHub};
use crate::{CommitStatus, Pull};

pub struct Gitea;

macro_rules! as_on_github {
    ($(fn $name:ident $(<$life:lifetime>)? ($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {
        $(fn $name $(<$life>)? (&self, $($argument: $kind),*) -> $result { GitHub.$name($($argument),*) })*
    };
}

impl Dialect for Gitea {
    fn public_api(&self) -> Option<&'static str> {
        None
    }

    fn api_suffix(&self) -> &'static str {
        "/api/v1"
    }

    fn authorization(&self) -> (&'static str, &'static str) {
        ("authorization", "token ")
    }

    /// It cannot filter by branch.
    fn open_pulls_query(&self, _repo: &str, _branch: &str) -> String {
        "state=open&limit=50".to_owned()
    }

    fn image_url(&self, web_url: &str, commit: &str, path: &str) -> String {
        format!("{web_url}/raw/commit/{commit}/{path}")
    }

    fn page_url(&self, web_url: &str, commit: &str, path: &str) -> String {
        format!("{web_url}/src/commit/{commit}/{path}")
    }

    as_on_github! {
        fn is_repo_name(name: &str) -> bool;
        fn repo_path(name: &str) -> String;
        fn edit_method() -> Method;
        fn comments_path(pull: u64) -> String;
        fn comments_query() -> &'static str;
        fn comment_path(pull: u64, id: u64) -> String;
        fn status(status: &CommitStatus) -> Value;
        fn pulls_path() -> &'static str;
        fn is_from_own_branch(pull: &Value, branch: &str) -> bool;
        fn new_pull(branch: &str, base: &str, title: &str, body: &str) -> Value;
        fn edited_pull(title: &str, body: &str) -> Value;
        fn closed_pull(body: &str) -> Value;
        fn read_pull(pull: &Value) -> Option<Pull>;
        fn head_of<'a>(pull: &'a Value) -> Option<&'a str>;
        fn page_of<'a>(object: &'a Value) -> Option<&'a str>;
    }
}
