//! What differs between the forges: paths, field names and the ways to sign in. It does no I/O.

mod gitea;
mod github;
mod gitlab;

use reqwest::Method;
use serde_json::Value;

use crate::{CommitStatus, ForgeType, Pull};

/// A path is relative to the repo's URL in the API, and starts with a slash.
pub(crate) trait Dialect {
    /// The API of the server whose web pages are at this origin.
    fn api_of(&self, origin: &str) -> String {
        origin.to_owned()
    }
    fn public_api(&self) -> Option<&'static str>;
    /// What the user may leave off the end of the API's address.
    fn api_suffix(&self) -> &'static str;
    fn is_repo_name(&self, name: &str) -> bool;
    /// Relative to the API's address.
    fn repo_path(&self, name: &str) -> String;

    /// The header that carries the token, and the text before the token.
    fn authorization(&self) -> (&'static str, &'static str);
    /// Where a token that belongs to no user can learn its name.
    fn graphql_url(&self, _api: &str) -> Option<String> {
        None
    }
    fn edit_method(&self) -> Method;

    fn comments_path(&self, pull: u64) -> String;
    /// The oldest must come first, so that a new comment does not shift the pages.
    fn comments_query(&self) -> &'static str;
    fn comment_path(&self, pull: u64, id: u64) -> String;
    fn status(&self, status: &CommitStatus) -> Value;

    fn pulls_path(&self) -> &'static str;
    fn open_pulls_query(&self, repo: &str, branch: &str) -> String;
    /// Forks do not count, because anyone can use that branch name in one.
    fn is_from_own_branch(&self, pull: &Value, branch: &str) -> bool;
    fn new_pull(&self, branch: &str, base: &str, title: &str, body: &str) -> Value;
    fn edited_pull(&self, title: &str, body: &str) -> Value;
    fn closed_pull(&self, body: &str) -> Value;
    fn read_pull(&self, pull: &Value) -> Option<Pull>;
    fn head_of<'a>(&self, pull: &'a Value) -> Option<&'a str>;
    /// Of a repo or a pull request.
    fn page_of<'a>(&self, object: &'a Value) -> Option<&'a str>;

    fn image_url(&self, web_url: &str, commit: &str, path: &str) -> String;
    fn page_url(&self, web_url: &str, commit: &str, path: &str) -> String;
}

impl ForgeType {
    pub(crate) fn dialect(self) -> &'static dyn Dialect {
        match self {
            Self::GitHub => &github::GitHub,
            Self::GitLab => &gitlab::GitLab,
            Self::Gitea => &gitea::Gitea,
        }
    }
}
