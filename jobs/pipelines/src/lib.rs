//! keelwatch in a user's repo: the verdict on a change, the gates of a deploy, and the files that `init` writes.
//!
//! `git` copies the two sides of a change, `render` turns each into environments, and `verdict` compares their findings.

pub mod deploy;
pub mod git;
pub mod init;
mod process;
pub mod release;
pub mod render;
pub mod verdict;
