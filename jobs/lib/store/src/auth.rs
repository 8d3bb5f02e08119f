//! Authenticates to a Git server.

use std::sync::Arc;

use git2::{Cred, CredentialType, ErrorClass, ErrorCode};
use secrecy::{ExposeSecret, SecretString};

use crate::{Error, location::RemoteUrl};

/// GitHub Apps need this user name with a token. Gitea and GitLab's access tokens take any.
const TOKEN_USER: &str = "x-access-token";
const TOKEN_ADVICE: &str = "set KEELWATCH_GIT_TOKEN or --git-token-file to a token with push access";
const DEFAULT_KEYS: [&str; 3] = ["id_ed25519", "id_ecdsa", "id_rsa"];

/// With none set, the user's own Git credential helper, SSH agent and default keys are tried.
#[derive(Clone, Default)]
pub struct Credentials {
    pub user: Option<String>,
    pub token: Option<SecretString>,
    /// It is asked for each connection, if there is no `token`.
    pub token_source: Option<Arc<dyn TokenSource>>,
    pub ssh_key: Option<SecretString>,
    pub ssh_passphrase: Option<SecretString>,
}

/// Gives tokens that expire. It may block.
pub trait TokenSource: Send + Sync {
    fn token(&self) -> Result<SecretString, String>;
}

type Offer = Result<Cred, git2::Error>;

impl Credentials {
    /// libgit2 asks again after each refusal, without end, so every credential is offered once.
    pub(crate) fn offers<'a>(
        &'a self,
        remote: &'a RemoteUrl,
    ) -> impl FnMut(&str, Option<&str>, CredentialType) -> Offer + 'a {
        let mut refused = 0;
        move |_, url_user, wanted| {
            let ssh_user = url_user.or(self.user.as_deref()).unwrap_or("git");
            if wanted == CredentialType::USERNAME {
                return Cred::username(ssh_user);
            }
            let (mut offers, advice) = if wanted.contains(CredentialType::SSH_KEY) {
                (self.ssh_offers(ssh_user), "set --git-ssh-key to a key with push access")
            } else {
                (self.http_offers(remote), TOKEN_ADVICE)
            };
            let problem = if offers.is_empty() { "wants credentials" } else { "refused the credentials" };
            if refused >= offers.len() {
                let message = format!("the server {problem}: {advice}");
                return Err(git2::Error::new(ErrorCode::Auth, ErrorClass::Callback, message));
            }
            refused += 1;
            offers.swap_remove(refused - 1)
        }
    }

    fn http_offers(&self, remote: &RemoteUrl) -> Vec<Offer> {
        let url_user = remote.login.as_ref().map(|(user, _)| user.expose_secret());
        match (&self.token, &remote.login) {
            (None, _) if let Some(source) = &self.token_source => vec![match source.token() {
                Ok(token) => Cred::userpass_plaintext(TOKEN_USER, token.expose_secret()),
                Err(cause) => Err(git2::Error::from_str(&cause)),
            }],
            (Some(token), _) => {
                let user = self.user.as_deref().or(url_user).unwrap_or(TOKEN_USER);
                vec![Cred::userpass_plaintext(user, token.expose_secret())]
            }
            (None, Some((user, password))) => {
                vec![Cred::userpass_plaintext(user.expose_secret(), password.expose_secret())]
            }
            (None, None) => git2::Config::open_default()
                .and_then(|config| Cred::credential_helper(&config, &remote.url, self.user.as_deref()))
                .into_iter()
                .map(Ok)
                .collect(),
        }
    }

    fn ssh_offers(&self, user: &str) -> Vec<Offer> {
        let passphrase = self.ssh_passphrase.as_ref().map(ExposeSecret::expose_secret);
        if let Some(key) = &self.ssh_key {
            return vec![Cred::ssh_key_from_memory(user, None, key.expose_secret(), passphrase)];
        }
        let agent = std::env::var_os("SSH_AUTH_SOCK").map(|_| Cred::ssh_key_from_agent(user));
        let files =
            DEFAULT_KEYS.iter().filter_map(|name| Some(std::env::home_dir()?.join(".ssh").join(name)));
        let keys =
            files.filter(|file| file.exists()).map(|file| Cred::ssh_key(user, None, &file, passphrase));
        agent.into_iter().chain(keys).collect()
    }
}

/// Identifies failures that a retry cannot fix, and adds advice on how to fix them.
pub fn explain(error: git2::Error) -> Error {
    let advice = match (error.code(), error.class()) {
        // How libgit2 reports a 401 with no challenge, which is Gitea's answer to a wrong token.
        (ErrorCode::Auth, ErrorClass::Http) => {
            return Error::Access(format!("the server refused the credentials: {TOKEN_ADVICE}"));
        }
        (ErrorCode::Auth, _) => return Error::Access(error.message().to_owned()),
        (ErrorCode::Certificate, ErrorClass::Ssh) => {
            "add the server's key to the file given with --git-known-hosts"
        }
        (ErrorCode::Certificate, _) => {
            "for a private CA, use --git-ca-file; otherwise check this machine's clock"
        }
        (_, ErrorClass::Http) if error.message().ends_with("403") => {
            "the token does not have permission for this"
        }
        (_, ErrorClass::Http) if error.message().ends_with("404") => {
            "check the URL, and that the token can see the repo"
        }
        // A dropped connection ends the same way, so this one is retried.
        (code, ErrorClass::Ssh) if error.message().ends_with("exchange encryption keys") => {
            let advice = "check that --git-known-hosts has a key of a type that the server offers";
            return Error::Git(git2::Error::new(
                code,
                ErrorClass::Ssh,
                format!("{}: {advice}", error.message()),
            ));
        }
        _ => return Error::Git(error),
    };
    Error::Access(format!("{}: {advice}", error.message()))
}
