//! A faulty way to a real HTTP server. It tells requests apart by their first line, and passes the rest through.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use axum::serve::Listener;
use serde_json::json;
use tokio::{
    io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream},
    task::{JoinHandle, JoinSet},
    time::sleep,
};

use crate::{RUNTIME, tls::Identity};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    Delay(Duration),
    /// A Kubernetes Status with this code.
    Refuse(u16),
    /// The server gets the start of the request, and the connection ends.
    CutRequest,
    /// The server does what is asked, and the client never hears of it.
    LoseAnswer,
}

/// Given a request's first line.
type Rule = Box<dyn FnMut(&str) -> Option<Fault> + Send>;

struct Shared {
    upstream: SocketAddr,
    tls: Option<Identity>,
    rule: Mutex<Rule>,
    faults: AtomicUsize,
}

pub struct FaultyProxy {
    pub address: SocketAddr,
    shared: Arc<Shared>,
    serving: Mutex<JoinHandle<()>>,
}

impl FaultyProxy {
    /// With `tls`, that is what clients speak. The server is always spoken to in plain HTTP.
    pub fn start(ip: IpAddr, upstream: SocketAddr, tls: Option<Identity>) -> Self {
        let shared =
            Arc::new(Shared { upstream, tls, rule: Mutex::new(Box::new(|_| None)), faults: 0.into() });
        let listener = listen((ip, 0).into());
        let address = listener.local_addr().unwrap();
        Self { address, serving: RUNTIME.spawn(serve(listener, shared.clone())).into(), shared }
    }

    pub fn set(&self, rule: impl FnMut(&str) -> Option<Fault> + Send + 'static) {
        *self.shared.rule.lock().unwrap() = Box::new(rule);
    }

    /// Ends the rule, and returns how many requests it has hit.
    pub fn stop_faults(&self) -> usize {
        self.set(|_| None);
        self.shared.faults.swap(0, Ordering::Relaxed)
    }

    /// Every connection is cut, and new ones are refused for this long.
    pub fn restart(&self, downtime: Duration) {
        let mut serving = self.serving.lock().unwrap();
        serving.abort();
        let _ = RUNTIME.block_on(&mut *serving);
        std::thread::sleep(downtime);
        *serving = RUNTIME.spawn(serve(listen(self.address), self.shared.clone()));
    }
}

impl Drop for FaultyProxy {
    fn drop(&mut self) {
        self.serving.lock().unwrap().abort();
    }
}

fn listen(address: SocketAddr) -> TcpListener {
    let _in_runtime = RUNTIME.enter();
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).and_then(|()| socket.bind(address)).and_then(|()| socket.listen(1024)).unwrap()
}

async fn serve(listener: TcpListener, shared: Arc<Shared>) {
    match &shared.tls {
        Some(identity) => accept_all(identity.listener(listener), &shared).await,
        None => accept_all(listener, &shared).await,
    }
}

async fn accept_all(mut listener: impl Listener, shared: &Arc<Shared>) {
    let mut connections = JoinSet::new();
    loop {
        connections.spawn(relay(listener.accept().await.0, shared.clone()));
    }
}

async fn relay(mut client: impl AsyncRead + AsyncWrite + Unpin, shared: Arc<Shared>) -> io::Result<()> {
    let mut server = TcpStream::connect(shared.upstream).await?;
    server.set_nodelay(true)?;
    let mut up = vec![0; 1 << 16];
    let mut down = vec![0; 1 << 16];
    let mut fault = None;
    loop {
        tokio::select! {
            read = client.read(&mut up) => {
                let bytes = &up[..read?];
                let first_line = String::from_utf8_lossy(bytes.split(|byte| *byte == b'\r').next().unwrap());
                if first_line.ends_with(" HTTP/1.1") {
                    fault = shared.rule.lock().unwrap()(&first_line);
                    shared.faults.fetch_add(fault.is_some().into(), Ordering::Relaxed);
                }
                match fault {
                    _ if bytes.is_empty() => return Ok(()),
                    Some(Fault::Refuse(code)) => return refuse(client, code).await,
                    Some(Fault::CutRequest) => return server.write_all(&bytes[..bytes.len() / 2]).await,
                    Some(Fault::Delay(delay)) => {
                        fault = None;
                        sleep(delay).await;
                    }
                    _ => {}
                }
                server.write_all(bytes).await?;
            }
            read = server.read(&mut down) => match &down[..read?] {
                [] => return client.shutdown().await,
                // Git's server sends its headers before it has updated the branch.
                _ if fault == Some(Fault::LoseAnswer) => {
                    sleep(Duration::from_secs(2)).await;
                    return Ok(());
                }
                bytes => client.write_all(bytes).await.and(client.flush().await)?,
            },
        }
    }
}

async fn refuse(mut client: impl AsyncRead + AsyncWrite + Unpin, code: u16) -> io::Result<()> {
    let message = format!("planted {code}: the user cannot create resource or read it");
    let body = json!({"kind": "Status", "status": "Failure", "code": code, "message": message}).to_string();
    let headers = format!("Retry-After: 1\r\nConnection: close\r\nContent-Length: {}", body.len());
    client.write_all(format!("HTTP/1.1 {code} No\r\n{headers}\r\n\r\n{body}").as_bytes()).await?;
    client.shutdown().await?;
    // To close with a body unread would reset the connection, and the refusal would be lost.
    io::copy(&mut client, &mut io::sink()).await.map(drop)
}
