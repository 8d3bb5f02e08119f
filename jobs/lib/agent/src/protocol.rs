//! The messages between a coordinator and an agent: one line of JSON in each direction.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use keelwatch_results::network::ErrorClass;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::patrol::Poll;

/// Raised whenever an agent and a coordinator of different versions could misunderstand each other.
pub const VERSION: u32 = 1;
/// Raised when agents learn something that an older one would ignore. During an upgrade, the new command sweeps
/// with the installed image.
pub const REVISION: u32 = 3;
pub const MAX_TASKS: usize = 1_000;
const MAX_LINE_BYTES: u64 = 4 << 20;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Hello,
    Run(Batch),
    /// The answer is a `patrol::Report`. It needs revision 2.
    Watch(Poll),
    /// Ends this watch's patrol. There is no answer.
    EndWatch(u32),
}

/// The answer to `Request::Hello`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
    #[serde(default)]
    pub revision: u32,
    pub name: String,
    /// The search domains in the agent's `resolv.conf`.
    #[serde(default)]
    pub search_domains: Vec<String>,
}

/// The answer is one `ProbeResult` for each task, in order.
#[derive(Debug, Serialize, Deserialize)]
pub struct Batch {
    /// The coordinator's `REVISION`. An older coordinator is sent no reading that it does not know.
    #[serde(default)]
    pub revision: u32,
    /// The timeout for each step of a probe.
    pub timeout_ms: u64,
    pub tasks: Vec<Task>,
}

/// The coordinator chooses a mark to identify each sender's traffic. The low half is the sender's number.
pub type Mark = u64;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    /// Connect to another agent, have it prove that it is `name`, and send a payload each way.
    Peer {
        to: SocketAddr,
        name: Option<String>,
        mark: Mark,
    },
    /// Find the largest payload that gets to another agent, or from it.
    Bracket {
        to: SocketAddr,
        mark: Mark,
        upload: bool,
    },
    /// Have another agent echo datagrams.
    Udp {
        to: SocketAddr,
        mark: Mark,
        count: u16,
    },
    /// How many datagrams with this mark arrived here.
    Heard {
        mark: Mark,
    },
    /// How long this agent has waited for a CPU since it started. It needs revision 3.
    Waited,
    Ping {
        to: IpAddr,
    },
    Connect {
        host: String,
        port: u16,
    },
    Https(Https),
    /// Look a name up. With `expect`, that address must be in the answer.
    Lookup {
        name: String,
        expect: Option<IpAddr>,
        /// Ask this server in place of those in `resolv.conf`. It needs revision 1.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        server: Option<SocketAddr>,
        /// The name must not resolve. It needs revision 1.
        #[serde(default)]
        must_not_exist: bool,
    },
    /// Exchange timestamps with another agent.
    Time {
        to: SocketAddr,
    },
    /// Read a server's `Date` header, with the request sent at a given time by this agent's clock.
    Date {
        server: Https,
        at_us: i64,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Https {
    pub host: String,
    pub port: u16,
    pub path: String,
    /// The name that the certificate must have, if that is not `host`.
    pub server_name: Option<String>,
    pub verify: bool,
    /// CAs to trust in addition to the system's.
    pub ca_pem: Option<String>,
    /// Any status is accepted if this is empty.
    pub statuses: Vec<u16>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProbeResult {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<ProbeFailure>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latency_us: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reading: Option<Reading>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ProbeFailure {
    pub class: ErrorClass,
    pub detail: String,
}

/// What a task measured, besides latency.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reading {
    /// The number of datagrams that were echoed or received.
    Datagrams(u16),
    /// The highest number of times that one DNS query had to be sent.
    Attempts(u16),
    /// The connection was made only after its SYN was sent again.
    SynRetried,
    /// The time spent waiting for a CPU. A kernel that does not count it gives no reading.
    WaitedMs(u64),
    /// Payload sizes, in bytes.
    Bracket {
        passes: u32,
        stalls: u32,
    },
    /// The peer's clock minus this agent's.
    Offset {
        low_us: i64,
        high_us: i64,
    },
    Date {
        sent_us: i64,
        received_us: i64,
        date_us: i64,
    },
}

impl ProbeFailure {
    pub fn new(class: ErrorClass, detail: impl Into<String>) -> Self {
        Self { class, detail: detail.into() }
    }
}

impl From<io::Error> for ProbeFailure {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        let class = match error.kind() {
            ConnectionRefused => ErrorClass::Refused,
            TimedOut => ErrorClass::Timeout,
            HostUnreachable | NetworkUnreachable | NetworkDown | AddrNotAvailable => ErrorClass::Unreachable,
            ConnectionReset | ConnectionAborted | BrokenPipe | UnexpectedEof => ErrorClass::Reset,
            PermissionDenied => ErrorClass::Blocked,
            _ => ErrorClass::Other,
        };
        Self::new(class, error.to_string())
    }
}

/// Returns `None` at the end of the stream.
pub(crate) async fn read_message<T: DeserializeOwned>(
    from: &mut (impl AsyncBufRead + Unpin),
) -> io::Result<Option<T>> {
    let mut line = Vec::new();
    if from.take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await? == 0 {
        return Ok(None);
    }
    serde_json::from_slice(&line).map(Some).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

pub(crate) async fn write_message(
    to: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line).await?;
    to.flush().await
}
