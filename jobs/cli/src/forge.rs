//! Finding the forge: from the settings, then from the CI's variables or the results repo's URL.

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, Result};
use keelwatch_forge::{Forge, ForgeType, Pipeline, Repo};
use keelwatch_http::Http;
use keelwatch_input::files::{read_secret, read_text, variable};
use keelwatch_store::Location;
use secrecy::SecretString;
use url::Url;

use crate::{
    github_app::App,
    settings::{ForgeKind, Settings, span_or},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

/// What the surroundings suggest.
#[derive(Debug, Default, PartialEq)]
pub struct Hints {
    kind: Option<ForgeType>,
    api_url: Option<String>,
    repo: Option<String>,
    pub pull: Option<u64>,
    pub commit: Option<String>,
    pub pipeline: Option<Pipeline>,
    /// The branch that the pull request would be merged into.
    pub base_branch: Option<String>,
    /// The forge gives such a pull request's pipeline a read-only token, or none.
    pub is_from_outside: bool,
    /// The CI does not say which server has the repo.
    hides_server: bool,
    /// The web page of the repo that is checked out, or of a fork on the same server.
    origin: Option<Url>,
}

impl Hints {
    pub fn from_ci() -> Self {
        // In a pull request, GITHUB_SHA is a merge commit on which no status would be seen.
        let event = variable("GITHUB_EVENT_PATH").and_then(|file| read_text(file.as_ref()).ok());
        Self::from_variables(
            variable,
            &event.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default(),
        )
    }

    /// The remote `origin` tells which server the repo is on, where the CI does not.
    pub async fn with_origin(self) -> Self {
        if self.api_url.is_some() || self.origin.is_some() {
            return self;
        }
        let origin = keelwatch_pipelines::git::origin(".".as_ref()).await;
        Self { origin: origin.as_deref().and_then(web_page), ..self }
    }

    fn from_variables(get: impl Fn(&str) -> Option<String>, event: &serde_json::Value) -> Self {
        let number = |name| get(name)?.parse().ok();
        if get("GITLAB_CI").or(get("CI_MERGE_REQUEST_IID")).is_some() {
            Self {
                kind: Some(ForgeType::GitLab),
                api_url: get("CI_API_V4_URL"),
                repo: get("CI_MERGE_REQUEST_PROJECT_PATH")
                    .or(get("CI_PROJECT_PATH"))
                    .or(get("CI_PROJECT_ID")),
                pull: number("CI_MERGE_REQUEST_IID"),
                // In a merged-results pipeline, a status on the source branch's commit would start another pipeline.
                commit: get("CI_MERGE_REQUEST_SOURCE_BRANCH_SHA")
                    .filter(|_| get("CI_PIPELINE_ID").is_none())
                    .or(get("CI_COMMIT_SHA")),
                pipeline: number("CI_PIPELINE_ID")
                    .zip(get("CI_PROJECT_PATH").or(get("CI_PROJECT_ID")))
                    .map(|(id, project)| Pipeline { id, project }),
                base_branch: get("CI_MERGE_REQUEST_TARGET_BRANCH_NAME"),
                is_from_outside: get("CI_MERGE_REQUEST_SOURCE_PROJECT_ID")
                    != get("CI_MERGE_REQUEST_PROJECT_ID"),
                ..Self::default()
            }
        } else if let Some(repo) = get("GITHUB_REPOSITORY") {
            let in_ref = || get("GITHUB_REF")?.strip_prefix("refs/pull/")?.split('/').next()?.parse().ok();
            let repo_of = |side: &str| &event["pull_request"][side]["repo"]["id"];
            Self {
                kind: Some(if get("GITEA_ACTIONS").is_some() { ForgeType::Gitea } else { ForgeType::GitHub }),
                api_url: get("GITHUB_API_URL"),
                repo: Some(repo),
                pull: event["pull_request"]["number"].as_u64().or_else(in_ref),
                commit: event["pull_request"]["head"]["sha"].as_str().map(str::to_owned),
                base_branch: get("GITHUB_BASE_REF"),
                is_from_outside: repo_of("head") != repo_of("base")
                    || get("GITHUB_ACTOR").is_some_and(|actor| actor == "dependabot[bot]"),
                ..Self::default()
            }
        } else {
            // Cloud Build, whose triggers give a number only for GitHub's pull requests.
            let pull = number("_PR_NUMBER");
            Self {
                kind: pull.map(|_| ForgeType::GitHub),
                repo: get("REPO_FULL_NAME"),
                pull,
                commit: get("COMMIT_SHA"),
                base_branch: get("_BASE_BRANCH"),
                hides_server: pull.is_some(),
                origin: get("_HEAD_REPO_URL").as_deref().and_then(web_page),
                ..Self::default()
            }
        }
    }

    pub fn from_page(page: &Url, settings: &Settings) -> Self {
        let kind = settings.forge.kind.map(ForgeType::from).or(page.host_str().and_then(ForgeType::of_host));
        let path = page.path().trim_start_matches('/');
        // Gitea may be served below a path. GitLab's paths are longer for its subgroups.
        let (prefix, repo) = match path.rmatch_indices('/').nth(1).filter(|_| kind != Some(ForgeType::GitLab))
        {
            Some((at, _)) => (format!("/{}", &path[..at]), &path[at + 1..]),
            None => (String::new(), path),
        };
        let api_url =
            kind.map(|kind| kind.api_of(&format!("{}{prefix}", page.origin().ascii_serialization())));
        Self { kind, api_url, repo: Some(repo.to_owned()), ..Self::default() }
    }

    pub fn repo(&self, settings: &Settings) -> Result<Repo> {
        let given = &settings.forge;
        let kind = given
            .kind
            .map(ForgeType::from)
            .or(self.kind)
            .context("name the forge with --forge github, gitlab or gitea")?;
        // The token of one forge must not go to another because the job happens to run there.
        let hinted = self.api_url.as_deref().filter(|_| self.kind == Some(kind));
        let name =
            given.repo.as_deref().or(self.repo.as_deref()).context("name the repo with --repo OWNER/NAME")?;
        let is_its_origin =
            |page: &&Url| self.hides_server || page.path().trim_matches('/').eq_ignore_ascii_case(name);
        let of_origin = self
            .origin
            .as_ref()
            .filter(is_its_origin)
            .map(|page| kind.api_of(&page.origin().ascii_serialization()));
        let api = given
            .api_url
            .as_deref()
            .or(hinted)
            .or(of_origin.as_deref())
            .or(kind.public_api().filter(|_| !self.hides_server))
            .context("give the forge's address with --api-url")?;
        Ok(Repo::new(kind, api, name)?)
    }
}

fn web_page(git_url: &str) -> Option<Url> {
    git_url.parse::<Location>().ok()?.web_url()
}

pub fn has_credentials(settings: &Settings) -> bool {
    settings.forge.token_file.is_some()
        || variable("KEELWATCH_FORGE_TOKEN").is_some()
        || App::of(settings).is_ok_and(|app| app.is_some())
}

pub async fn connect(repo: Repo, settings: &Settings, fallback_token: Option<SecretString>) -> Result<Forge> {
    let given = read_secret(settings.forge.token_file.as_deref(), "KEELWATCH_FORGE_TOKEN")?;
    let token = match given {
        None if let (Some(app), ForgeType::GitHub) = (App::of(settings)?, repo.kind()) => {
            app.sign_in(&repo).await?.token
        }
        given => given
            .or(fallback_token)
            .context("give the forge's token in KEELWATCH_FORGE_TOKEN or --forge-token-file")?,
    };
    Ok(Forge::new(http(settings, span_or(settings.forge.timeout, DEFAULT_TIMEOUT), None)?, repo, &token)?)
}

/// Webhooks trust the same private CA as the forge does.
pub fn http(settings: &Settings, timeout: Duration, known_host: Option<(&str, &[IpAddr])>) -> Result<Http> {
    match settings.forge.ca_file.as_ref().or(settings.git.ca_file.as_ref()) {
        Some(file) => Http::with_known_host(Some(&read_text(file)?), timeout, known_host)
            .with_context(|| file.display().to_string()),
        None => Ok(Http::with_known_host(None, timeout, known_host)?),
    }
}

impl From<ForgeKind> for ForgeType {
    fn from(kind: ForgeKind) -> Self {
        match kind {
            ForgeKind::Github => Self::GitHub,
            ForgeKind::Gitlab => Self::GitLab,
            ForgeKind::Gitea => Self::Gitea,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_ci_gives_its_repo_pull_request_and_commit() {
        let event = json!({"pull_request": {"head": {"sha": "head"}}});
        for (variables, kind, api) in [
            (
                "REPO_FULL_NAME=a/b _PR_NUMBER=7 COMMIT_SHA=head _HEAD_REPO_URL=https://github.com/fork/b",
                ForgeType::GitHub,
                "https://api.github.com",
            ),
            (
                "REPO_FULL_NAME=a/b _PR_NUMBER=7 COMMIT_SHA=head _HEAD_REPO_URL=https://ghe.example/a/b",
                ForgeType::GitHub,
                "https://ghe.example/api/v3",
            ),
            (
                "GITHUB_REPOSITORY=a/b GITHUB_REF=refs/pull/7/merge GITHUB_SHA=merge GITHUB_API_URL=https://ghe.example/api/v3",
                ForgeType::GitHub,
                "https://ghe.example/api/v3",
            ),
            (
                "GITLAB_CI=true CI_API_V4_URL=https://gl.example/api/v4 CI_PROJECT_PATH=fork/b CI_MERGE_REQUEST_PROJECT_PATH=a/b CI_MERGE_REQUEST_IID=7 CI_COMMIT_SHA=head",
                ForgeType::GitLab,
                "https://gl.example",
            ),
        ] {
            let get = |name: &str| {
                variables
                    .split(' ')
                    .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
            };
            let hints = Hints::from_variables(get, &event);
            assert_eq!(hints.repo(&Settings::default()).unwrap(), Repo::new(kind, api, "a/b").unwrap());
            assert_eq!((hints.pull, hints.commit.as_deref()), (Some(7), Some("head")));
        }
    }

    #[test]
    fn the_results_url_gives_the_forge_for_a_review() {
        for (page, given, kind, api, name) in [
            ("https://github.com/a/b", None, ForgeType::GitHub, "https://api.github.com", "a/b"),
            ("https://gitlab.com/a/b/c", None, ForgeType::GitLab, "https://gitlab.com", "a/b/c"),
            (
                "https://ghe.example/a/b",
                Some(ForgeKind::Github),
                ForgeType::GitHub,
                "https://ghe.example/api/v3",
                "a/b",
            ),
            (
                "http://git.example:3000/tea/a/b",
                Some(ForgeKind::Gitea),
                ForgeType::Gitea,
                "http://git.example:3000/tea",
                "a/b",
            ),
        ] {
            let page = page.parse().unwrap();
            let mut settings = Settings::default();
            settings.forge.kind = given;
            let repo = Hints::from_page(&page, &settings).repo(&settings).unwrap();
            assert_eq!(repo, Repo::new(kind, api, name).unwrap());
            assert!(
                repo.is_served_with(&page)
                    && !repo.is_served_with(&"https://other.example/a/b".parse().unwrap())
            );
        }
    }
}
