//! Writes to stderr from a thread of its own, so that a reader that stalls cannot hold up a deadline.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::{self, Sender},
    },
    time::Duration,
};

const MAX_QUEUED_BYTES: usize = 32 << 20;

type Write = Box<dyn FnOnce() + Send>;

static QUEUE: OnceLock<Sender<Write>> = OnceLock::new();
static QUEUED_BYTES: AtomicUsize = AtomicUsize::new(0);
static DROPPED_LINES: AtomicUsize = AtomicUsize::new(0);

/// Until this is called, `submit` writes at once.
pub fn start() {
    QUEUE.get_or_init(|| {
        let (sender, receiver) = mpsc::channel::<Write>();
        std::thread::spawn(move || receiver.into_iter().for_each(|write| write()));
        sender
    });
}

pub fn submit(bytes: usize, write: impl FnOnce() + Send + 'static) {
    let Some(queue) = QUEUE.get() else { return write() };
    if QUEUED_BYTES.load(Relaxed) > MAX_QUEUED_BYTES {
        DROPPED_LINES.fetch_add(1, Relaxed);
        return;
    }
    QUEUED_BYTES.fetch_add(bytes, Relaxed);
    let _ = queue.send(Box::new(move || {
        write();
        QUEUED_BYTES.fetch_sub(bytes, Relaxed);
    }));
}

/// Waits until what was submitted is written, and then says how much was dropped.
pub fn flush(limit: Duration) {
    let Some(queue) = QUEUE.get() else { return };
    let is_written = || {
        let (done, waiting) = mpsc::channel();
        queue.send(Box::new(move || _ = done.send(()))).is_ok() && waiting.recv_timeout(limit).is_ok()
    };
    if is_written()
        && let dropped @ 1.. = DROPPED_LINES.swap(0, Relaxed)
    {
        tracing::warn!("{dropped} lines were cut from the log, because nothing was reading it");
        is_written();
    }
}
