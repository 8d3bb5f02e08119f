//! Steps as processes on this machine.

use std::{
    os::unix::process::ExitStatusExt,
    pin::pin,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use futures::FutureExt;
use keelwatch_results::Name;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    process::{self, Child},
    time::timeout,
};

use super::{Cancel, Executor, MAX_OUTPUT_BYTES, OUT_OF_TIME, StepFailure, Try, transcript::Transcript};
use crate::Command;

const TIME_TO_END: Duration = Duration::from_secs(5);
/// Something that the step left running may keep its pipes open for ever.
const TIME_TO_DRAIN: Duration = Duration::from_secs(2);
const LEFT_A_PROCESS: &str = "it left a process that holds its stdout or stderr, and that process was ended. \
    To keep a daemon running, redirect both, as in `daemon >daemon.log 2>&1 &`";

pub struct Local {
    pub run: Name,
}

impl Executor<Command> for Local {
    async fn run(&self, attempt: Try<'_, Command>, cancel: Cancel) -> Result<String, StepFailure> {
        let command = attempt.action.for_step(&self.run, attempt.item.as_ref()).map_err(StepFailure::new)?;
        let mut child = spawn(&command)?;
        let transcript = Transcript::new(&attempt.label(), attempt.is_check);
        let group = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        let stdout = child.stdout.take();
        let stderr = child.stderr.take();
        let mut reading = pin!(
            futures::future::join(
                transcript.read(stdout, attempt.wants_output),
                transcript.read(stderr, false)
            )
            .fuse()
        );
        let mut ending = pin!(wait_or_end(child, group, cancel));
        let (status, is_drained) = tokio::select! {
            _ = &mut reading => (ending.await, true),
            status = &mut ending => (status, timeout(TIME_TO_DRAIN, reading).await.is_ok()),
        };
        let (stdout, tail) = transcript.finish();
        let problem = match status {
            Ok(_) if stdout.len() > MAX_OUTPUT_BYTES => {
                format!("it printed more than {} MiB", MAX_OUTPUT_BYTES >> 20)
            }
            // It would die at its next write, long after the step had passed.
            Ok(status) if status.success() && !is_drained => {
                signal_group(group, Signal::TERM);
                LEFT_A_PROCESS.to_owned()
            }
            Ok(status) if status.success() => return Ok(String::from_utf8_lossy(&stdout).into_owned()),
            Ok(status) => match status.code() {
                Some(code) => format!("it exited with code {code}"),
                None => format!("it was killed by signal {}", status.signal().unwrap_or_default()),
            },
            Err(problem) => problem,
        };
        Err(StepFailure::with_log(problem, &tail))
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

async fn wait_or_end(mut child: Child, group: Option<Pid>, cancel: Cancel) -> Result<ExitStatus, String> {
    tokio::select! {
        biased;
        status = child.wait() => return status.map_err(|error| error.to_string()),
        _ = cancel => {}
    }
    for signal in [Signal::TERM, Signal::KILL] {
        signal_group(group, signal);
        let _ = timeout(TIME_TO_END, child.wait()).await;
    }
    Err(OUT_OF_TIME.to_owned())
}

fn signal_group(group: Option<Pid>, signal: Signal) {
    // It fails only if the whole group has ended.
    let _ = group.map(|group| kill_process_group(group, signal));
}
