//! The `keelwatch` command: flags, config and wiring.

mod alerts;
mod args;
mod audits;
mod changes;
mod cluster_name;
mod commands;
mod confirm;
mod files;
mod forge;
mod gate;
mod github_app;
mod help;
mod log_queue;
mod logging;
mod output;
mod pull_request;
mod reading;
mod reference;
mod settings;
mod shutdown;
mod storage;

use std::{env, ffi::OsString, path::Path, process::ExitCode, time::Duration};

use clap::FromArgMatches;
use keelwatch_results::text;

use crate::{args::Cli, gate::Gate};

const FINDINGS: u8 = 1;
const TROUBLE: u8 = 2;
const LAST_LOG_TIME: Duration = Duration::from_secs(10);
const MAX_WORD_CHARS: usize = 500;

/// As kubectl's plugin the program is `kubectl-keelwatch`, and its usage must show what the user types.
fn arguments() -> impl Iterator<Item = OsString> {
    let mut arguments = env::args_os();
    let is_plugin =
        arguments.next().is_some_and(|program| Path::new(&program).ends_with("kubectl-keelwatch"));
    [if is_plugin { "kubectl keelwatch" } else { "keelwatch" }.into()].into_iter().chain(arguments)
}

/// An error quotes its input, of which one word can be megabytes.
fn without_long_words(message: &str) -> String {
    Vec::from_iter(message.split(' ').map(|word| text::clipped(word, MAX_WORD_CHARS))).join(" ")
}

fn parse_arguments() -> Cli {
    let wants_long_help = arguments().any(|word| word == "--help" || word == "help");
    let matches = help::command(wants_long_help).get_matches_from(arguments());
    Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

fn main() -> ExitCode {
    let cli = parse_arguments();
    let settings = cli.settings();
    // A config file that cannot be read is still reported in the log format that the flags ask for.
    logging::start(settings.as_ref().unwrap_or(&cli.flags));
    let code = match settings.and_then(|settings| commands::run(&cli, &settings)) {
        Ok(Gate::Open) => ExitCode::SUCCESS,
        Ok(Gate::Closed) => ExitCode::from(FINDINGS),
        Err(error) => {
            logging::end_progress();
            tracing::error!("{}", without_long_words(&format!("{error:#}")));
            ExitCode::from(TROUBLE)
        }
    };
    log_queue::flush(LAST_LOG_TIME);
    code
}
