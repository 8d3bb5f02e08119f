//! Tokens of a GitHub App, for the forge's API and for Git.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use keelwatch_forge::{AppToken, ForgeType, GitHubApp, Repo};
use keelwatch_input::files::{read_text, variable};
use keelwatch_store::{Location, TokenSource};
use secrecy::SecretString;

use crate::{forge, settings::Settings};

const SIGN_IN_TIME: Duration = Duration::from_secs(30);
/// A token must outlast the Git call that it is given to.
const RENEW_BEFORE: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct App {
    app: Arc<GitHubApp>,
    settings: Settings,
}

/// A token lasts an hour, and a watch or a rotation can last longer.
struct RenewedToken {
    app: App,
    repo: Repo,
    current: Mutex<Option<(SecretString, Instant)>>,
}

impl App {
    /// Returns `None` if no App is set.
    pub fn of(settings: &Settings) -> Result<Option<Self>> {
        let given = &settings.github_app;
        let Some(id) = given.id.as_deref().filter(|id| !id.trim().is_empty()) else { return Ok(None) };
        let key = match &given.key_file {
            Some(file) => {
                // The error for a file that is not found would quote it.
                ensure!(
                    !file.to_string_lossy().contains("PRIVATE KEY"),
                    "--github-app-key-file takes the name of a file, not the key"
                );
                read_text(file)?
            }
            None => variable("KEELWATCH_GITHUB_APP_KEY")
                .context("give the App's key in --github-app-key-file or KEELWATCH_GITHUB_APP_KEY")?,
        };
        let app = GitHubApp::new(id, &key).context("cannot use the GitHub App's key")?;
        Ok(Some(Self { app: Arc::new(app), settings: settings.clone() }))
    }

    pub async fn sign_in(&self, repo: &Repo) -> Result<AppToken> {
        let http = forge::http(&self.settings, SIGN_IN_TIME, None)?;
        self.app.token_for(http, repo).await.context("cannot sign in as the GitHub App")
    }

    /// Returns `None` for a path.
    pub fn tokens_for(&self, results: &Location) -> Result<Option<Arc<dyn TokenSource>>> {
        let Some(page) = results.web_url() else { return Ok(None) };
        let own_api = ForgeType::GitHub.api_of(&page.origin().ascii_serialization());
        let api = self.settings.github_app.api_url.as_deref().unwrap_or(&own_api);
        let repo = Repo::new(ForgeType::GitHub, api, page.path().trim_matches('/'))?;
        Ok(Some(Arc::new(RenewedToken { app: self.clone(), repo, current: Mutex::default() })))
    }
}

impl TokenSource for RenewedToken {
    fn token(&self) -> Result<SecretString, String> {
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((token, _)) = current.as_ref().filter(|(_, renew_at)| Instant::now() < *renew_at) {
            return Ok(token.clone());
        }
        // Git calls run on a thread of their own, which has no runtime.
        let sign_in = || {
            tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()?
                .block_on(self.app.sign_in(&self.repo))
        };
        let AppToken { token, lifetime } = sign_in().map_err(|error| format!("{error:#}"))?;
        *current = Some((token.clone(), Instant::now() + lifetime.saturating_sub(RENEW_BEFORE)));
        Ok(token)
    }
}
