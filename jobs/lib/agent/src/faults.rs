//! A relay in front of an agent that simulates network faults without root. The demo and the tests use it.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use crate::{
    any_address_like, bind,
    protocol::Mark,
    wire::{Datagram, Greeting},
};

const RELAY_TIME: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Default)]
pub struct Faults {
    /// All traffic from these senders is dropped. A sender is identified by its position among the hosts,
    /// sorted by name.
    pub drop_from: Vec<u32>,
    /// A larger write towards the agent is dropped, with everything that follows it.
    pub max_bytes_in: Option<usize>,
    /// The same limit, for writes from the agent.
    pub max_bytes_out: Option<usize>,
    /// Every datagram whose number is a multiple of this is dropped.
    pub lose_one_in: Option<u16>,
    /// Of this many connections, one is closed at once.
    pub close_one_in: Option<u64>,
    /// Connections are closed at once between these two times after the start.
    pub outage: Option<(Duration, Duration)>,
}

/// Relays until it is dropped.
pub struct Relay {
    pub address: SocketAddr,
    _tasks: JoinSet<()>,
}

impl Relay {
    pub fn start(agent: SocketAddr, faults: Faults) -> io::Result<Self> {
        let (tcp, udp) = bind(SocketAddr::new(agent.ip(), 0))?;
        let address = tcp.local_addr()?;
        let faults = Arc::new(faults);
        let mut tasks = JoinSet::new();
        tasks.spawn(relay_connections(tcp, agent, faults.clone()));
        tasks.spawn(relay_datagrams(Arc::new(udp), agent, faults));
        Ok(Self { address, _tasks: tasks })
    }
}

impl Faults {
    fn drops(&self, mark: Mark) -> bool {
        self.drop_from.contains(&(mark as u32))
    }
}

async fn relay_connections(listener: TcpListener, agent: SocketAddr, faults: Arc<Faults>) {
    let started = Instant::now();
    let mut relaying = JoinSet::new();
    let mut accepted = 0u64;
    while let Ok((client, _)) = listener.accept().await {
        while relaying.try_join_next().is_some() {}
        accepted += 1;
        let is_in_outage = faults.outage.is_some_and(|(from, to)| (from..to).contains(&started.elapsed()));
        if !is_in_outage && faults.close_one_in.is_none_or(|n| !accepted.is_multiple_of(n)) {
            relaying.spawn(timeout(RELAY_TIME, relay_connection(client, agent, faults.clone())));
        }
    }
}

async fn relay_connection(mut client: TcpStream, agent: SocketAddr, faults: Arc<Faults>) -> io::Result<()> {
    let mut greeting = [0; Greeting::BYTES];
    client.read_exact(&mut greeting).await?;
    if Greeting::decode(&greeting).is_some_and(|greeting| faults.drops(greeting.mark)) {
        return drop_traffic().await;
    }
    let mut agent = TcpStream::connect(agent).await?;
    agent.set_nodelay(true).and(client.set_nodelay(true))?;
    agent.write_all(&greeting).await?;
    let (from_client, to_client) = client.split();
    let (from_agent, to_agent) = agent.split();
    tokio::try_join!(
        copy(from_client, to_agent, faults.max_bytes_in),
        copy(from_agent, to_client, faults.max_bytes_out)
    )?;
    Ok(())
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    max_bytes: Option<usize>,
) -> io::Result<()> {
    let mut buffer = vec![0; 32 << 10];
    loop {
        match from.read(&mut buffer).await? {
            0 => return to.shutdown().await,
            length if max_bytes.is_some_and(|max| length > max) => return drop_traffic().await,
            length => to.write_all(&buffer[..length]).await?,
        }
    }
}

/// Holds the connection open and passes nothing.
async fn drop_traffic() -> io::Result<()> {
    sleep(RELAY_TIME).await;
    Ok(())
}

async fn relay_datagrams(socket: Arc<UdpSocket>, agent: SocketAddr, faults: Arc<Faults>) {
    let mut buffer = [0; Datagram::BYTES];
    let mut relaying = JoinSet::new();
    while let Ok((length, client)) = socket.recv_from(&mut buffer).await {
        while relaying.try_join_next().is_some() {}
        let Some((datagram, _)) = Datagram::decode(&buffer[..length]) else { continue };
        if faults.drops(datagram.mark)
            || faults.lose_one_in.is_some_and(|n| datagram.sequence.is_multiple_of(n))
        {
            continue;
        }
        let socket = socket.clone();
        let mut bytes = buffer;
        relaying.spawn(timeout(Duration::from_secs(2), async move {
            let upstream = UdpSocket::bind(any_address_like(agent.ip())).await?;
            upstream.send_to(&bytes, agent).await?;
            upstream.recv(&mut bytes).await?;
            socket.send_to(&bytes, client).await
        }));
    }
}
