//! The node's side of a `NodeTask`: the input of `keelwatch on-node`, and how it responds.

use std::{
    cell::OnceCell,
    io::{self, Write},
    sync::mpsc::{self, Receiver},
    time::Duration,
};

use keelwatch_input::files::variable;

/// Where a task sees the node's files, and the Secret's.
pub const HOST_MOUNT: &str = "/host";
pub const SECRET_MOUNT: &str = "/keys";
pub(crate) const NODE_ADDRESS_VARIABLE: &str = "KEELWATCH_NODE_ADDRESS";
pub const ORDER_VARIABLE: &str = "KEELWATCH_ORDER";

/// The prefixes of the lines on a task's stdout.
pub(crate) const QUESTION: &str = "keelwatch-question ";
pub(crate) const ANSWER: &str = "keelwatch-answer ";
const NO_MORE_QUESTIONS: &str = "keelwatch-no-more-questions";
/// A container runtime splits longer lines, and could then put a line of stderr between the parts.
const ANSWER_LINE_CHARS: usize = 8_000;
const REPLY_TIME: Duration = Duration::from_secs(30);

pub struct OnNode {
    pub address: String,
    /// `NodeTask::order`.
    pub order: String,
    /// The coordinator's replies, if it has attached to stdin.
    replies: OnceCell<Option<Receiver<String>>>,
}

impl OnNode {
    /// Returns `None` outside a Job that keelwatch started.
    pub fn from_environment() -> Option<Self> {
        Some(Self {
            address: variable(NODE_ADDRESS_VARIABLE)?,
            order: variable(ORDER_VARIABLE).unwrap_or_default(),
            replies: OnceCell::new(),
        })
    }

    /// `question` is one line. The result is `None` if no reply came.
    pub fn ask(&self, question: &str) -> io::Result<Option<String>> {
        let Some(replies) = self.replies() else { return Ok(None) };
        print_line(&format!("{QUESTION}{question}"))?;
        Ok(replies.recv_timeout(REPLY_TIME).ok())
    }

    /// Lets the coordinator detach before a restart of the kubelet would cut it off.
    pub fn end_questions(&self) -> io::Result<()> {
        self.replies().map_or(Ok(()), |_| print_line(NO_MORE_QUESTIONS))
    }

    /// `answer` is one line, which `Fleet::run_task` returns.
    pub fn answer(&self, answer: &str) -> io::Result<()> {
        let chars: Vec<_> = answer.chars().collect();
        chars
            .chunks(ANSWER_LINE_CHARS)
            .try_for_each(|part| print_line(&format!("{ANSWER}{}", String::from_iter(part))))
    }

    /// The coordinator sends an empty line once it has attached. A Job with no stdin reads end-of-file
    /// immediately.
    fn replies(&self) -> Option<&Receiver<String>> {
        let wait_for_the_coordinator = || {
            let (sender, lines) = mpsc::channel();
            std::thread::spawn(move || {
                io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
            });
            lines.recv_timeout(REPLY_TIME).is_ok().then_some(lines)
        };
        self.replies.get_or_init(wait_for_the_coordinator).as_ref()
    }
}

fn print_line(line: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    writeln!(stdout, "{line}")?;
    stdout.flush()
}
