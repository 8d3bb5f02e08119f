//! One ICMP echo.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use keelwatch_results::network::ErrorClass;
use socket2::{Domain, Protocol, Socket, Type};
use tokio::{net::UdpSocket, time::Instant};

use super::Prober;
use crate::protocol::{ProbeFailure, ProbeResult};

const NOT_PERMITTED: &str =
    "ICMP sockets are not permitted: the sysctl net.ipv4.ping_group_range must include the agent's group";

impl Prober<'_> {
    pub(super) async fn ping(&self, to: IpAddr) -> Result<ProbeResult, ProbeFailure> {
        let socket = open(to).map_err(cannot_open)?;
        socket.connect(SocketAddr::new(to, 0)).await?;
        let (request_type, reply_type) = if to.is_ipv4() { (8, 0) } else { (128, 129) };
        let nonce = fastrand::u64(..).to_be_bytes();
        let started = Instant::now();
        socket.send(&echo_request(request_type, nonce)).await?;
        let reply = async {
            let mut buffer = [0; 128];
            loop {
                // A raw socket puts the IP header first, so the message is found from the end.
                let length = socket.recv(&mut buffer).await?;
                if buffer[..length]
                    .last_chunk::<16>()
                    .is_some_and(|icmp| icmp[0] == reply_type && icmp[8..] == nonce)
                {
                    return io::Result::Ok(ProbeResult::after(started.elapsed()));
                }
            }
        };
        self.step(ErrorClass::Timeout, "no reply to the ping", reply).await
    }
}

/// Tries an unprivileged ICMP socket first. Root may be allowed only a raw socket.
fn open(to: IpAddr) -> io::Result<UdpSocket> {
    let (domain, protocol) =
        if to.is_ipv4() { (Domain::IPV4, Protocol::ICMPV4) } else { (Domain::IPV6, Protocol::ICMPV6) };
    let socket = Socket::new(domain, Type::DGRAM, Some(protocol))
        .or_else(|_| Socket::new(domain, Type::RAW, Some(protocol)))?;
    socket.set_nonblocking(true)?;
    UdpSocket::from_std(socket.into())
}

/// Whatever the cause, nothing was sent, so nothing is known about the network.
fn cannot_open(error: io::Error) -> ProbeFailure {
    let denied = error.kind() == io::ErrorKind::PermissionDenied;
    ProbeFailure::new(
        ErrorClass::CouldNotRun,
        if denied { NOT_PERMITTED.to_owned() } else { error.to_string() },
    )
}

fn echo_request(kind: u8, nonce: [u8; 8]) -> [u8; 16] {
    let mut packet = [0; 16];
    packet[0] = kind;
    packet[8..].copy_from_slice(&nonce);
    let sum: u32 = packet.as_chunks().0.iter().map(|word| u32::from(u16::from_be_bytes(*word))).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    packet[2..4].copy_from_slice(&(!((folded + (folded >> 16)) as u16)).to_be_bytes());
    packet
}
