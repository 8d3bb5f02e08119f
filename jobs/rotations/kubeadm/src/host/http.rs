//! HTTPS requests from a host, each on a new connection.

use std::{io, time::Duration};

use jiff::{SignedDuration, Timestamp};
use keelwatch_kube::causes;
use keelwatch_x509::{
    Bundle, KeyType, PrivateKey, Subject,
    issue::{Authority, Usage},
};
use reqwest::{Certificate, Client, Identity, RequestBuilder, redirect::Policy};
use serde_json::Value;

const TIMEOUT: Duration = Duration::from_secs(5);

pub struct Https(Client);

/// What became of a request.
pub enum Answer {
    Status(u16, Vec<u8>),
    /// The server ended the handshake, as one does that rejects the client's certificate.
    Rejected,
}

impl Https {
    /// With no `trusted` CAs, any server is accepted. `client` is the PEM of a certificate and its key.
    pub fn new(trusted: Option<&Bundle>, client: Option<&[u8]>) -> Result<Self, String> {
        let build = || {
            let cas = trusted.iter().flat_map(|cas| cas.iter()).map(|ca| Certificate::from_der(&ca.der));
            let mut builder = Client::builder()
                .no_proxy()
                .http1_only()
                .redirect(Policy::none())
                .pool_max_idle_per_host(0)
                .timeout(TIMEOUT)
                .tls_certs_only(cas.collect::<Result<Vec<_>, _>>()?)
                .tls_danger_accept_invalid_certs(trusted.is_none());
            if let Some(pem) = client {
                builder = builder.identity(Identity::from_pem(pem)?);
            }
            builder.build()
        };
        build().map(Self).map_err(|error| root_cause(&error))
    }

    /// A client of `ca` whose certificate exists only in this process, and expires in a minute.
    pub fn probing(trusted: Option<&Bundle>, ca: &Authority, subject: &Subject) -> Result<Self, String> {
        Self::new(trusted, Some(probe_client(ca, subject)?.as_bytes()))
    }

    pub fn get(&self, url: &str, headers: &[(&str, &str)]) -> Result<Answer, String> {
        send(
            headers.iter().fold(self.0.get(url), |request, (name, value)| request.header(*name, *value)),
            url,
        )
    }

    /// A POST if there is a body. Any answer but a success is an error.
    pub fn json(&self, url: &str, body: Option<&Value>) -> Result<Value, String> {
        let request = body.map_or_else(|| self.0.get(url), |body| self.0.post(url).json(body));
        match send(request, url)? {
            Answer::Status(200..300, body) => {
                serde_json::from_slice(&body).map_err(|_| format!("{url} did not answer in JSON"))
            }
            Answer::Status(code, _) => Err(format!("{url} answered {code}")),
            Answer::Rejected => Err(format!("{url} rejected the client's certificate")),
        }
    }

    /// POSTs an empty object, and hands the answer to `receive` as it arrives.
    pub fn stream(
        &self,
        url: &str,
        limit: Duration,
        mut receive: impl FnMut(&[u8]) -> Result<(), String>,
    ) -> Result<(), String> {
        let failed = |error: reqwest::Error| format!("{url}: {}", root_cause(&error));
        block_on(async {
            let sent = self.0.post(url).body("{}").timeout(limit).send().await;
            let mut response = sent.and_then(|response| response.error_for_status()).map_err(failed)?;
            while let Some(chunk) = response.chunk().await.map_err(failed)? {
                receive(&chunk)?;
            }
            Ok(())
        })
    }
}

impl Answer {
    /// Whether the server took the client for who it claimed to be.
    pub fn is_authenticated(&self) -> bool {
        !matches!(self, Self::Rejected | Self::Status(401, _))
    }

    pub fn is_ok(&self) -> bool {
        matches!(self, Self::Status(200, _))
    }
}

pub fn probe_client(ca: &Authority, subject: &Subject) -> Result<String, String> {
    let key = PrivateKey::generate(KeyType::Ecdsa(256))?;
    let now = Timestamp::now();
    let certificate = ca.issue(subject, Usage::Client, &key, [now, now + SignedDuration::from_mins(1)])?;
    Ok(certificate.to_pem() + &key.expose_pem())
}

/// A host and a port as a URL writes them.
pub fn authority((host, port): (String, u16)) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

pub fn block_on<T>(work: impl Future<Output = Result<T, String>>) -> Result<T, String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.map_err(|error| error.to_string())?.block_on(work)
}

fn send(request: RequestBuilder, url: &str) -> Result<Answer, String> {
    block_on(async {
        let exchange = async {
            let response = request.send().await?;
            Ok::<_, reqwest::Error>(Answer::Status(
                response.status().as_u16(),
                response.bytes().await?.to_vec(),
            ))
        };
        match exchange.await {
            Err(error) if is_a_rejection(&error) => Ok(Answer::Rejected),
            other => other.map_err(|error| format!("{url}: {}", root_cause(&error))),
        }
    })
}

/// In TLS 1.3 the client is already writing when the alert is sent, so it may see only that the connection was cut.
fn is_a_rejection(error: &reqwest::Error) -> bool {
    causes(error).any(|cause| {
        let kind = cause.downcast_ref::<io::Error>().map(io::Error::kind);
        matches!(cause.downcast_ref(), Some(rustls::Error::AlertReceived(_)))
            || matches!(kind, Some(io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe))
    })
}

fn root_cause(error: &reqwest::Error) -> String {
    causes(error).last().map(ToString::to_string).unwrap_or_default()
}
