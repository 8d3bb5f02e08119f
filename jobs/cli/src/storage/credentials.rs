//! Git credentials, from files and variables.

use std::path::Path;

use anyhow::{Result, ensure};
use keelwatch_input::files::{read_secret, read_text, variable};
use keelwatch_store::{Credentials, Location, Trust};
use secrecy::SecretString;

use crate::{
    github_app::App,
    settings::{GitSettings, Settings},
};

pub fn read(git: &GitSettings) -> Result<Credentials> {
    Ok(Credentials {
        user: git.user.clone(),
        token: read_secret(git.token_file.as_deref(), "KEELWATCH_GIT_TOKEN")?,
        token_source: None,
        ssh_key: git.ssh_key.as_deref().map(read_ssh_key).transpose()?.map(SecretString::from),
        ssh_passphrase: variable("KEELWATCH_GIT_SSH_PASSPHRASE").map(SecretString::from),
    })
}

/// A token that was given comes before the GitHub App.
pub fn with_app(credentials: Credentials, repo: &Location, settings: &Settings) -> Result<Credentials> {
    let Some(app) = App::of(settings)?.filter(|_| credentials.token.is_none()) else {
        return Ok(credentials);
    };
    Ok(Credentials { token_source: app.tokens_for(repo)?, ..credentials })
}

pub fn trust(git: &GitSettings) -> Result<Trust> {
    Ok(Trust {
        ca_file: git.ca_file.clone(),
        known_hosts: git.known_hosts.as_deref().map(read_lines).transpose()?,
    })
}

fn read_ssh_key(file: &Path) -> Result<String> {
    // Checked first, because the error for a file that is not found quotes its name.
    ensure!(
        !file.to_string_lossy().contains("PRIVATE KEY"),
        "--git-ssh-key takes the name of a file, not the key"
    );
    let key = read_lines(file)?;
    ensure!(
        key.contains("PRIVATE KEY-----"),
        "{} is not a private key in OpenSSH or PEM form",
        file.display()
    );
    Ok(key)
}

/// libssh2 wants no blank lines or stray spaces, and a final newline.
fn read_lines(file: &Path) -> Result<String> {
    let text = read_text(file)?;
    let lines = text.trim().lines().map(str::trim);
    // The blank line after an encrypted PEM key's headers is part of its format.
    Ok(lines
        .filter(|line| !line.is_empty() || text.contains("Proc-Type:"))
        .map(|line| format!("{line}\n"))
        .collect())
}
