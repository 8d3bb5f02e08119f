//! A watch that survives dropped connections and expired versions, and reports when each event arrived.
//!
//! kube's own watcher hides reconnections, after which old events look new. Timing measurements must
//! distinguish them.

use std::{collections::VecDeque, time::Duration};

use http::Method;
use http_body_util::BodyExt;
use kube::client::Body;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, timeout};

use crate::{Cluster, Collection, Error, ListVersion, request::with_deadline};

/// Events this soon after connecting are taken to be the backlog.
const BACKLOG_TIME: Duration = Duration::from_millis(200);
const RECONNECT_PAUSE: Duration = Duration::from_millis(300);
const MAX_EVENT_BYTES: usize = 16 << 20;

#[derive(Debug)]
pub enum WatchEvent<T> {
    /// `arrived` is `None` for a change that happened while the watch was not connected.
    Changed {
        object: T,
        arrived: Option<Instant>,
    },
    Deleted(T),
    /// The watch's resourceVersion had expired. This is everything that exists now.
    Relisted(Vec<T>),
}

pub struct Watch<'a, T> {
    cluster: &'a Cluster,
    collection: &'a Collection,
    max_silence: Duration,
    /// This is `None` once the resourceVersion has expired.
    version: Option<String>,
    connection: Option<Connection>,
    ready: VecDeque<WatchEvent<T>>,
}

struct Connection {
    body: Body,
    opened: Instant,
    partial_line: Vec<u8>,
}

impl<'a, T: DeserializeOwned> Watch<'a, T> {
    /// A connection that is silent for `max_silence` is presumed dead and replaced.
    pub fn new(
        cluster: &'a Cluster,
        collection: &'a Collection,
        from: ListVersion,
        max_silence: Duration,
    ) -> Self {
        Self {
            cluster,
            collection,
            max_silence,
            version: Some(from.0),
            connection: None,
            ready: VecDeque::new(),
        }
    }

    /// Retries transient failures for ever, so the caller must set a deadline.
    pub async fn next(&mut self) -> Result<WatchEvent<T>, Error> {
        loop {
            if let Some(event) = self.ready.pop_front() {
                return Ok(event);
            }
            let Err(error) = self.advance().await else { continue };
            self.connection = None;
            if error.is_status(410) {
                self.version = None;
            } else if !error.is_transient() {
                return Err(error);
            }
            tracing::debug!("reconnecting the watch on {}: {error}", self.collection);
            match error {
                Error::Status { retry_after: Some(wait), .. } => sleep(wait).await,
                _ => sleep(RECONNECT_PAUSE).await,
            }
        }
    }

    async fn advance(&mut self) -> Result<(), Error> {
        match (&self.version, &mut self.connection) {
            (None, _) => {
                let (objects, version) = self.cluster.list(self.collection).await?;
                self.version = Some(version.0);
                self.ready.push_back(WatchEvent::Relisted(objects));
            }
            (Some(version), None) => {
                let parameters =
                    [("watch", "true"), ("allowWatchBookmarks", "true"), ("resourceVersion", version)];
                let body =
                    with_deadline(self.cluster.open(Method::GET, &self.collection.url(&parameters), None))
                        .await?
                        .into_body();
                self.connection = Some(Connection { body, opened: Instant::now(), partial_line: Vec::new() });
            }
            (Some(_), Some(connection)) => {
                let lines = timeout(self.max_silence, connection.whole_lines()).await;
                let lines = lines.map_err(|_| Error::TimedOut(self.max_silence))??;
                let arrived = Some(Instant::now()).filter(|now| *now > connection.opened + BACKLOG_TIME);
                for line in lines.split(|byte| *byte == b'\n').filter(|line| !line.trim_ascii().is_empty()) {
                    self.accept(line, arrived)?;
                }
            }
        }
        Ok(())
    }

    fn accept(&mut self, line: &[u8], arrived: Option<Instant>) -> Result<(), Error> {
        #[derive(Deserialize)]
        struct Event<'a> {
            r#type: &'a str,
            #[serde(borrow)]
            object: &'a RawValue,
        }
        /// What any object, bookmark or error status may have.
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Common {
            metadata: Meta,
            code: u16,
            message: String,
        }
        #[derive(Default, Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Meta {
            resource_version: Option<String>,
        }

        let malformed = |error: serde_json::Error| Error::Malformed(error.to_string());
        let event: Event = serde_json::from_slice(line).map_err(malformed)?;
        let common: Common = serde_json::from_str(event.object.get()).map_err(malformed)?;
        let object = || serde_json::from_str(event.object.get()).map_err(malformed);
        match event.r#type {
            "ADDED" | "MODIFIED" => self.ready.push_back(WatchEvent::Changed { object: object()?, arrived }),
            "DELETED" => self.ready.push_back(WatchEvent::Deleted(object()?)),
            "ERROR" => return Err(Error::from_status(common.code, &common.message, None)),
            _ => {}
        }
        self.version = common.metadata.resource_version.or(self.version.take());
        Ok(())
    }
}

impl Connection {
    async fn whole_lines(&mut self) -> Result<Vec<u8>, Error> {
        loop {
            let frame =
                self.body.frame().await.ok_or_else(|| Error::Transport("the watch ended".to_owned()))??;
            let Some(data) = frame.data_ref() else { continue };
            let Some(last_newline) = data.iter().rposition(|byte| *byte == b'\n') else {
                self.partial_line.extend_from_slice(data);
                if self.partial_line.len() > MAX_EVENT_BYTES {
                    return Err(Error::Malformed("a watch event is too large".to_owned()));
                }
                continue;
            };
            let mut lines = std::mem::replace(&mut self.partial_line, data[last_newline + 1..].to_vec());
            lines.extend_from_slice(&data[..last_newline]);
            return Ok(lines);
        }
    }
}
