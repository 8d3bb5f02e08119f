//! Runs Git and the programs that render a repo.

use std::{io::ErrorKind, process::Stdio, time::Duration};

use anyhow::{Context, Result, bail};
use tokio::{process::Command, time::timeout};

const TIME_LIMIT: Duration = Duration::from_secs(600);

/// A pull request chooses what its templates run, so the program gets none of keelwatch's tokens.
pub fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        let is_secret =
            |name: &str| ["_TOKEN", "_KEY", "_PASSPHRASE", "_URL"].iter().any(|end| name.ends_with(end));
        if name.to_str().is_some_and(|name| name.starts_with("KEELWATCH_") && is_secret(name)) {
            command.env_remove(name);
        }
    }
    command.env("NO_COLOR", "1").env("GIT_TERMINAL_PROMPT", "0").stdin(Stdio::null()).kill_on_drop(true);
    command
}

pub async fn stdout_of(command: &mut Command) -> Result<Vec<u8>> {
    let program = command.as_std().get_program().to_string_lossy().into_owned();
    let ended = timeout(TIME_LIMIT, command.output()).await;
    match ended.with_context(|| format!("{program} did not finish in {} s", TIME_LIMIT.as_secs()))? {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!("{program} is not installed, or not on the PATH")
        }
        Err(error) => bail!("cannot run {program}: {error}"),
        Ok(output) if output.status.success() => Ok(output.stdout),
        Ok(output) => bail!(
            "{program} ended with {}: {}",
            output.status,
            String::from_utf8_lossy(&output.stderr).trim()
        ),
    }
}

pub async fn text_of(command: &mut Command) -> Result<String> {
    Ok(String::from_utf8_lossy(&stdout_of(command).await?).into_owned())
}
