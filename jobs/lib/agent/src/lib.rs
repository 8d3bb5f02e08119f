//! The agent that runs on a node. It answers its peers' probes, and runs the probes that its coordinator
//! requests.
//!
//! It has no Kubernetes client and decides nothing. `Link` is the coordinator's end of the connection.

mod answer;
mod control;
pub mod faults;
pub mod fuzzing;
mod key;
mod link;
pub mod patrol;
mod probe;
pub mod protocol;
mod starvation;
mod wire;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
};

pub use key::Key;
pub use link::{Link, LinkError};
use socket2::{Domain, Socket, Type};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, UdpSocket},
    task::JoinSet,
};

use crate::{answer::Heard, patrol::Patrols};

pub const DEFAULT_PORT: u16 = 12990;

/// Every peer of a large cluster may connect at once.
const BACKLOG: i32 = 4096;
const UDP_BUFFER_BYTES: usize = 2 << 20;

#[derive(Clone)]
pub struct AgentConfig {
    /// The name that the agent reports to its peers.
    pub name: String,
    pub key: Key,
    /// Whether a coordinator that has the key may send tasks to the agent's port.
    pub accept_tasks_over_network: bool,
    /// The folder with `resolv.conf` and `hosts`.
    pub etc: PathBuf,
}

struct AgentState {
    config: AgentConfig,
    heard: Heard,
    patrols: Patrols,
}

/// Answers on its sockets until it is dropped.
pub struct Agent {
    shared: Arc<AgentState>,
    listeners: JoinSet<()>,
}

impl Agent {
    pub fn new(config: AgentConfig) -> Self {
        let state = AgentState { config, heard: Heard::default(), patrols: Patrols::default() };
        Self { shared: Arc::new(state), listeners: JoinSet::new() }
    }

    /// Listens on TCP and UDP, and returns the address. With port 0, the kernel picks a free port.
    pub fn listen(&mut self, address: SocketAddr) -> io::Result<SocketAddr> {
        let (tcp, udp) = bind(address)?;
        let address = tcp.local_addr()?;
        self.listeners.spawn(answer::connections(tcp, self.shared.clone()));
        self.listeners.spawn(answer::datagrams(udp, self.shared.clone()));
        Ok(address)
    }

    /// Runs the coordinator's tasks from a stream that needs no key, such as stdin, until the stream closes.
    pub async fn execute(&self, from: impl AsyncRead + Unpin, to: impl AsyncWrite + Unpin) -> io::Result<()> {
        control::execute(from, to, &self.shared).await
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.shared.patrols.stop_all();
    }
}

fn bind(address: SocketAddr) -> io::Result<(TcpListener, UdpSocket)> {
    // A port that the kernel picked for TCP may be taken for UDP.
    let tries = if address.port() == 0 { 20 } else { 1 };
    (1..tries).fold(bind_once(address), |bound, _| bound.or_else(|_| bind_once(address)))
}

fn bind_once(address: SocketAddr) -> io::Result<(TcpListener, UdpSocket)> {
    let open = |kind: Type| {
        let socket = Socket::new(Domain::for_address(address), kind, None)?;
        socket.set_nonblocking(true)?;
        // Each family has its own socket, so that one cannot answer for the other.
        if address.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        io::Result::Ok(socket)
    };
    let tcp = open(Type::STREAM)?;
    tcp.set_reuse_address(true)?;
    tcp.bind(&address.into())?;
    tcp.listen(BACKLOG)?;
    let udp = open(Type::DGRAM)?;
    udp.set_recv_buffer_size(UDP_BUFFER_BYTES)
        .unwrap_or_else(|error| tracing::debug!("small UDP buffer: {error}"));
    udp.bind(&tcp.local_addr()?)?;
    Ok((TcpListener::from_std(tcp.into())?, UdpSocket::from_std(udp.into())?))
}

/// A local address of the same family as `peer`, for the kernel to fill in.
fn any_address_like(peer: IpAddr) -> SocketAddr {
    SocketAddr::new(if peer.is_ipv4() { [0; 4].into() } else { [0; 16].into() }, 0)
}

fn now_us() -> i64 {
    jiff::Timestamp::now().as_microsecond()
}
