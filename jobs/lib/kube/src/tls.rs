//! Reads the API server's certificate even if it is not trusted. No credentials are sent.

use std::{future::poll_fn, sync::Arc, time::Duration};

use async_recursion::async_recursion as boxed;
use http::Uri;
use hyper_util::client::{
    legacy::connect::{
        HttpConnector,
        proxy::{SocksV5, Tunnel},
    },
    proxy::matcher::Matcher,
};
use jiff::Timestamp;

use k8s_openapi::api::core::v1::Pod;
use keelwatch_x509::{Certificate, ChainRecorder};
use kube::Api;
use rustls::{
    client::danger::ServerCertVerifier,
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tower::{BoxError, Service};

use crate::{Cluster, Error, request::with_deadline, verifier::KubectlVerifier};

/// The span in which the served chain is valid.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ServedCertificate {
    pub not_before: Timestamp,
    pub not_after: Timestamp,
}

impl Cluster {
    /// Fails if anything other than the dates is wrong, so that an untrusted certificate is not blamed on a
    /// clock.
    #[boxed(?Send)]
    pub async fn served_certificate(&self) -> Result<ServedCertificate, Error> {
        let (chain, name) = with_deadline(self.handshake()).await?;
        let dates = common_validity(&parsed(&chain)?);
        if let Some(roots) = &self.config.root_cert {
            let while_valid =
                UnixTime::since_unix_epoch(Duration::from_secs(dates.not_before.as_second().max(0) as u64));
            KubectlVerifier::trusting(roots)
                .map_err(|error| Error::from_transport(&error))?
                .verify_server_cert(&chain[0], &chain[1..], &name, &[], while_valid)
                .map_err(|error| Error::from_transport(&error))?;
        }
        Ok(dates)
    }

    /// Reads the chain on a new connection, whether it is trusted or not.
    #[boxed(?Send)]
    pub async fn served_chain(&self) -> Result<Vec<Certificate>, Error> {
        parsed(&with_deadline(self.handshake()).await?.0)
    }

    async fn handshake(&self) -> Result<(Vec<CertificateDer<'static>>, ServerName<'static>), Error> {
        let url = &self.config.cluster_url;
        let host = self.config.tls_server_name.as_deref().or(url.host()).unwrap_or_default();
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())
            .map_err(|error| Error::from_transport(&error))?;
        let stream = dial(url, self.config.proxy_url.as_ref())
            .await
            .map_err(|error| Error::from_transport(&*error))?;
        Ok((chain_on(stream, name.clone()).await?, name))
    }

    /// Reads the chain that a port of a pod serves for `server_name`, through a port-forward.
    #[boxed(?Send)]
    pub async fn chain_served_by_pod(
        &self,
        (namespace, pod): (&str, &str),
        port: u16,
        server_name: &str,
    ) -> Result<Vec<Certificate>, Error> {
        let name =
            ServerName::try_from(server_name.to_owned()).map_err(|error| Error::from_transport(&error))?;
        let mut forward = with_deadline(async {
            Ok(Api::<Pod>::namespaced(self.client(), namespace).portforward(pod, &[port]).await?)
        })
        .await?;
        let stream =
            forward.take_stream(port).ok_or(Error::Malformed("the port was not forwarded".to_owned()))?;
        let chain = with_deadline(chain_on(stream, name)).await;
        forward.abort();
        parsed(&chain?)
    }
}

async fn chain_on(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    name: ServerName<'static>,
) -> Result<Vec<CertificateDer<'static>>, Error> {
    let recorder = Arc::new(ChainRecorder::default());
    let config = recorder.config().map_err(|error| Error::from_transport(&error))?;
    let handshake = tokio_rustls::TlsConnector::from(Arc::new(config)).connect(name, stream).await;
    match (recorder.chain(), handshake) {
        (Some(chain), _) => Ok(chain.to_vec()),
        (None, Err(error)) => Err(Error::from_transport(&error)),
        (None, Ok(_)) => Err(Error::Malformed("it served no certificate".to_owned())),
    }
}

fn parsed(chain: &[CertificateDer]) -> Result<Vec<Certificate>, Error> {
    chain.iter().map(|der| Certificate::from_der(der).map_err(Error::Malformed)).collect()
}

fn common_validity(chain: &[Certificate]) -> ServedCertificate {
    ServedCertificate {
        not_before: chain.iter().map(|own| own.not_before).max().unwrap_or(Timestamp::MIN),
        not_after: chain.iter().map(|own| own.not_after).min().unwrap_or(Timestamp::MAX),
    }
}

/// Connects by the same route as the client's own connections.
pub(crate) async fn dial(url: &Uri, proxy: Option<&Uri>) -> Result<TcpStream, BoxError> {
    let mut direct = HttpConnector::new();
    direct.enforce_http(false);
    let stream = match proxy {
        None => call(direct, url).await?,
        Some(proxy) if proxy.scheme_str() == Some("http") => {
            let mut tunnel = Tunnel::new(proxy.clone(), direct);
            let route = Matcher::builder().all(proxy.to_string()).build().intercept(url);
            if let Some(login) = route.as_ref().and_then(|route| route.basic_auth()) {
                tunnel = tunnel.with_auth(login.clone());
            }
            call(tunnel, url).await?
        }
        Some(proxy) if proxy.scheme_str() != Some("https") => {
            call(SocksV5::new(proxy.clone(), direct), url).await?
        }
        Some(_) => {
            return Err(rustls::Error::General(
                "the certificate cannot be read through an HTTPS proxy".into(),
            )
            .into());
        }
    };
    Ok(stream.into_inner())
}

async fn call<S: Service<Uri, Error: Into<BoxError>>>(
    mut connector: S,
    url: &Uri,
) -> Result<S::Response, BoxError> {
    poll_fn(|context| connector.poll_ready(context)).await.map_err(Into::into)?;
    connector.call(url.clone()).await.map_err(Into::into)
}
