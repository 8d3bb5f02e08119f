//! What a local step prints: logged up to a limit, with the end kept for the report of a failure.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
};

use keelwatch_results::text::{count, printable};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

use super::{MAX_OUTPUT_BYTES, TAIL_LINES};

const MAX_LINE_BYTES: u64 = 16 << 10;
const MAX_LOGGED_LINES: usize = 10_000;
const MAX_LOGGED_BYTES: usize = 2 << 20;
/// Deadlines are checked on the same thread, so the reader gives way this often.
const LINES_BETWEEN_PAUSES: usize = 100;

#[derive(Default)]
pub struct Transcript {
    label: String,
    is_quiet: bool,
    lines: Cell<usize>,
    bytes: Cell<usize>,
    unlogged_lines: Cell<usize>,
    tail: RefCell<VecDeque<Vec<u8>>>,
    stdout: RefCell<Vec<u8>>,
}

impl Transcript {
    /// A quiet transcript is logged at the debug level.
    pub fn new(label: &str, is_quiet: bool) -> Self {
        Self { label: printable(label), is_quiet, ..Self::default() }
    }

    pub async fn read(&self, pipe: Option<impl AsyncRead + Unpin>, keeps_output: bool) {
        let Some(mut pipe) = pipe.map(BufReader::new) else { return };
        let mut line = Vec::new();
        while (&mut pipe).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await.is_ok_and(|read| read > 0) {
            if keeps_output && self.stdout.borrow().len() <= MAX_OUTPUT_BYTES {
                self.stdout.borrow_mut().extend_from_slice(&line);
            }
            self.add(std::mem::take(&mut line));
            if self.lines.get().is_multiple_of(LINES_BETWEEN_PAUSES) {
                tokio::task::yield_now().await;
            }
        }
    }

    /// Logs the end of what was over the limit. Returns the output that was kept, and the last lines.
    pub fn finish(&self) -> (Vec<u8>, String) {
        let tail = Vec::from_iter(self.tail.borrow().iter().map(|line| as_text(line)));
        let shown = self.unlogged_lines.get().min(tail.len());
        let cut = self.unlogged_lines.get() - shown;
        if cut > 0 {
            self.log(&format!("[{} cut from the log]", count(cut, "line")));
        }
        tail[tail.len() - shown..].iter().for_each(|line| self.log(line));
        (self.stdout.take(), tail.join("\n"))
    }

    fn add(&self, line: Vec<u8>) {
        self.lines.update(|lines| lines + 1);
        self.bytes.update(|bytes| bytes.saturating_add(line.len()));
        if self.lines.get() <= MAX_LOGGED_LINES && self.bytes.get() <= MAX_LOGGED_BYTES {
            self.log(&as_text(&line));
        } else {
            if self.unlogged_lines.get() == 0 {
                self.log("[The log of this try is full. Its last lines follow when it ends]");
            }
            self.unlogged_lines.update(|lines| lines + 1);
        }
        let mut tail = self.tail.borrow_mut();
        tail.push_back(line);
        if tail.len() > TAIL_LINES {
            tail.pop_front();
        }
    }

    fn log(&self, text: &str) {
        match self.is_quiet {
            true => tracing::debug!("{} | {text}", self.label),
            false => tracing::info!("{} | {text}", self.label),
        }
    }
}

fn as_text(line: &[u8]) -> String {
    printable(String::from_utf8_lossy(line).trim_end())
}
