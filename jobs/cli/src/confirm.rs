//! Asking before a change. It asks on stderr, because stdout carries only the result.

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};

/// `instead` is what a script's author should do before giving `--yes`.
pub async fn confirm(question: &str, instead: &str) -> Result<()> {
    ensure!(io::stdin().is_terminal(), "there is no terminal to ask on: {instead}, then give --yes");
    eprint!("{question} Type yes: ");
    let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next()).await?;
    ensure!(answer.transpose()?.is_some_and(|answer| answer.trim() == "yes"), "nothing was changed");
    Ok(())
}
