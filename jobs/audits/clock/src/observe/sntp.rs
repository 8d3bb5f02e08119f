//! One SNTP exchange (RFC 4330), timed on the audit's own timeline.

use std::{
    fmt, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    str::FromStr,
    time::Duration,
};

use keelwatch_input::host_and_port;
use tokio::{
    net::{UdpSocket, lookup_host},
    time::timeout,
};

use crate::bounds::{Bounds, Micros, SECOND};

const DEFAULT_PORT: u16 = 123;
const TRIES: usize = 3;
const ANSWER_TIMEOUT: Duration = Duration::from_millis(1_500);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(6);

const PACKET_BYTES: usize = 48;
const VERSION_4_CLIENT: u8 = 4 << 3 | 3;
const SERVER_MODE: u8 = 4;
const LEAP_UNSYNCHRONISED: u8 = 3;
const MAX_STRATUM: u8 = 15;
const SECONDS_FROM_1900_TO_1970: i64 = 2_208_988_800;

/// `HOST`, `HOST:PORT`, or an IPv6 address, in brackets if it has a port.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NtpServer {
    host: String,
    port: u16,
}

impl FromStr for NtpServer {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = host_and_port(text, Some(DEFAULT_PORT)).map(|(host, port)| Self { host, port });
        parsed.ok_or_else(|| format!("{text:?} is not HOST or HOST:PORT"))
    }
}

impl fmt::Display for NtpServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            DEFAULT_PORT => f.write_str(&self.host),
            port if self.host.contains(':') => write!(f, "[{}]:{port}", self.host),
            port => write!(f, "{}:{port}", self.host),
        }
    }
}

/// Returns the server's clock minus the clock that `now` reads.
pub async fn query(server: &NtpServer, now: impl Fn() -> Micros) -> Result<Bounds, String> {
    let lookup = timeout(LOOKUP_TIMEOUT, lookup_host((server.host.as_str(), server.port))).await;
    let addresses: Vec<_> =
        lookup.map_err(|_| "the DNS lookup timed out")?.map_err(|e| e.to_string())?.collect();
    let mut problem = "the DNS lookup returned no address".to_owned();
    for address in addresses.iter().cycle().take(TRIES) {
        problem = match timeout(ANSWER_TIMEOUT, exchange(*address, &now)).await {
            // A server that answers with a refusal is not asked again.
            Ok(Ok(answer)) => return answer,
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer to {TRIES} requests"),
        };
    }
    Err(problem)
}

async fn exchange(address: SocketAddr, now: impl Fn() -> Micros) -> io::Result<Result<Bounds, String>> {
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(address).await?;
    // The server echoes the transmit time, so a random one ties its answer to this request.
    let nonce = fastrand::u64(1..);
    let mut packet = [0; PACKET_BYTES];
    packet[0] = VERSION_4_CLIENT;
    packet[40..].copy_from_slice(&nonce.to_be_bytes());
    let sent = now();
    socket.send(&packet).await?;
    loop {
        let length = socket.recv(&mut packet).await?;
        if let Some(answer) = read_answer(&packet[..length], nonce, sent, now()) {
            return Ok(answer);
        }
    }
}

/// Returns `None` if the packet is not an answer to this request.
pub fn read_answer(
    packet: &[u8],
    nonce: u64,
    sent: Micros,
    received: Micros,
) -> Option<Result<Bounds, String>> {
    let packet: &[u8; PACKET_BYTES] = packet.first_chunk()?;
    let field = |at: usize, bytes: usize| {
        packet[at..at + bytes].iter().fold(0, |value, byte| value << 8 | u64::from(*byte))
    };
    let leap = packet[0] >> 6;
    let mode = packet[0] & 7;
    let stratum = packet[1];
    if mode != SERVER_MODE || field(24, 8) != nonce {
        return None;
    }
    let server_received = field(32, 8);
    let server_sent = field(40, 8);
    Some(if stratum == 0 && packet[12..16].iter().all(u8::is_ascii_uppercase) {
        Err(format!("it refused, with the code {}", packet[12..16].escape_ascii()))
    } else if leap == LEAP_UNSYNCHRONISED
        || !(1..=MAX_STRATUM).contains(&stratum)
        || server_received == 0
        || server_sent == 0
    {
        Err("it is not synchronised".to_owned())
    } else {
        // Root delay and dispersion, in 16.16 seconds, bound the server's own error.
        let own_error = ((field(4, 4) / 2 + field(8, 4)) as Micros * SECOND) >> 16;
        Ok(Bounds::new(
            unix_time(server_sent) - received - own_error,
            unix_time(server_received) - sent + own_error,
        ))
    })
}

/// NTP seconds wrap in 2036. A value with the top bit clear is counted from 2036, which works until 2104.
fn unix_time(timestamp: u64) -> Micros {
    let seconds = (timestamp >> 32) as i64;
    let fraction = (timestamp & 0xffff_ffff) as i64;
    let era = if seconds < 1 << 31 { 1 << 32 } else { 0 };
    (seconds + era - SECONDS_FROM_1900_TO_1970) * SECOND + ((fraction * SECOND) >> 32)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NONCE: u64 = 7;

    fn answer(first_byte: u8, stratum: u8, unix_seconds: i64) -> [u8; PACKET_BYTES] {
        let time = ((unix_seconds + SECONDS_FROM_1900_TO_1970) as u64) << 32 | 1 << 31;
        let mut packet = [0; PACKET_BYTES];
        packet[..2].copy_from_slice(&[first_byte, stratum]);
        for (at, value) in [(24, NONCE), (32, time), (40, time)] {
            packet[at..at + 8].copy_from_slice(&value.to_be_bytes());
        }
        packet
    }

    #[test]
    fn the_offset_is_bounded_by_the_round_trip_before_and_after_2036() {
        for now in [1_800_000_000, 2_200_000_000] {
            let read = read_answer(&answer(0x24, 2, now + 30), NONCE, now * SECOND, now * SECOND + 20_000);
            assert_eq!(read, Some(Ok(Bounds::new(30_480_000, 30_500_000))));
        }
    }

    #[test]
    fn an_unsynchronised_or_refusing_server_is_no_reference() {
        let mut refusal = answer(0x24, 0, 1);
        refusal[12..16].copy_from_slice(b"RATE");
        for (packet, reason) in [
            (answer(0xe4, 2, 1), "not synchronised"),
            (answer(0x24, 16, 1), "not synchronised"),
            (refusal, "RATE"),
        ] {
            assert!(read_answer(&packet, NONCE, 0, 1).unwrap().unwrap_err().contains(reason));
        }
    }

    #[test]
    fn a_short_packet_or_the_answer_to_another_request_is_ignored() {
        assert_eq!(read_answer(&answer(0x24, 2, 1)[..47], NONCE, 0, 1), None);
        assert_eq!(read_answer(&answer(0x24, 2, 1), NONCE + 1, 0, 1), None);
    }

    #[test]
    fn servers_are_written_as_people_write_them() {
        for text in ["ntp.example", "ntp.example:1123", "127.0.0.1", "::1", "[::1]:1123"] {
            assert_eq!(text.parse::<NtpServer>().unwrap().to_string(), text);
        }
        for text in ["", "ntp://ntp.example", "a b", "host:port"] {
            assert!(text.parse::<NtpServer>().is_err(), "{text}");
        }
    }
}
