//! A repo on a server, reached through a shallow, temporary mirror.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
    thread::sleep,
    time::{Duration, Instant},
};

use git2::{
    AutotagOption, Direction, ErrorCode, FetchOptions, Oid, ProxyOptions, PushOptions, RemoteCallbacks,
    RemoteHead, Repository,
};
use keelwatch_results::text::printable;
use tempfile::TempDir;

use crate::{
    Change, ChangePlanner, Credentials, Error, FALLBACK_BRANCH, Snapshot, auth,
    location::RemoteUrl,
    tree::{Tip, branch_ref},
};

/// The number of tries after a failure that is not a race with another writer. Lost races are retried until
/// the deadline.
const TRIES: u32 = 4;
const OUTGOING_REF: &str = "refs/heads/outgoing";
const MAX_SERVER_TEXT: usize = 500;

pub struct Mirror<'a> {
    url: &'a RemoteUrl,
    branch: Option<&'a str>,
    credentials: &'a Credentials,
    deadline: Instant,
    repo: Repository,
    pub folder: Arc<TempDir>,
    /// How many copies of a branch it holds.
    downloads: Cell<u32>,
}

/// The branch on the server, as last seen.
#[derive(PartialEq)]
struct Head {
    reference: String,
    commit: Option<Oid>,
}

impl<'a> Mirror<'a> {
    pub fn new(
        url: &'a RemoteUrl,
        branch: Option<&'a str>,
        credentials: &'a Credentials,
        deadline: Instant,
        fetched: Option<Arc<TempDir>>,
    ) -> Result<Self, Error> {
        let downloads = Cell::new(fetched.is_some().into());
        let folder = match fetched {
            Some(folder) => folder,
            None => TempDir::with_prefix("keelwatch-").map_err(Error::io(std::env::temp_dir()))?.into(),
        };
        let repo = Repository::init_bare(folder.path())?;
        Ok(Self { url, branch, credentials, deadline, repo, folder, downloads })
    }

    /// Also returns the folder for another call to use, unless it has begun to fill with copies.
    pub fn into_snapshot(self) -> Result<(Snapshot, Option<Arc<TempDir>>), Error> {
        let Head { reference, commit } = self.fetch_with_retries()?;
        if let (None, Some(branch)) = (commit, self.branch) {
            return Err(Error::NoBranch(branch.to_owned()));
        }
        let branch = reference.strip_prefix("refs/heads/").map(str::to_owned);
        let reusable = (self.downloads.get() == 1).then(|| Arc::clone(&self.folder));
        Ok((Snapshot::new(self.repo, commit, branch, Some(self.folder)), reusable))
    }

    /// Fetches all of the wanted branches over one connection.
    pub fn into_snapshots(self, is_wanted: &dyn Fn(&str) -> bool) -> Result<Vec<Snapshot>, Error> {
        let choose = |advertised: &[RemoteHead]| {
            let wanted = advertised
                .iter()
                .filter(|head| head.name().strip_prefix("refs/heads/").is_some_and(is_wanted));
            wanted.map(|head| Head { reference: head.name().to_owned(), commit: Some(head.oid()) }).collect()
        };
        let snapshot = |Head { reference, commit }| {
            let branch = reference.strip_prefix("refs/heads/").map(str::to_owned);
            Ok(Snapshot::new(
                Repository::open(self.folder.path())?,
                commit,
                branch,
                Some(Arc::clone(&self.folder)),
            ))
        };
        self.with_retries(|| self.fetch(&choose))?.into_iter().map(snapshot).collect()
    }

    /// Fetches every branch and tag, with all of their history.
    pub fn fetch_everything(&self) -> Result<(), Error> {
        let mut options = FetchOptions::new();
        options.remote_callbacks(self.callbacks()).proxy_options(proxy());
        let everything = ["+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"];
        self.repo
            .remote_anonymous(&self.url.url)?
            .fetch(&everything, Some(&mut options), None)
            .map_err(auth::explain)
    }

    pub fn propose(&self, branch: &str, change: &Change) -> Result<Oid, Error> {
        let base = self.fetch_with_retries()?.commit;
        let commit = Tip::at(&self.repo, base)?.commit(change)?.or(base).ok_or(Error::Missing)?;
        self.repo.reference(OUTGOING_REF, commit, true, "")?;
        self.with_retries(|| self.send(&format!("+{OUTGOING_REF}:{}", branch_ref(branch))))?;
        Ok(commit)
    }

    pub fn delete(&self, branch: &str) -> Result<(), Error> {
        self.with_retries(|| self.send(&format!(":{}", branch_ref(branch))))
    }

    pub fn commit(&self, plan: ChangePlanner) -> Result<(), Error> {
        let mut head = self.fetch_with_retries()?;
        let mut attempts = 0;
        let mut unexplained = 0;
        loop {
            let tip = Tip::at(&self.repo, head.commit)?;
            let Some(commit) = tip.commit(&plan(&tip)?)? else { return Ok(()) };
            let failure = match self.push(commit, &head.reference) {
                Ok(()) => return Ok(()),
                Err(denied @ Error::Access(_)) => return Err(denied),
                Err(Error::Refused(said)) if is_about_protection(&said) => {
                    let branch = head.reference.trim_start_matches("refs/heads/").to_owned();
                    return Err(Error::Protected { branch, said });
                }
                Err(failure) => failure,
            };
            tracing::debug!("push failed: {failure}");
            attempts += 1;
            if !self.back_off(attempts) {
                return Err(if attempts > 1 && unexplained == 0 { Error::Busy } else { failure });
            }
            // Servers report a lost race with many different messages, so it is detected by whether the
            // branch has moved.
            let before = std::mem::replace(&mut head, self.fetch_with_retries()?);
            unexplained = if head == before { unexplained + 1 } else { 0 };
            if unexplained == TRIES {
                return Err(failure);
            }
        }
    }

    fn fetch_with_retries(&self) -> Result<Head, Error> {
        let own_branch = |advertised: &[RemoteHead]| {
            let default =
                advertised.iter().find(|head| head.name() == "HEAD").and_then(|head| head.symref_target());
            let reference = match (self.branch, default) {
                (None, Some(default)) => default.to_owned(),
                (branch, _) => branch_ref(branch.unwrap_or(FALLBACK_BRANCH)),
            };
            let commit = advertised.iter().find(|head| head.name() == reference).map(|head| head.oid());
            vec![Head { reference, commit }]
        };
        self.with_retries(|| self.fetch(&own_branch))?.pop().ok_or(Error::Missing)
    }

    fn with_retries<T>(&self, call: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
        let mut failures = 0;
        loop {
            failures += 1;
            match call() {
                Err(Error::Git(error)) if failures < TRIES && self.back_off(failures) => {
                    tracing::debug!("trying again: {}", error.message());
                }
                result => return result,
            }
        }
    }

    fn fetch(&self, choose: &dyn Fn(&[RemoteHead]) -> Vec<Head>) -> Result<Vec<Head>, Error> {
        let mut remote = self.repo.remote_anonymous(&self.url.url)?;
        let mut connection = remote
            .connect_auth(Direction::Fetch, Some(self.callbacks()), Some(proxy()))
            .map_err(auth::explain)?;
        let heads = choose(connection.list()?);
        let missing =
            heads.iter().filter(|head| head.commit.is_some_and(|it| self.repo.find_commit(it).is_err()));
        let refspecs =
            Vec::from_iter(missing.map(|head| format!("+{0}:refs/remotes/origin/{0}", head.reference)));
        if !refspecs.is_empty() {
            let mut options = FetchOptions::new();
            options.depth(1).download_tags(AutotagOption::None);
            options.remote_callbacks(self.callbacks()).proxy_options(proxy());
            // This uses the same connection, so it downloads the commits that were advertised.
            connection.remote().download(&refspecs, Some(&mut options)).map_err(auth::explain)?;
            self.downloads.set(self.downloads.get() + 1);
            tracing::debug!("Fetched {} bytes", connection.remote().stats().received_bytes());
        }
        Ok(heads)
    }

    fn push(&self, commit: Oid, reference: &str) -> Result<(), Error> {
        self.repo.reference(OUTGOING_REF, commit, true, "")?;
        self.send(&format!("{OUTGOING_REF}:{reference}"))
    }

    fn send(&self, refspec: &str) -> Result<(), Error> {
        let rejection = RefCell::new(None);
        let server_text = RefCell::new(Vec::new());
        let mut callbacks = self.callbacks();
        // A push that the server rejects still returns success. Only this callback receives the rejection.
        callbacks.push_update_reference(|_, status| {
            rejection.replace(status.map(str::to_owned));
            Ok(())
        });
        callbacks.sideband_progress(|text| {
            let mut kept = server_text.borrow_mut();
            let room = MAX_SERVER_TEXT.saturating_sub(kept.len());
            kept.extend(text.iter().take(room));
            true
        });
        let mut options = PushOptions::new();
        options.remote_callbacks(callbacks).proxy_options(proxy());
        match self.repo.remote_anonymous(&self.url.url)?.push(&[refspec], Some(&mut options)) {
            Err(error) if error.code() == ErrorCode::NotFastForward => {
                Err(Error::Refused(error.message().to_owned()))
            }
            Err(error) => Err(auth::explain(error)),
            Ok(()) => rejection.take().map_or(Ok(()), |status| {
                let reason = format!("{status} {}", String::from_utf8_lossy(&server_text.borrow()));
                Err(Error::Refused(printable(&reason).split_whitespace().collect::<Vec<_>>().join(" ")))
            }),
        }
    }

    fn callbacks(&self) -> RemoteCallbacks<'a> {
        let mut callbacks = RemoteCallbacks::new();
        callbacks.credentials(self.credentials.offers(self.url));
        let deadline = self.deadline;
        callbacks.transfer_progress(move |_| Instant::now() < deadline);
        callbacks
    }

    /// Waits a random, growing time so that racing writers spread out. False if the deadline comes first.
    fn back_off(&self, attempt: u32) -> bool {
        let ceiling_ms = (200 << attempt.min(5)).min(5_000);
        let wait = Duration::from_millis(fastrand::u64(ceiling_ms / 4..ceiling_ms));
        let in_time = Instant::now() + wait < self.deadline;
        if in_time {
            sleep(wait);
        }
        in_time
    }
}

/// GitHub, GitLab and Gitea all use the first phrase. The second is for GitHub's rulesets.
fn is_about_protection(said: &str) -> bool {
    ["protected branch", "rule violations"].iter().any(|phrase| said.to_lowercase().contains(phrase))
}

fn proxy() -> ProxyOptions<'static> {
    let mut options = ProxyOptions::new();
    options.auto();
    options
}
