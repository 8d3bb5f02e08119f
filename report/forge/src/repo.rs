//! Which repo on which forge, and the URLs that follow from that.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use url::Url;

use keelwatch_http::Error;

const IN_A_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ForgeType {
    GitHub,
    GitLab,
    Gitea,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Repo {
    pub(crate) kind: ForgeType,
    /// The API's URL, with no final slash.
    pub(crate) api: String,
    /// `OWNER/NAME`; on GitLab also with subgroups, or a project's number.
    pub name: String,
}

impl ForgeType {
    pub fn of_host(host: &str) -> Option<Self> {
        match host {
            "github.com" | "api.github.com" => Some(Self::GitHub),
            "gitlab.com" => Some(Self::GitLab),
            _ => None,
        }
    }

    /// The API of the server whose web pages are at this origin.
    pub fn api_of(self, origin: &str) -> String {
        self.dialect().api_of(origin)
    }

    pub fn public_api(self) -> Option<&'static str> {
        self.dialect().public_api()
    }

    /// A file at a commit, as an image that works in a private repo too.
    pub fn image_url(self, web_url: &str, commit: &str, path: &str) -> String {
        self.dialect().image_url(web_url, commit, path)
    }

    pub fn page_url(self, web_url: &str, commit: &str, path: &str) -> String {
        self.dialect().page_url(web_url, commit, path)
    }
}

impl Repo {
    /// GitLab's and Gitea's `api` may be given with or without `/api/vN`.
    pub fn new(kind: ForgeType, api: &str, name: &str) -> Result<Self, Error> {
        let is_plain = |url: &Url| {
            ["http", "https"].contains(&url.scheme())
                && url.authority() == url.authority().rsplit('@').next().unwrap_or_default()
                && url.query().or(url.fragment()).is_none()
        };
        let url = Url::parse(api.trim()).ok().filter(is_plain).ok_or_else(|| {
            Error::Setting("--api-url must be an https:// URL, with no login or query in it".to_owned())
        })?;
        if !kind.dialect().is_repo_name(name) || name.split('/').any(|part| part.trim_matches('.').is_empty())
        {
            return Err(Error::Setting(format!("--repo must be OWNER/NAME, and is {name:?}")));
        }
        let suffix = kind.dialect().api_suffix();
        let given = url.as_str().trim_end_matches('/');
        Ok(Self {
            kind,
            api: format!("{}{suffix}", given.strip_suffix(suffix).unwrap_or(given)),
            name: name.to_owned(),
        })
    }

    pub fn kind(&self) -> ForgeType {
        self.kind
    }

    /// Whether the API belongs to the server of this web page, so that they can share a token.
    pub fn is_served_with(&self, page: &Url) -> bool {
        let expected = Url::parse(&self.kind.api_of(&page.origin().ascii_serialization()));
        Url::parse(&self.api)
            .is_ok_and(|api| expected.is_ok_and(|expected| api.origin() == expected.origin()))
    }

    /// `rest` is empty, or starts with a slash.
    pub(crate) fn url(&self, rest: &str) -> String {
        format!("{}{}{rest}", self.api, self.kind.dialect().repo_path(&self.name))
    }
}

pub(crate) fn encoded(segment: &str) -> String {
    utf8_percent_encode(segment, IN_A_SEGMENT).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_forge_has_its_own_form_of_a_repos_url() {
        for (kind, api, name, url) in [
            (
                ForgeType::GitHub,
                "https://ghe.example/api/v3/",
                "a/b?c",
                "https://ghe.example/api/v3/repos/a/b%3Fc",
            ),
            (
                ForgeType::GitLab,
                "https://gl.example",
                "a/b/c",
                "https://gl.example/api/v4/projects/a%2Fb%2Fc",
            ),
            (ForgeType::GitLab, "https://gl.example/api/v4", "17", "https://gl.example/api/v4/projects/17"),
            (ForgeType::Gitea, "https://git.example/tea/", "a/b", "https://git.example/tea/api/v1/repos/a/b"),
        ] {
            assert_eq!(Repo::new(kind, api, name).unwrap().url(""), url);
        }
    }

    #[test]
    fn a_name_that_leaves_the_repo_and_a_url_with_a_secret_are_refused() {
        for (api, name) in [
            ("https://a.example", "../user"),
            ("https://a.example", "a"),
            ("https://s3cret@a.example", "a/b"),
            ("a.example", "a/b"),
        ] {
            assert!(!Repo::new(ForgeType::Gitea, api, name).unwrap_err().to_string().contains("s3cret"));
        }
    }
}
