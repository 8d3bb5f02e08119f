//! Steps as processes on this machine.

use std::{
    cell::RefCell,
    collections::VecDeque,
    os::unix::process::ExitStatusExt,
    pin::pin,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use futures::FutureExt;
use keelwatch_results::{Name, text::printable};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader},
    process::{self, Child},
    time::timeout,
};

use super::{Cancel, Executor, MAX_OUTPUT_BYTES, OUT_OF_TIME, StepFailure, TAIL_LINES, Try};
use crate::Command;

const TIME_TO_END: Duration = Duration::from_secs(5);
/// Something that the step left running may keep its pipes open for ever.
const TIME_TO_DRAIN: Duration = Duration::from_millis(500);
const MAX_LINE_BYTES: u64 = 16 << 10;

pub struct Local {
    pub run: Name,
}

/// What a try has printed.
struct Transcript {
    label: String,
    is_quiet: bool,
    tail: RefCell<VecDeque<String>>,
    stdout: RefCell<Vec<u8>>,
}

impl Executor<Command> for Local {
    async fn run(&self, attempt: Try<'_, Command>, cancel: Cancel) -> Result<String, StepFailure> {
        let command = attempt.action.for_step(&self.run, attempt.item.as_ref()).map_err(StepFailure::new)?;
        let mut child = spawn(&command)?;
        let transcript = Transcript {
            label: attempt.label(),
            is_quiet: attempt.is_check,
            tail: RefCell::default(),
            stdout: RefCell::default(),
        };
        let stdout = child.stdout.take();
        let stderr = child.stderr.take();
        let mut reading = pin!(
            futures::future::join(
                transcript.read(stdout, attempt.wants_output),
                transcript.read(stderr, false)
            )
            .fuse()
        );
        let mut ending = pin!(wait_or_end(child, cancel));
        let status = tokio::select! {
            _ = &mut reading => ending.await,
            status = &mut ending => timeout(TIME_TO_DRAIN, reading).map(|_| status).await,
        };
        let stdout = transcript.stdout.take();
        let problem = match status {
            Ok(_) if stdout.len() > MAX_OUTPUT_BYTES => {
                format!("it printed more than {} MiB", MAX_OUTPUT_BYTES >> 20)
            }
            Ok(status) if status.success() => return Ok(String::from_utf8_lossy(&stdout).into_owned()),
            Ok(status) => match status.code() {
                Some(code) => format!("it exited with code {code}"),
                None => format!("it was killed by signal {}", status.signal().unwrap_or_default()),
            },
            Err(problem) => problem,
        };
        Err(StepFailure::with_log(problem, &Vec::from(transcript.tail.take()).join("\n")))
    }
}

/// Starts the command in its own process group, so that stopping it also stops its children.
fn spawn(command: &Command) -> Result<Child, StepFailure> {
    let (program, arguments) =
        command.arguments.split_first().ok_or_else(|| StepFailure::new("its command is empty"))?;
    let mut process = process::Command::new(program);
    process.args(arguments).envs(&command.env).process_group(0).kill_on_drop(true);
    process.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    process.spawn().map_err(|error| {
        let hint = if program.contains(' ') {
            " (a command is a list of arguments, and no shell splits it)"
        } else {
            ""
        };
        StepFailure::with_log(format!("its program could not be started: {error}{hint}"), program)
    })
}

async fn wait_or_end(mut child: Child, cancel: Cancel) -> Result<ExitStatus, String> {
    let group = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
    tokio::select! {
        biased;
        status = child.wait() => return status.map_err(|error| error.to_string()),
        _ = cancel => {}
    }
    for signal in [Signal::TERM, Signal::KILL] {
        // It fails only if the whole group has ended.
        let _ = group.map(|group| kill_process_group(group, signal));
        let _ = timeout(TIME_TO_END, child.wait()).await;
    }
    Err(OUT_OF_TIME.to_owned())
}

impl Transcript {
    async fn read(&self, pipe: Option<impl AsyncRead + Unpin>, keep: bool) {
        let Some(mut pipe) = pipe.map(BufReader::new) else { return };
        let mut line = Vec::new();
        while (&mut pipe).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await.is_ok_and(|read| read > 0) {
            if keep && self.stdout.borrow().len() <= MAX_OUTPUT_BYTES {
                self.stdout.borrow_mut().extend_from_slice(&line);
            }
            let text = printable(String::from_utf8_lossy(&std::mem::take(&mut line)).trim_end());
            if self.is_quiet {
                tracing::debug!("{} | {text}", printable(&self.label))
            } else {
                tracing::info!("{} | {text}", printable(&self.label))
            }
            let mut tail = self.tail.borrow_mut();
            tail.push_back(text);
            if tail.len() > TAIL_LINES {
                tail.pop_front();
            }
        }
    }
}
