//! A proxy keeps the anchors that it started with, and renews its certificate at 70% of its life.

use std::{
    env,
    sync::{Arc, RwLock},
    time::{Duration, SystemTime},
};

use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    client::Resumption,
    pki_types::{PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::{Failure, POLL, certificates, end_of, identity, identity_of, provider, root_store};

const INBOUND_PORT: u16 = 4143;
const ADMIN_PORT: u16 = 4191;
const CALL_EVERY: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(5);

struct Proxy {
    anchors: Arc<RootCertStore>,
    /// The PEM of its chain and its key.
    own: RwLock<String>,
}

pub async fn run() {
    let anchors = root_store(&variable("LINKERD2_PROXY_IDENTITY_TRUST_ANCHORS"));
    let proxy = Arc::new(Proxy { anchors, own: RwLock::default() });
    let mut renew_in = proxy.renew().await;
    // Its readiness probe connects to the admin port.
    for port in [INBOUND_PORT, ADMIN_PORT] {
        tokio::spawn(Arc::clone(&proxy).serve(TcpListener::bind(("0.0.0.0", port)).await.unwrap()));
    }
    if let Ok(server) = env::var("CALLS") {
        tokio::spawn(Arc::clone(&proxy).keep_calling(server));
    }
    loop {
        sleep(renew_in).await;
        renew_in = proxy.renew().await;
    }
}

impl Proxy {
    /// Tries until it has a certificate, and returns when the next is due.
    async fn renew(&self) -> Duration {
        let request = format!(
            "{} {}\n",
            variable("LINKERD2_PROXY_IDENTITY_LOCAL_NAME"),
            variable("CERTIFICATE_SECONDS")
        );
        loop {
            let ask = async {
                let pem = match is_identitys_own() {
                    true => exchange(TcpStream::connect(identity::ADDRESS).await?, &request).await?,
                    false => {
                        let tcp = TcpStream::connect((variable("IDENTITY_ADDRESS"), INBOUND_PORT)).await?;
                        let config = ClientConfig::builder_with_provider(provider())
                            .with_safe_default_protocol_versions()?
                            .with_root_certificates(self.anchors.clone())
                            .with_no_client_auth();
                        exchange(
                            connect(config, tcp, &identity_of("linkerd-identity", "linkerd")).await?,
                            &request,
                        )
                        .await?
                    }
                };
                Ok::<_, Failure>((end_of(&pem)?.duration_since(SystemTime::now())?, pem))
            };
            match timeout(PATIENCE, ask).await {
                Ok(Ok((life, pem))) => {
                    *self.own.write().unwrap() = pem;
                    return life * 7 / 10;
                }
                failure => eprintln!("no certificate: {:?}", failure.map(|it| it.map(drop))),
            }
            sleep(POLL).await;
        }
    }

    async fn serve(self: Arc<Self>, listener: TcpListener) {
        while let Ok((tcp, _)) = listener.accept().await {
            let proxy = Arc::clone(&self);
            tokio::spawn(async move { timeout(PATIENCE, proxy.answer(tcp)).await });
        }
    }

    /// A client may have no certificate yet, but one that it shows must verify.
    async fn answer(&self, tcp: TcpStream) -> Result<(), Failure> {
        let own = self.own.read().unwrap().clone();
        let clients = WebPkiClientVerifier::builder_with_provider(self.anchors.clone(), provider())
            .allow_unauthenticated()
            .build()?;
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(clients);
        let config =
            config.with_single_cert(certificates(&own), PrivateKeyDer::from_pem_slice(own.as_bytes())?)?;
        let mut tls = TlsAcceptor::from(Arc::new(config)).accept(tcp).await?;
        if is_identitys_own() {
            tokio::io::copy_bidirectional(&mut tls, &mut TcpStream::connect(identity::ADDRESS).await?)
                .await?;
        } else {
            let answer = if tls.get_ref().1.peer_certificates().is_some() { "ok" } else { "anonymous" };
            tls.read_u8().await?;
            tls.write_all(answer.as_bytes()).await?;
        }
        Ok(tls.shutdown().await?)
    }

    /// Sends the outcome of each call to the test: `ok`, `unreachable: …` or `handshake: …`.
    async fn keep_calling(self: Arc<Self>, server: String) {
        let reports = UdpSocket::bind("0.0.0.0:0").await.unwrap();
        let mut ticks = tokio::time::interval(CALL_EVERY);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let outcome = match timeout(PATIENCE, TcpStream::connect((server.as_str(), INBOUND_PORT))).await {
                Ok(Ok(tcp)) => match timeout(PATIENCE, self.call(tcp)).await {
                    Ok(Ok(answer)) if answer == "ok" => answer,
                    Ok(Err(error)) if !is_from_tls(&error) => format!("unreachable: {error}"),
                    Err(late) => format!("unreachable: {late}"),
                    Ok(failure) => format!("handshake: {failure:?}"),
                },
                failure => format!("unreachable: {failure:?}"),
            };
            drop(reports.send_to(outcome.as_bytes(), variable("REPORT_TO")).await);
        }
    }

    async fn call(&self, tcp: TcpStream) -> Result<String, Failure> {
        let own = self.own.read().unwrap().clone();
        let config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(self.anchors.clone());
        let config = config
            .with_client_auth_cert(certificates(&own), PrivateKeyDer::from_pem_slice(own.as_bytes())?)?;
        exchange(connect(config, tcp, &identity_of("default", &variable("_pod_ns"))).await?, "\n").await
    }
}

async fn connect(
    mut config: ClientConfig,
    tcp: TcpStream,
    name: &str,
) -> Result<impl AsyncRead + AsyncWrite + Unpin + use<>, Failure> {
    config.resumption = Resumption::disabled();
    Ok(TlsConnector::from(Arc::new(config)).connect(name.to_owned().try_into()?, tcp).await?)
}

async fn exchange(mut stream: impl AsyncRead + AsyncWrite + Unpin, request: &str) -> Result<String, Failure> {
    stream.write_all(request.as_bytes()).await?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await?;
    Ok(answer)
}

/// A certificate that either side refuses is an error of rustls. A pod that has just gone is not.
fn is_from_tls(error: &Failure) -> bool {
    let inner = error.downcast_ref::<std::io::Error>().and_then(std::io::Error::get_ref);
    inner.is_some_and(|inner| inner.is::<rustls::Error>())
}

fn is_identitys_own() -> bool {
    variable("_pod_sa") == "linkerd-identity"
}

fn variable(name: &str) -> String {
    env::var(name).unwrap()
}
