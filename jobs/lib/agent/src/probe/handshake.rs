//! A TCP handshake as the kernel saw it. A busy agent cannot add its own delay to that.
#![allow(unsafe_code)]

use std::time::Duration;

use tokio::net::TcpStream;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Handshake {
    pub took: Duration,
    /// The first SYN, or its answer, was lost.
    pub was_retried: bool,
}

impl Handshake {
    /// Call this before anything is sent. `elapsed` is how long the agent waited.
    #[cfg(target_os = "linux")]
    pub fn of(stream: &TcpStream, elapsed: Duration) -> Self {
        use std::os::fd::AsRawFd;

        let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
        // SAFETY: tcp_info is all integers, so zeros are valid, and the kernel writes at most `length` bytes to
        // it. If the call fails, the zeros remain.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let fields = (&raw mut info).cast();
            libc::getsockopt(stream.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, fields, &mut length);
            info
        };
        let was_retried = info.tcpi_total_retrans > 0;
        // The kernel's round trip leaves out the wait for a retry, which is the network's delay too.
        let is_timed = info.tcpi_rtt > 0 && !was_retried;
        Self {
            took: if is_timed { Duration::from_micros(info.tcpi_rtt.into()) } else { elapsed },
            was_retried,
        }
    }

    #[cfg(not(target_os = "linux"))]
    pub fn of(_: &TcpStream, elapsed: Duration) -> Self {
        Self { took: elapsed, was_retried: false }
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use socket2::{Domain, Socket, Type};

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    #[tokio::test]
    async fn time_that_the_agent_spends_elsewhere_is_not_latency() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let handshake = Handshake::of(&stream, LONG);
        assert!(handshake.took < LONG && !handshake.was_retried);
    }

    #[tokio::test]
    async fn a_syn_that_a_full_backlog_dropped_is_a_retry() {
        let listener = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        listener.bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        listener.listen(0).unwrap();
        let address = listener.local_addr().unwrap().as_socket().unwrap();
        let _first = TcpStream::connect(address).await.unwrap();
        let make_room = async {
            tokio::time::sleep(Duration::from_millis(300)).await;
            listener.accept().unwrap()
        };
        let (second, _) = tokio::join!(TcpStream::connect(address), make_room);
        assert_eq!(Handshake::of(&second.unwrap(), LONG), Handshake { took: LONG, was_retried: true });
    }
}
