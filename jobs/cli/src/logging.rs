//! Logs and progress, both on stderr.

use std::{
    io::{self, IsTerminal, Write},
    sync::OnceLock,
    time::Duration,
};

use indicatif::{ProgressBar, ProgressStyle};
use tracing::Level;
use tracing_subscriber::{Layer, filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt};

use crate::{
    log_queue,
    settings::{LogFormat, LogLevel, Settings},
};

/// Set only when stderr is a terminal.
static SPINNER: OnceLock<ProgressBar> = OnceLock::new();

pub fn start(settings: &Settings) {
    let level = match settings.log_level.unwrap_or_default() {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    let lines = fmt::layer().with_writer(|| AboveSpinner).with_target(false);
    let lines = match settings.log_format.unwrap_or_default() {
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
        LogFormat::Text if io::stderr().is_terminal() => {
            if level >= Level::INFO {
                SPINNER.get_or_init(new_spinner);
            }
            lines.without_time().with_ansi(console::colors_enabled_stderr()).boxed()
        }
        LogFormat::Text => lines.with_ansi(false).boxed(),
    };
    // Libraries stay silent at every level, so none of them can log a credential.
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target("keelwatch", level)).init();
}

/// Says what is being done now: as a spinner on a terminal, and otherwise as a log line.
pub fn progress(step: &str) {
    match SPINNER.get() {
        Some(spinner) => {
            spinner.reset();
            spinner.set_message(step.to_owned());
            spinner.enable_steady_tick(Duration::from_millis(100));
        }
        None => tracing::info!("{step}"),
    }
}

/// Progress that changes too often for a log, so only a terminal gets it.
pub fn live(progress: &dyn Fn() -> String) {
    if let Some(spinner) = SPINNER.get() {
        let message = progress();
        log_queue::submit(message.len(), move || {
            if spinner.is_finished() {
                spinner.reset();
            }
            spinner.set_message(message);
            spinner.tick();
        });
    }
}

pub fn end_progress() {
    if let Some(spinner) = SPINNER.get() {
        log_queue::submit(0, || {
            spinner.disable_steady_tick();
            spinner.finish_and_clear();
        });
    }
}

fn new_spinner() -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {elapsed:.dim} {wide_msg}");
    let spinner = ProgressBar::new_spinner().with_style(style.expect("the template is a constant"));
    spinner.finish_and_clear();
    spinner
}

struct AboveSpinner;

impl Write for AboveSpinner {
    /// A closed stderr loses the log line, and must not stop the job.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let owned = line.to_vec();
        log_queue::submit(line.len(), move || {
            let write = || io::stderr().write_all(&owned);
            let _ = SPINNER.get().map_or_else(write, |spinner| spinner.suspend(write));
        });
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
