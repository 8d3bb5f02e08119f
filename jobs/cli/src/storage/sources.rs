//! The branches and repos that `report`, `diff` and `query` read as one.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use keelwatch_store::{AsyncStore, Credentials, Error, Fleet, Location, Snapshot, Source, Store};

use super::{DEFAULT_RESULTS, Storage};
use crate::settings::Settings;

/// One repo, and which of its branches are read.
pub struct Repo {
    pub store: AsyncStore,
    /// With none, it is the store's own branch.
    pub pattern: Option<String>,
}

impl Repo {
    /// The first is that of `--results`.
    pub fn all(settings: &Settings, credentials: &Credentials, timeout: Duration) -> Result<Vec<Self>> {
        let first = (settings.results.as_deref().unwrap_or(DEFAULT_RESULTS), settings.branch.as_deref());
        let more = settings.also_results.iter().flatten().map(|text| without_branch(text));
        let mut token_origin = None;
        let open = |(place, branch): (&str, Option<&str>)| {
            let location: Location = place.parse()?;
            // The token was made for one server, which is the first that is named.
            let origin = location.web_url().map(|url| url.origin());
            let is_its_server =
                origin.is_some_and(|origin| *token_origin.get_or_insert(origin.clone()) == origin);
            let credentials = Credentials {
                token: credentials.token.clone().filter(|_| is_its_server),
                ..credentials.clone()
            };
            let credentials = match is_its_server {
                true => super::credentials::with_app(credentials, &location, settings)?,
                false => credentials,
            };
            let pattern = branch.filter(|name| name.contains(['*', '?'])).map(str::to_owned);
            let branch = branch.filter(|_| pattern.is_none()).map(str::to_owned);
            Ok(Self { store: AsyncStore::new(Store::new(location, branch, credentials, timeout)?), pattern })
        };
        [first].into_iter().chain(more).map(open).collect()
    }

    pub async fn fetch(&self, revision: Option<&str>) -> Result<Vec<Source>> {
        let (pattern, revision) = (self.pattern.clone(), revision.map(str::to_owned));
        let fetching = self.store.call(move |store| store.snapshots(pattern.as_deref(), revision.as_deref()));
        let location = self.store.location();
        let snapshots = fetching.await.with_context(|| format!("cannot read results from {location}"))?;
        let source = |snapshot: Snapshot| Source {
            name: snapshot.branch().map_or(location.to_string(), |branch| format!("{location}#{branch}")),
            snapshot,
        };
        Ok(snapshots.into_iter().map(source).collect())
    }
}

impl Storage {
    /// Fetches each repo within `--git-timeout`. `parse` has no deadline, since it waits for nothing.
    ///
    /// A repo that cannot be fetched is an error, because a fleet without its clusters might pass.
    pub async fn read<T: Send + 'static>(
        &self,
        revision: Option<&str>,
        parse: impl FnOnce(&Fleet) -> Result<T, Error> + Send + 'static,
    ) -> Result<T> {
        let mut sources = Vec::new();
        for repo in [&self.own].into_iter().chain(&self.others) {
            let fetched = repo.fetch(revision).await?;
            let has_runs =
                |source: &Source| source.snapshot.job_folders(None).is_ok_and(|all| !all.is_empty());
            ensure!(
                self.others.is_empty() || fetched.iter().any(has_runs),
                "{} has no results: if they are on another branch, name it",
                repo.store.location()
            );
            sources.extend(fetched);
        }
        let parsing = tokio::task::spawn_blocking(move || parse(&Fleet::of(sources)?));
        parsing.await?.with_context(|| format!("cannot read results from {}", self.location()))
    }
}

/// A `#` that has an `@` after it is part of a password, and must not be shown as a branch.
fn without_branch(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once('#') {
        Some((place, branch)) if !branch.contains('@') => (place, Some(branch)),
        _ => (text, None),
    }
}
