//! Serves `/metrics` for Prometheus.

use std::{convert::Infallible, future::pending, time::Duration};

use anyhow::{Context, Result};
use futures::{StreamExt, stream::FuturesUnordered};
use hyper::{
    Request, Response, StatusCode, body::Incoming, header, server::conn::http1, service::service_fn,
};
use hyper_util::rt::TokioIo;
use keelwatch_report::render_watch_metrics;
use tokio::{
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};

use super::session::{Session, as_it_stands};
use crate::settings::ListenAddress;

const CONNECTION_TIME: Duration = Duration::from_secs(10);
const MAX_CONNECTIONS: usize = 32;

pub async fn listen(address: Option<&ListenAddress>) -> Result<Option<TcpListener>> {
    let Some(ListenAddress(choices)) = address else { return Ok(None) };
    let listener = TcpListener::bind(&choices[..]).await;
    let listener = listener.with_context(|| format!("--metrics-address: cannot listen on {}", choices[0]))?;
    tracing::info!("Serving http://{}/metrics", listener.local_addr()?);
    Ok(Some(listener))
}

impl Session<'_> {
    pub async fn serve_metrics<T>(&self, listener: Option<TcpListener>) -> T {
        let Some(listener) = listener else { return pending().await };
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                    Ok((stream, _)) => connections.push(self.answer(stream)),
                    // The process has probably run out of file descriptors.
                    Err(_) => sleep(Duration::from_millis(100)).await,
                },
                Some(()) = connections.next() => {}
            }
        }
    }

    async fn answer(&self, stream: TcpStream) {
        let respond = service_fn(async |request: Request<Incoming>| {
            Ok::<_, Infallible>(self.response(request.uri().path()))
        });
        let serving = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), respond);
        if let Ok(Err(error)) = timeout(CONNECTION_TIME, serving).await {
            tracing::debug!("a request for metrics failed: {error}");
        }
    }

    fn response(&self, path: &str) -> Response<String> {
        let (status, body) = match path {
            "/metrics" => {
                // While two watches overlap, the findings are those of the one on duty.
                let run = self.is_on_duty().then(|| as_it_stands(&self.result_so_far()));
                (StatusCode::OK, self.watch.with_counters(|edges| render_watch_metrics(run.as_ref(), edges)))
            }
            _ => (StatusCode::NOT_FOUND, "Only /metrics is served here.\n".to_owned()),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        response
            .headers_mut()
            .insert(header::CONTENT_TYPE, header::HeaderValue::from_static("text/plain; version=0.0.4"));
        response
    }
}
