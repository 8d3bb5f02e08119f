//! A loopback HTTP server that keeps every request, and answers with a function.

use std::sync::{Arc, Mutex};

use axum::{Router, body::Body, extract::Request, http::HeaderMap, response::Response};
use serde_json::Value;
use tokio::task::JoinHandle;

use crate::RUNTIME;

#[derive(Debug, Clone)]
pub struct Asked {
    pub method: String,
    pub path: String,
    pub query: String,
    pub headers: HeaderMap,
    pub body: Value,
    pub at: std::time::Instant,
}

#[derive(Clone)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Value,
}

pub struct WebServer {
    pub url: String,
    asked: Arc<Mutex<Vec<Asked>>>,
    task: JoinHandle<()>,
}

impl Reply {
    pub fn new(status: u16, body: Value) -> Self {
        Self { status, headers: Vec::new(), body }
    }

    pub fn with(mut self, header: &'static str, value: impl ToString) -> Self {
        self.headers.push((header, value.to_string()));
        self
    }
}

impl Asked {
    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }
}

impl WebServer {
    pub fn start(answer: impl Fn(&Asked) -> Reply + Send + Sync + 'static) -> Self {
        Self::start_on("127.0.0.1", answer)
    }

    pub fn start_on(address: &str, answer: impl Fn(&Asked) -> Reply + Send + Sync + 'static) -> Self {
        let listener = RUNTIME.block_on(tokio::net::TcpListener::bind((address, 0))).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let asked = Arc::new(Mutex::new(Vec::new()));
        let answer = Arc::new(answer);
        let log = Arc::clone(&asked);
        let handle = async move |request: Request| {
            let (head, body) = request.into_parts();
            let body = serde_json::from_slice(&axum::body::to_bytes(body, usize::MAX).await.unwrap())
                .unwrap_or_default();
            let path = head.uri.path().to_owned();
            let query = head.uri.query().unwrap_or_default().to_owned();
            let asked = Asked {
                method: head.method.to_string(),
                path,
                query,
                headers: head.headers,
                body,
                at: std::time::Instant::now(),
            };
            let reply = answer(&asked);
            log.lock().unwrap().push(asked);
            let response = reply
                .headers
                .iter()
                .fold(Response::builder(), |response, (name, value)| response.header(*name, value));
            response.status(reply.status).body(Body::from(reply.body.to_string())).unwrap()
        };
        let task =
            RUNTIME.spawn(async { axum::serve(listener, Router::new().fallback(handle)).await.unwrap() });
        Self { url, asked, task }
    }

    /// The requests since this was last called.
    pub fn take(&self) -> Vec<Asked> {
        std::mem::take(&mut self.asked.lock().unwrap())
    }
}

impl Drop for WebServer {
    fn drop(&mut self) {
        self.task.abort();
    }
}
