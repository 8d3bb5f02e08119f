//! A repo on this machine. It is committed to directly, because libgit2's push to a path loses racing commits.

use std::{
    collections::BTreeSet,
    fs::{self, File, TryLockError},
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use git2::{ErrorCode, Oid, Repository, RepositoryInitOptions, build::CheckoutBuilder};

use crate::{
    ChangePlanner, Error, FALLBACK_BRANCH, Snapshot,
    tree::{Change, Tip, branch_ref, if_found},
};

/// Git holds a branch's lock for milliseconds.
const ABANDONED_AFTER: Duration = Duration::from_secs(30);

pub fn commit(
    path: &Path,
    branch: Option<&str>,
    deadline: Instant,
    plan: ChangePlanner,
) -> Result<(), Error> {
    fs::create_dir_all(path).map_err(Error::io(path))?;
    let _lock = lock(path, deadline)?;
    let repo = open_or_create(path, branch)?;
    let reference = branch.map_or_else(|| head_ref(&repo), |branch| Ok(branch_ref(branch)))?;
    loop {
        let old = if_found(repo.refname_to_id(&reference))?;
        let tip = Tip::at(&repo, old)?;
        let change = plan(&tip)?;
        let Some(new) = tip.commit(&change)? else { return Ok(()) };
        // Git itself does not take our lock, so the update still checks the old value.
        match repo.reference_matching(&reference, new, true, old.unwrap_or(Oid::ZERO_SHA1), "keelwatch") {
            Ok(_) => {
                if let Err(error) = update_work_tree(&repo, &reference, &change) {
                    tracing::warn!("the result is committed, but the work tree was not updated: {error}");
                }
                return Ok(());
            }
            Err(error) if is_contention(&error) && Instant::now() < deadline => {
                remove_if_abandoned(&repo.commondir().join(format!("{reference}.lock")));
                pause();
            }
            Err(error) => return Err(error.into()),
        }
    }
}

/// A clone's tracking branches count too.
pub fn snapshots(path: &Path, is_wanted: &dyn Fn(&str) -> bool) -> Result<Vec<Snapshot>, Error> {
    let repo = open(path)?;
    let mut references = repo.references()?;
    let names = references.names().flatten().filter_map(|name| {
        name.strip_prefix("refs/heads/")
            .or(name.strip_prefix("refs/remotes/origin/"))
            .filter(|it| *it != "HEAD")
    });
    let wanted = BTreeSet::from_iter(names.filter(|name| is_wanted(name)).map(str::to_owned));
    wanted.iter().map(|branch| snapshot(path, Some(branch))).collect()
}

fn open(path: &Path) -> Result<Repository, Error> {
    if !path.exists() {
        return Err(Error::Missing);
    }
    if_found(Repository::open(path))?.ok_or(Error::NotARepo)
}

pub fn snapshot(path: &Path, branch: Option<&str>) -> Result<Snapshot, Error> {
    let repo = open(path)?;
    let id_of = |name: &str| if_found(repo.refname_to_id(name));
    let commit = match branch {
        // A fresh clone has the remote's other branches only as tracking references.
        Some(branch) => {
            let found = id_of(&branch_ref(branch))?.or(id_of(&format!("refs/remotes/origin/{branch}"))?);
            Some(found.ok_or_else(|| Error::NoBranch(branch.to_owned()))?)
        }
        // A server's HEAD may name a branch that was never pushed, which leaves its clones with no HEAD.
        None => id_of("HEAD")?
            .or(id_of(&branch_ref(FALLBACK_BRANCH))?)
            .or(id_of(&format!("refs/remotes/origin/{FALLBACK_BRANCH}"))?),
    };
    Ok(Snapshot::new(repo, commit, branch.map(str::to_owned), None))
}

/// Locks the folder itself, which needs no lock file and ends with the process however it dies.
fn lock(path: &Path, deadline: Instant) -> Result<File, Error> {
    let folder = File::open(path).map_err(Error::io(path))?;
    loop {
        match folder.try_lock() {
            Ok(()) => return Ok(folder),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => pause(),
            Err(TryLockError::WouldBlock) => return Err(Error::Busy),
            Err(TryLockError::Error(cause)) => return Err(Error::io(path)(cause)),
        }
    }
}

fn open_or_create(path: &Path, branch: Option<&str>) -> Result<Repository, Error> {
    if let Some(repo) = if_found(Repository::open(path))? {
        return Ok(repo);
    }
    // `.git` may be half made by a killed run, and a new volume has `lost+found`.
    let mut entries = fs::read_dir(path).map_err(Error::io(path))?.flatten();
    if entries.any(|entry| entry.file_name() != ".git" && entry.file_name() != "lost+found") {
        return Err(Error::NotARepo);
    }
    let head = branch_ref(branch.unwrap_or(FALLBACK_BRANCH));
    Ok(Repository::init_opts(path, RepositoryInitOptions::new().initial_head(&head))?)
}

fn head_ref(repo: &Repository) -> Result<String, Error> {
    let detached = || Error::BadLocation("its HEAD is detached: name a branch with --branch".to_owned());
    repo.find_reference("HEAD")?.symbolic_target()?.map(str::to_owned).ok_or_else(detached)
}

/// Touches only the files of this commit, so the user's own edits and staged changes stay.
fn update_work_tree(repo: &Repository, reference: &str, change: &Change) -> Result<(), Error> {
    if repo.is_bare() || head_ref(repo).ok().as_deref() != Some(reference) {
        return Ok(());
    }
    let mut checkout = CheckoutBuilder::new();
    checkout.force().disable_pathspec_match(true);
    for path in change.files.keys().chain(&change.removed) {
        checkout.path(path.as_str());
    }
    Ok(repo.checkout_head(Some(&mut checkout))?)
}

/// A run that is killed during an update leaves its lock file, which would block every later run.
fn remove_if_abandoned(lock: &Path) {
    let age = fs::metadata(lock).and_then(|file| file.modified()).ok().and_then(|time| time.elapsed().ok());
    if age > Some(ABANDONED_AFTER) && fs::remove_file(lock).is_ok() {
        tracing::warn!("Removed {}, a stale lock left by a killed process", lock.display());
    }
}

fn is_contention(error: &git2::Error) -> bool {
    matches!(error.code(), ErrorCode::Modified | ErrorCode::Locked | ErrorCode::Exists)
}

fn pause() {
    sleep(Duration::from_millis(fastrand::u64(5..30)));
}
