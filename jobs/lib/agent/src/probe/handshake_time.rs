//! The round trip of a TCP handshake, as the kernel timed it. A busy agent cannot add its own delay to that.
#![allow(unsafe_code)]

use std::time::Duration;

use tokio::net::TcpStream;

/// Call this before anything is sent. It returns `None` if a SYN was retransmitted, because that delay is the
/// network's too.
#[cfg(target_os = "linux")]
pub fn of(stream: &TcpStream) -> Option<Duration> {
    use std::os::fd::AsRawFd;

    let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: tcp_info is all integers, so zeros are valid, and the kernel writes at most `length` bytes to it.
    let (status, info) = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        (
            libc::getsockopt(
                stream.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &mut length,
            ),
            info,
        )
    };
    (status == 0 && info.tcpi_rtt > 0 && info.tcpi_total_retrans == 0)
        .then(|| Duration::from_micros(info.tcpi_rtt.into()))
}

#[cfg(not(target_os = "linux"))]
pub fn of(_: &TcpStream) -> Option<Duration> {
    None
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[tokio::test]
    async fn time_that_the_agent_spends_elsewhere_is_not_latency() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let at_once = of(&stream).unwrap();
        std::thread::sleep(Duration::from_millis(100));
        assert_eq!(of(&stream), Some(at_once));
    }
}
