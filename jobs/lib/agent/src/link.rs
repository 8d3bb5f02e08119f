//! The coordinator's end of the connection to one agent.

use std::{io, net::SocketAddr, time::Duration};

use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::TcpStream,
    time::timeout,
};

use crate::{
    Key,
    patrol::{Poll, Report},
    protocol::{
        Batch, Hello, MAX_TASKS, ProbeResult, REVISION, Request, Task, VERSION, read_message, write_message,
    },
    wire::{self, FOR_CHALLENGE, FOR_ORDERS, Greeting, PeerIdentity},
};

/// An agent may be waiting for its port to be free before it answers.
const HELLO_TIME: Duration = Duration::from_secs(30);
const POLL_TIME: Duration = Duration::from_secs(5);
const ANSWER_SLACK: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("{0}")]
    Io(io::Error),
    #[error("it did not answer in time")]
    TimedOut,
    #[error("it closed the connection")]
    Closed,
    #[error("it answered an earlier request")]
    OutOfStep,
    #[error("it is not a keelwatch agent")]
    NotAnAgent,
    #[error("it has another token")]
    OtherKey,
    #[error("it speaks version {0} of the agent protocol, and this keelwatch speaks {VERSION}")]
    OtherVersion(u32),
}

impl From<io::Error> for LinkError {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Closed } else { Self::Io(error) }
    }
}

pub struct Link {
    from: BufReader<Box<dyn AsyncRead + Unpin>>,
    to: Box<dyn AsyncWrite + Unpin>,
    hello: Hello,
}

impl Link {
    /// Connects over a stream that only the agent's owner can open, such as its stdin and stdout.
    pub async fn over(
        from: impl AsyncRead + Unpin + 'static,
        to: impl AsyncWrite + Unpin + 'static,
    ) -> Result<Self, LinkError> {
        let unknown =
            Hello { version: VERSION, revision: 0, name: String::new(), search_domains: Vec::new() };
        let mut link = Self { from: BufReader::new(Box::new(from)), to: Box::new(to), hello: unknown };
        link.hello = link.ask(&Request::Hello, HELLO_TIME).await?;
        if link.hello.version == VERSION {
            Ok(link)
        } else {
            Err(LinkError::OtherVersion(link.hello.version))
        }
    }

    /// Connects to the agent's port. Each side proves that it has the key, but the traffic after that is not
    /// encrypted.
    pub async fn connect(address: SocketAddr, key: &Key, time_limit: Duration) -> Result<Self, LinkError> {
        let connect = async {
            let mut stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            let greeting =
                Greeting { purpose: FOR_ORDERS, mark: 0, nonce: fastrand::u64(..), upload: 0, download: 0 };
            stream.write_all(&greeting.encode(key)).await?;
            match wire::read_identity(&mut stream, greeting.nonce, key).await? {
                PeerIdentity::Proven(_) => {}
                PeerIdentity::OtherKey => return Err(LinkError::OtherKey),
                PeerIdentity::NotAnAgent => return Err(LinkError::NotAnAgent),
            }
            let mut challenge = [0; 16];
            stream.read_exact(&mut challenge).await?;
            stream.write_all(&key.prove(FOR_CHALLENGE, &[&challenge])).await?;
            let (from, to) = stream.into_split();
            Self::over(from, to).await
        };
        timeout(time_limit, connect).await.unwrap_or(Err(LinkError::TimedOut))
    }

    pub fn hello(&self) -> &Hello {
        &self.hello
    }

    /// Returns one outcome for each task. `step` is the timeout of each step of a probe. After an error, drop
    /// the link.
    pub async fn run(&mut self, tasks: Vec<Task>, step: Duration) -> Result<Vec<ProbeResult>, LinkError> {
        let mut outcomes = Vec::with_capacity(tasks.len());
        let mut tasks = tasks.into_iter().peekable();
        while tasks.peek().is_some() {
            let batch = Batch {
                revision: REVISION,
                timeout_ms: step.as_millis() as u64,
                tasks: tasks.by_ref().take(MAX_TASKS).collect(),
            };
            let count = batch.tasks.len();
            // The slowest task has about ten steps, and those that time out run a few hundred at a time.
            let time_limit = ANSWER_SLACK + step * (10 + count as u32 / 100);
            let answers: Vec<ProbeResult> = self.ask(&Request::Run(batch), time_limit).await?;
            if answers.len() != count {
                return Err(LinkError::NotAnAgent);
            }
            outcomes.extend(answers);
        }
        Ok(outcomes)
    }

    /// After an error, drop the link.
    pub async fn poll(&mut self, poll: Poll) -> Result<Report, LinkError> {
        let serial = poll.serial;
        let report: Report = self.ask(&Request::Watch(poll), POLL_TIME).await?;
        if report.serial == serial { Ok(report) } else { Err(LinkError::OutOfStep) }
    }

    /// An agent that does not get this ends the patrol by itself, later.
    pub async fn end_watch(mut self, watch: u32) {
        let _ = timeout(POLL_TIME, write_message(&mut self.to, &Request::EndWatch(watch))).await;
    }

    async fn ask<T: DeserializeOwned>(
        &mut self,
        request: &Request,
        time_limit: Duration,
    ) -> Result<T, LinkError> {
        let exchange = async {
            write_message(&mut self.to, request).await?;
            read_message(&mut self.from).await?.ok_or(LinkError::Closed)
        };
        timeout(time_limit, exchange).await.unwrap_or(Err(LinkError::TimedOut))
    }
}
