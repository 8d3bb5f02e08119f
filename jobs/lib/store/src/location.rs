//! Where the repo is, as `--results` gives it.

use std::{fmt, path::PathBuf, str::FromStr};

use percent_encoding::percent_decode_str;
use secrecy::SecretString;
use url::Url;

use crate::Error;

#[derive(Debug, Clone)]
pub enum Location {
    Path(PathBuf),
    Remote(RemoteUrl),
}

/// A URL that is safe to print, and the login that was taken out of it.
#[derive(Debug, Clone)]
pub struct RemoteUrl {
    pub(crate) url: String,
    pub(crate) login: Option<(SecretString, SecretString)>,
}

impl FromStr for Location {
    type Err = Error;

    /// Errors never quote the text, which may hold a token.
    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        if text.contains("://") {
            return from_url(Url::parse(text).map_err(|error| Error::BadLocation(error.to_string()))?);
        }
        match text.split_once(':') {
            _ if text.is_empty() => Err(Error::BadLocation("it is empty".to_owned())),
            Some((_, path)) if path.split('/').next().is_some_and(|part| part.contains('@')) => {
                Err(Error::BadLocation("a URL with a password must start with https://".to_owned()))
            }
            // Git's own rule for `host:path`: a colon with no slash before it.
            Some((host, _)) if !host.contains('/') => {
                Ok(Self::Remote(RemoteUrl { url: text.to_owned(), login: None }))
            }
            _ => Ok(Self::Path(text.into())),
        }
    }
}

fn from_url(mut url: Url) -> Result<Location, Error> {
    let bad = |problem: &str| Error::BadLocation(problem.to_owned());
    if url.query().is_some() || url.fragment().is_some() {
        return Err(bad("a Git URL has no '?' or '#' part; percent-encode them in a password"));
    }
    let decoded = |part: &str| SecretString::from(percent_decode_str(part).decode_utf8_lossy().into_owned());
    let mut login = None;
    match url.scheme() {
        "file" => {
            return url
                .to_file_path()
                .map(Location::Path)
                .map_err(|()| bad("file:// needs an absolute path"));
        }
        "http" | "https" if !url.username().is_empty() || url.password().is_some() => {
            // The user name is dropped too: forges accept a token in its place.
            login = Some((decoded(url.username()), decoded(url.password().unwrap_or_default())));
            url.set_username("").map_err(|()| bad("it has no host"))?;
        }
        "http" | "https" | "ssh" | "git" => {}
        _ => return Err(bad("use a path, or an https, http, ssh, git or file URL")),
    }
    url.set_password(None).map_err(|()| bad("it has no host"))?;
    Ok(Location::Remote(RemoteUrl { url: url.into(), login }))
}

impl Location {
    /// Derives the repo's web page from its Git URL. An SSH URL does not have the web server's port, so the
    /// default is assumed.
    pub fn web_url(&self) -> Option<Url> {
        let Self::Remote(RemoteUrl { url, .. }) = self else { return None };
        let git = Url::parse(&if url.contains("://") {
            url.clone()
        } else {
            format!("ssh://{}", url.replacen(':', "/", 1))
        })
        .ok()?;
        let path = git.path().trim_matches('/');
        let origin = match git.scheme() {
            "http" | "https" => git.origin().ascii_serialization(),
            _ => format!("https://{}", git.host_str()?),
        };
        Url::parse(&format!("{origin}/{}", path.strip_suffix(".git").unwrap_or(path))).ok()
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(f),
            Self::Remote(remote) => f.write_str(&remote.url),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_and_remotes_are_told_apart_as_git_does() {
        for (text, remote) in [
            ("results", false),
            ("./a:b", false),
            ("file:///srv/results.git", false),
            ("git@forge.example:ops/results.git", true),
            ("ssh://git@forge.example:2222/ops/results.git", true),
            ("https://forge.example/ops/results.git", true),
        ] {
            assert_eq!(matches!(text.parse().unwrap(), Location::Remote(_)), remote, "{text}");
        }
    }

    #[test]
    fn a_git_url_leads_to_the_repos_page() {
        for git in [
            "git@forge.example:a/b.git",
            "ssh://git@forge.example:2222/a/b",
            "https://u:p@forge.example/a/b.git/",
        ] {
            assert_eq!(
                git.parse::<Location>().unwrap().web_url().unwrap().as_str(),
                "https://forge.example/a/b"
            );
        }
    }

    #[test]
    fn a_credential_in_a_url_is_never_printed() {
        for text in [
            "https://bot:s3cret@forge.example/r.git",
            "https://s3cret@forge.example/r.git",
            "ssh://git:s3cret@forge.example/r.git",
            "https://bot:s3cret@forge.example:port/r.git",
            "https://forge.example/r.git?token=s3cret",
            "ftp://bot:s3cret@forge.example/r.git",
            "bot:s3cret@forge.example/r.git",
        ] {
            let shown = match text.parse::<Location>() {
                Ok(location) => format!("{location} {location:?}"),
                Err(error) => error.to_string(),
            };
            assert!(!shown.contains("s3cret"), "{shown}");
        }
    }
}
