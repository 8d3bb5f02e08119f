//! Answering peers. Anyone can reach this port, so everything here is bounded in size and time.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
    task::{AbortHandle, JoinSet},
    time::{sleep, timeout},
};

use crate::{
    AgentState, control,
    key::{self, Proof},
    now_us,
    protocol::Mark,
    wire::{self, ACK, Datagram, FOR_CHALLENGE, FOR_ORDERS, FOR_PROBE, Greeting},
};

const CONNECTION_TIME: Duration = Duration::from_secs(30);
/// Above this limit the oldest connection is closed, so idle connections cannot block a real peer.
const MAX_CONNECTIONS: usize = 512;
const MAX_COORDINATORS: usize = 8;
const MARKS_PER_GENERATION: usize = 20_000;

/// Counts the datagrams received with each recent mark. This shows in which direction a broken path loses
/// packets.
#[derive(Default)]
pub struct Heard(Mutex<[HashMap<Mark, u16>; 2]>);

impl Heard {
    pub fn count(&self, mark: Mark) -> u16 {
        let generations = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        generations
            .iter()
            .filter_map(|counts| counts.get(&mark))
            .fold(0, |sum, count| sum.saturating_add(*count))
    }

    fn note(&self, mark: Mark) {
        let [new, old] = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if new.len() == MARKS_PER_GENERATION {
            *old = std::mem::take(new);
        }
        let count = new.entry(mark).or_default();
        *count = count.saturating_add(1);
    }
}

pub async fn connections(listener: TcpListener, shared: Arc<AgentState>) {
    let mut answering = JoinSet::new();
    let mut coordinators = JoinSet::new();
    let mut oldest_first: Vec<AbortHandle> = Vec::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => {
                    oldest_first.retain(|connection| !connection.is_finished());
                    if oldest_first.len() == MAX_CONNECTIONS {
                        oldest_first.remove(0).abort();
                    }
                    oldest_first.push(answering.spawn(timeout(CONNECTION_TIME, answer(stream, shared.clone()))));
                }
                // The process has probably run out of file descriptors. Some will be free soon.
                Err(_) => sleep(Duration::from_millis(20)).await,
            },
            Some(answered) = answering.join_next() => {
                if let Ok(Ok(Ok(Some(coordinator)))) = answered && coordinators.len() < MAX_COORDINATORS {
                    coordinators.spawn(execute(coordinator, shared.clone()));
                }
            }
            Some(_) = coordinators.join_next() => {}
        }
    }
}

/// Returns the stream if it belongs to a coordinator that has proved that it has the key.
async fn answer(mut stream: TcpStream, shared: Arc<AgentState>) -> io::Result<Option<TcpStream>> {
    let config = &shared.config;
    stream.set_nodelay(true)?;
    let mut bytes = [0; Greeting::BYTES];
    stream.read_exact(&mut bytes).await?;
    let Some(greeting) = Greeting::decode(&bytes) else { return Ok(None) };
    let has_key = greeting.was_made_with(&config.key, &bytes);
    // A client without the key learns only that this is an agent with a different key.
    let name = if has_key { config.name.as_str() } else { "" };
    stream.write_all(&wire::encode_identity(name, greeting.nonce, &config.key)).await?;
    match greeting.purpose {
        FOR_PROBE if has_key => exchange_payloads(&mut stream, greeting).await.map(|()| None),
        FOR_ORDERS if has_key && config.accept_tasks_over_network => {
            let challenge = key::random::<16>();
            let mut proof = Proof::default();
            stream.write_all(&challenge).await?;
            stream.read_exact(&mut proof).await?;
            Ok(config.key.accepts(&proof, FOR_CHALLENGE, &[&challenge]).then_some(stream))
        }
        _ => Ok(None),
    }
}

async fn exchange_payloads(stream: &mut TcpStream, greeting: Greeting) -> io::Result<()> {
    wire::read_payload(stream, greeting.upload).await?;
    stream.write_u8(ACK).await?;
    stream.read_u8().await?;
    wire::write_payload(stream, greeting.download).await
}

async fn execute(mut stream: TcpStream, shared: Arc<AgentState>) {
    // Without keepalive, a coordinator that disappeared would keep its connection slot for ever.
    let keepalive = socket2::TcpKeepalive::new().with_time(Duration::from_secs(60));
    let _ = socket2::SockRef::from(&stream).set_tcp_keepalive(&keepalive);
    let (from, to) = stream.split();
    if let Err(error) = control::execute(from, to, &shared).await {
        tracing::debug!("a coordinator's connection ended: {error}");
    }
}

pub async fn datagrams(socket: UdpSocket, shared: Arc<AgentState>) {
    let tag = Datagram::tag(&shared.config.key);
    let mut buffer = [0; Datagram::BYTES + 1];
    loop {
        let Ok((length, peer)) = socket.recv_from(&mut buffer).await else { continue };
        if let Some((request, given)) = Datagram::decode(&buffer[..length])
            && given == tag
            && !request.is_reply
        {
            let reply = Datagram { is_reply: true, time_us: now_us(), ..request };
            // A reply that cannot be sent is packet loss, which the sender counts.
            let _ = socket.send_to(&reply.encode(&tag), peer).await;
            shared.heard.note(request.mark);
            shared.patrols.note_datagram(request.mark);
        }
    }
}
