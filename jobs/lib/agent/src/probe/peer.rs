//! Probing another agent over TCP.

use std::net::SocketAddr;

use futures::future::join_all;
use keelwatch_results::{network::ErrorClass, text};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};

use super::{Handshake, Prober};
use crate::{
    protocol::{Mark, ProbeFailure, ProbeResult, Reading},
    wire::{self, ACK, FOR_PROBE, Greeting, PAYLOAD_BYTES, PeerIdentity},
};

/// This many sizes are tried at once. Each round costs a timeout, and three rounds narrow 16 KiB to a few
/// bytes.
const SIZES_PER_ROUND: u32 = 15;
const BRACKET_ROUNDS: usize = 4;
/// A payload this small is no larger than the greeting that got through.
const KNOWN_TO_PASS: u32 = 32;

impl Prober<'_> {
    pub(super) async fn peer(
        &self,
        to: SocketAddr,
        name: Option<&str>,
        mark: Mark,
    ) -> Result<ProbeResult, ProbeFailure> {
        self.exchange(to, name, mark, [PAYLOAD_BYTES; 2]).await.map(|handshake| self.result_of(handshake))
    }

    pub(super) async fn bracket(&self, to: SocketAddr, mark: Mark, upload: bool) -> ProbeResult {
        let mut passes = KNOWN_TO_PASS;
        let mut stalls = PAYLOAD_BYTES;
        for _ in 0..BRACKET_ROUNDS {
            let stride = (stalls - passes).div_ceil(SIZES_PER_ROUND + 1);
            let sizes: Vec<u32> = (passes + stride..stalls).step_by(stride as usize).collect();
            let try_size =
                |size: &u32| self.exchange(to, None, mark, if upload { [*size, 1] } else { [1, *size] });
            let results = join_all(sizes.iter().map(try_size)).await;
            // The largest success is trusted over a smaller failure, which may be a lost packet.
            let largest =
                sizes.iter().zip(results).filter(|(_, result)| result.is_ok()).map(|(size, _)| *size).max();
            passes = largest.unwrap_or(passes);
            stalls = sizes.into_iter().find(|size| *size > passes).unwrap_or(stalls);
        }
        ProbeResult::of(Reading::Bracket { passes, stalls })
    }

    async fn exchange(
        &self,
        to: SocketAddr,
        name: Option<&str>,
        mark: Mark,
        [upload, download]: [u32; 2],
    ) -> Result<Handshake, ProbeFailure> {
        let key = &self.shared.config.key;
        let (stream, handshake) = self.connect(to).await?;
        let mut stream = BufReader::with_capacity(512, stream);

        let greeting = Greeting { purpose: FOR_PROBE, mark, nonce: fastrand::u64(..), upload, download };
        let greet = async {
            stream.write_all(&greeting.encode(key)).await?;
            wire::read_identity(&mut stream, greeting.nonce, key).await
        };
        let timeout = text::duration(self.timeout.as_millis() as i64);
        let no_response = format!("connected, but no response within {timeout}");
        let impostor = match self.step(ErrorClass::NoAnswer, &no_response, greet).await? {
            PeerIdentity::Proven(given) if name.is_none_or(|name| name == given) => None,
            PeerIdentity::Proven(given) => Some(format!("{given} answered")),
            PeerIdentity::OtherKey => Some("an agent of another run answered".to_owned()),
            PeerIdentity::NotAnAgent => Some("something that is not an agent answered".to_owned()),
        };
        if let Some(who) = impostor {
            return Err(ProbeFailure::new(ErrorClass::WrongPeer, format!("{who} at {to}")));
        }

        let send = async {
            wire::write_payload(&mut stream, upload).await?;
            stream.read_u8().await
        };
        self.step(ErrorClass::UploadStalled, "small packets pass, but a large payload to it stalls", send)
            .await?;
        let receive = async {
            stream.write_u8(ACK).await?;
            wire::read_payload(&mut stream, download).await
        };
        self.step(
            ErrorClass::DownloadStalled,
            "small packets pass, but a large payload from it stalls",
            receive,
        )
        .await?;
        Ok(handshake)
    }
}
