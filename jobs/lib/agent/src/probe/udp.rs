//! Datagrams to another agent: to count loss, and to compare clocks.

use std::{io, net::SocketAddr, time::Duration};

use keelwatch_results::network::ErrorClass;
use tokio::{
    net::UdpSocket,
    time::{Instant, timeout_at},
};

use super::Prober;
use crate::{
    any_address_like,
    key::Proof,
    now_us,
    protocol::{Mark, ProbeFailure, ProbeResult, Reading},
    wire::Datagram,
};

/// Small bursts, so that the probe cannot overflow a buffer and cause the loss that it measures.
const BURST: usize = 5;
const BURST_WAIT: Duration = Duration::from_millis(10);
const TIME_EXCHANGES: u16 = 16;

/// The socket is not connected, because a host with two addresses may reply from the other one.
struct Echo {
    socket: UdpSocket,
    to: SocketAddr,
    mark: Mark,
    tag: Proof,
}

impl Prober<'_> {
    pub(super) async fn udp(
        &self,
        to: SocketAddr,
        mark: Mark,
        count: u16,
    ) -> Result<ProbeResult, ProbeFailure> {
        let echo = self.echo(to, mark).await?;
        let mut unanswered: Vec<Option<Instant>> = Vec::new();
        let mut echoed = 0u16;
        let mut quickest = None::<Duration>;
        for burst in Vec::from_iter(0..count).chunks(BURST) {
            for sequence in burst {
                unanswered.push(Some(Instant::now()));
                echo.send(*sequence).await?;
            }
            let wait = if unanswered.len() == usize::from(count) { self.timeout / 2 } else { BURST_WAIT };
            let until = Instant::now() + wait;
            while usize::from(echoed) < unanswered.len() {
                let Some(reply) = echo.receive(until).await? else { break };
                if let Some(sent) = unanswered.get_mut(usize::from(reply.sequence)).and_then(Option::take) {
                    echoed += 1;
                    quickest = Some(quickest.map_or(sent.elapsed(), |so_far| so_far.min(sent.elapsed())));
                }
            }
        }
        Ok(ProbeResult {
            reading: Some(Reading::Datagrams(echoed)),
            ..quickest.map(ProbeResult::after).unwrap_or_default()
        })
    }

    /// The peer read its clock between our sending and receiving. Each exchange narrows that further.
    pub(super) async fn time(&self, to: SocketAddr) -> Result<ProbeResult, ProbeFailure> {
        let echo = self.echo(to, fastrand::u64(..)).await?;
        let mut bounds: Option<(i64, i64)> = None;
        for sequence in 0..TIME_EXCHANGES {
            let sent = now_us();
            let until = Instant::now() + self.timeout / 4;
            echo.send(sequence).await?;
            while let Some(reply) = echo.receive(until).await? {
                if reply.sequence == sequence {
                    let low = reply.time_us.saturating_sub(now_us());
                    let high = reply.time_us.saturating_sub(sent);
                    bounds = Some(bounds.map_or((low, high), |(l, h)| (l.max(low), h.min(high))));
                    break;
                }
            }
        }
        let (low_us, high_us) =
            bounds.ok_or_else(|| ProbeFailure::new(ErrorClass::Timeout, "no reply to the time request"))?;
        Ok(ProbeResult::of(Reading::Offset { low_us, high_us }))
    }

    async fn echo(&self, to: SocketAddr, mark: Mark) -> io::Result<Echo> {
        let socket = UdpSocket::bind(any_address_like(to.ip())).await?;
        Ok(Echo { socket, to, mark, tag: Datagram::tag(&self.shared.config.key) })
    }
}

impl Echo {
    async fn send(&self, sequence: u16) -> io::Result<usize> {
        let request = Datagram { is_reply: false, mark: self.mark, sequence, time_us: 0 };
        self.socket.send_to(&request.encode(&self.tag), self.to).await
    }

    async fn receive(&self, until: Instant) -> io::Result<Option<Datagram>> {
        let mut buffer = [0; Datagram::BYTES + 1];
        while let Ok(received) = timeout_at(until, self.socket.recv(&mut buffer)).await {
            match Datagram::decode(&buffer[..received?]) {
                Some((reply, tag)) if reply.is_reply && reply.mark == self.mark && tag == self.tag => {
                    return Ok(Some(reply));
                }
                _ => {}
            }
        }
        Ok(None)
    }
}
