//! HTTPS requests, with no credentials and no proxy.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use http::{HeaderMap, Request, StatusCode, header};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{body::Bytes, client::conn::http1};
use hyper_util::rt::TokioIo;
use keelwatch_results::network::ErrorClass;
use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

use super::{Handshake, Prober};
use crate::{
    now_us,
    protocol::{Https, ProbeFailure, ProbeResult, Reading},
};

const MAX_BODY_BYTES: usize = 64 << 10;
const MAX_WAIT_US: i64 = 5_000_000;
/// The timer is accurate only to a millisecond or two, so the end of a wait is a busy loop.
const SPIN_US: i64 = 2_500;

static SYSTEM_ROOTS: LazyLock<RootCertStore> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
});

/// Loading the CAs and seeding the generator take a while, which would count as every other probe's latency.
pub fn prepare_tls() {
    LazyLock::force(&SYSTEM_ROOTS);
    let _ = ::aws_lc_rs::rand::fill(&mut [0]);
}

struct Connection {
    sender: http1::SendRequest<Empty<Bytes>>,
    handshake: Handshake,
    _driver: JoinSet<hyper::Result<()>>,
}

impl Prober<'_> {
    pub(super) async fn https(&self, server: &Https) -> Result<ProbeResult, ProbeFailure> {
        let started = Instant::now();
        let mut connection = self.open(server).await?;
        let (status, _) = self.get(&mut connection, server).await?;
        if !server.statuses.is_empty() && !server.statuses.contains(&status.as_u16()) {
            return Err(ProbeFailure::new(
                ErrorClass::Status,
                format!("it answered {status}, not one of {:?}", server.statuses),
            ));
        }
        Ok(self.result_of(Handshake { took: started.elapsed(), ..connection.handshake }))
    }

    pub(super) async fn date(&self, server: &Https, at_us: i64) -> Result<ProbeResult, ProbeFailure> {
        let mut connection = self.open(server).await?;
        // The first request on a connection is slower, and its delay is not the same in both directions.
        self.get(&mut connection, server).await?;
        let wait_us = at_us.saturating_sub(now_us()).clamp(0, MAX_WAIT_US);
        let send = Instant::now() + Duration::from_micros(wait_us as u64);
        sleep(Duration::from_micros((wait_us - SPIN_US).max(0) as u64)).await;
        while Instant::now() < send {
            std::hint::spin_loop();
        }
        let sent_us = now_us();
        let (_, headers) = self.get(&mut connection, server).await?;
        let received_us = now_us();
        let date =
            headers.get(header::DATE).and_then(|date| jiff::fmt::rfc2822::parse(date.to_str().ok()?).ok());
        let date =
            date.ok_or_else(|| ProbeFailure::new(ErrorClass::Other, "the answer has no Date header"))?;
        Ok(ProbeResult::of(Reading::Date {
            sent_us,
            received_us,
            date_us: date.timestamp().as_microsecond(),
        }))
    }

    async fn open(&self, server: &Https) -> Result<Connection, ProbeFailure> {
        let tls_failure =
            |error: &dyn std::fmt::Display| ProbeFailure::new(ErrorClass::Tls, error.to_string());
        let name = server.server_name.as_ref().unwrap_or(&server.host).trim_end_matches('.').to_owned();
        let name = ServerName::try_from(name).map_err(|error| tls_failure(&error))?;
        let connector = tokio_rustls::TlsConnector::from(Arc::new(
            tls_config(server).map_err(|error| tls_failure(&error))?,
        ));
        let (tcp, tcp_handshake) = self.connect_to_host(&server.host, server.port).await?;
        let handshake = async {
            let is_tls_error =
                |error: &std::io::Error| error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>());
            connector
                .connect(name, tcp)
                .await
                .map_err(|e| if is_tls_error(&e) { tls_failure(&e) } else { e.into() })
        };
        let tls =
            self.step(ErrorClass::NoAnswer, "connected, but the TLS handshake timed out", handshake).await?;
        let (sender, connection) = http1::handshake(TokioIo::new(tls)).await.map_err(http_failure)?;
        Ok(Connection { sender, handshake: tcp_handshake, _driver: JoinSet::from_iter([connection]) })
    }

    async fn get(
        &self,
        connection: &mut Connection,
        server: &Https,
    ) -> Result<(StatusCode, HeaderMap), ProbeFailure> {
        let name = server.server_name.as_ref().unwrap_or(&server.host);
        let host = if name.contains(':') { format!("[{name}]") } else { name.clone() };
        let request = Request::get(&server.path)
            .header(header::HOST, if server.port == 443 { host } else { format!("{host}:{}", server.port) })
            .header(header::USER_AGENT, "keelwatch-agent")
            .body(Empty::new())
            .map_err(http_failure)?;
        let exchange = async {
            connection.sender.ready().await.map_err(http_failure)?;
            connection.sender.send_request(request).await.map_err(http_failure)
        };
        let (head, body) =
            self.step(ErrorClass::NoAnswer, "the request got no answer", exchange).await?.into_parts();
        // The body is read only so that the connection can be reused. A long or endless body is not a fault.
        let _ = tokio::time::timeout(self.timeout / 4, Limited::new(body, MAX_BODY_BYTES).collect()).await;
        Ok((head.status, head.headers))
    }
}

fn http_failure(error: impl std::error::Error) -> ProbeFailure {
    ProbeFailure::new(ErrorClass::Other, error.to_string())
}

fn tls_config(server: &Https) -> Result<ClientConfig, rustls::Error> {
    let builder = ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()?;
    if !server.verify {
        return Ok(builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyCertificate))
            .with_no_client_auth());
    }
    let mut roots = SYSTEM_ROOTS.clone();
    roots.add_parsable_certificates(
        CertificateDer::pem_slice_iter(server.ca_pem.as_deref().unwrap_or_default().as_bytes()).flatten(),
    );
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

/// Accepts any certificate, for checks that only test whether TLS works. Nothing secret is sent.
#[derive(Debug)]
struct AnyCertificate;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        aws_lc_rs::default_provider().signature_verification_algorithms.supported_schemes()
    }
}
