use std::{io, path::PathBuf};

/// No message holds a credential: URLs lose theirs when they are parsed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is larger than the limit of {} MiB", keelwatch_results::MAX_RESULT_BYTES >> 20)]
    TooLarge,
    #[error("the results location is not usable: {0}")]
    BadLocation(String),
    #[error("{0:?} is not a valid branch name")]
    BadBranch(String),
    #[error("{0:?} is not a valid branch name: only report, diff and query take a pattern")]
    Pattern(String),
    #[error("there is no branch {0:?}")]
    NoBranch(String),
    #[error("{0:?} is not a file, a run, or a branch, tag or commit of the results repo")]
    NoRevision(String),
    #[error("another runner has written the journal {0}")]
    TakenOver(String),
    #[error("it is a path, and a pull request needs the repo's URL on its forge")]
    NotRemote,
    #[error("it is not a Git repo, and keelwatch creates one only in an empty folder")]
    NotARepo,
    #[error("it does not exist: run `keelwatch audit` first, or name the results repo with --results")]
    Missing,
    #[error(
        "the folder {cluster}/ holds the results of another cluster (kube-system UID {stored}, and this one's is \
         {ours}): choose another name with --cluster, or delete {cluster}/cluster.json if the cluster was rebuilt"
    )]
    OtherCluster { cluster: String, stored: String, ours: String },
    #[error(
        "{} and {} each have a cluster named {cluster}, and their UIDs differ: rename one folder with `git mv`", places[0], places[1]
    )]
    SameName { cluster: String, places: [String; 2] },
    #[error("{path} in the results repo {problem}")]
    BadFile { path: String, problem: String },
    #[error("{0}")]
    Access(String),
    #[error("the server refused the push: {0}")]
    Refused(String),
    #[error(
        "the branch {branch} is protected: allow keelwatch's account to push to it, or use another with --branch. \
         The server said: {said}"
    )]
    Protected { branch: String, said: String },
    #[error("other writers kept the branch busy until --git-timeout passed")]
    Busy,
    #[error("--git-timeout passed")]
    TimedOut,
    #[error("the Git call crashed: {0}")]
    Crashed(tokio::task::JoinError),
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{}", .0.message())]
    Git(git2::Error),
}

impl Error {
    pub(crate) fn io(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }
}

// This avoids `#[from]`, which would also make the error the source, so chained printing would show it twice.
impl From<git2::Error> for Error {
    fn from(error: git2::Error) -> Self {
        Self::Git(error)
    }
}
