//! Requests and paged lists, into whatever slim type the caller needs.

use std::{sync::atomic::Ordering, time::Duration};

use async_recursion::async_recursion as boxed;
use http::{Method, Request, Response, header};
use http_body_util::{BodyExt, Limited};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Namespace, Pod, ServiceAccount};
use kube::client::Body;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use crate::{Cluster, Collection, Error, ObjectRef};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// How long to retry while the API server throttles requests or returns errors.
const RETRY_BUDGET: Duration = Duration::from_secs(15);
/// How long to retry when the API server has stopped accepting connections.
const RESTART_BUDGET: Duration = Duration::from_secs(45);
/// How long to retry when the API server has never answered. A wrong address is then more likely than a
/// restart.
const CONNECT_BUDGET: Duration = Duration::from_secs(5);
const WARM_UP_BUDGET: Duration = Duration::from_secs(8);
const MIN_CLOCK_CORRECTION: SignedDuration = SignedDuration::from_secs(5);
const PAGE_SIZE: &str = "500";
const MAX_PAGES: usize = 2_000;
const MAX_BODY_BYTES: usize = 256 << 20;
const LIST_RESTARTS: usize = 3;

/// The resourceVersion from which a watch continues a list.
#[derive(Debug, Clone)]
pub struct ListVersion(pub(crate) String);

#[derive(Deserialize)]
struct Page<T> {
    metadata: PageMeta,
    items: Option<Vec<T>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PageMeta {
    resource_version: String,
    r#continue: String,
}

impl Cluster {
    /// Returns `None` if there is no such object.
    pub async fn get<T: DeserializeOwned>(&self, object: &ObjectRef) -> Result<Option<T>, Error> {
        match self.request(Method::GET, &object.path, None).await {
            Err(error) if error.is_status(404) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Only one page's JSON is held at a time.
    pub async fn list<T: DeserializeOwned>(
        &self,
        collection: &Collection,
    ) -> Result<(Vec<T>, ListVersion), Error> {
        self.list_as(collection, |item: T| item).await
    }

    /// Keeps only what `keep` returns for each object.
    pub async fn list_as<T: DeserializeOwned, U>(
        &self,
        collection: &Collection,
        keep: impl Fn(T) -> U,
    ) -> Result<(Vec<U>, ListVersion), Error> {
        let mut items = Vec::new();
        let mut next = String::new();
        let mut restarts = 0;
        for _ in 0..MAX_PAGES {
            let url = collection.url(&[("limit", PAGE_SIZE), ("continue", &next)]);
            match self.request::<Page<T>>(Method::GET, &url, None).await {
                Ok(page) => {
                    items.extend(page.items.into_iter().flatten().map(&keep));
                    next = page.metadata.r#continue;
                    if next.is_empty() {
                        return Ok((items, ListVersion(page.metadata.resource_version)));
                    }
                }
                // The snapshot behind the pages was compacted away.
                Err(error) if error.is_status(410) && restarts < LIST_RESTARTS => {
                    items = Vec::new();
                    next = String::new();
                    restarts += 1;
                }
                Err(error) => return Err(error),
            }
        }
        Err(Error::Malformed(format!("the list of {collection} has more than {MAX_PAGES} pages")))
    }

    /// The UID of kube-system, which lasts as long as the cluster does.
    #[boxed(?Send)]
    pub async fn uid(&self) -> Result<Option<String>, Error> {
        let namespace = self.get::<Namespace>(&ObjectRef::cluster_scoped::<Namespace>("kube-system")).await?;
        Ok(namespace.and_then(|namespace| namespace.metadata.uid))
    }

    /// Returns the `Date` header of one cheap request, which is never retried. Error responses have the
    /// header too.
    #[boxed(?Send)]
    pub async fn date(&self) -> Result<Option<Timestamp>, Error> {
        with_deadline(async {
            let response = self.send(Method::GET, "/version", None).await?;
            let date = response.headers().get(header::DATE).and_then(|date| date.to_str().ok());
            let date =
                date.and_then(|date| jiff::fmt::rfc2822::parse(date).ok()).map(|date| date.timestamp());
            // Reading to the end lets the next request use the same connection.
            read_body(response).await?;
            Ok(date)
        })
        .await
    }

    /// Returns what to add to this machine's clock to get the API server's, if they clearly differ. Results
    /// are ordered by their start, so a result dated by a fast clock would hide later ones.
    pub async fn clock_correction(&self) -> SignedDuration {
        let asked = Timestamp::now();
        let Ok(Some(date)) = self.date().await else { return SignedDuration::ZERO };
        let at_least = date.duration_since(Timestamp::now());
        let at_most = date.duration_since(asked);
        if at_least > MIN_CLOCK_CORRECTION || at_most < -MIN_CLOCK_CORRECTION {
            at_least
        } else {
            SignedDuration::ZERO
        }
    }

    /// Creates an object whose name only we use, so a conflict means that an earlier try created it.
    pub async fn create<T: DeserializeOwned>(
        &self,
        collection: &Collection,
        name: &str,
        object: &Value,
    ) -> Result<T, Error> {
        match self.create_new(collection, object).await {
            Err(error) if error.is_status(409) => self.get(&collection.object(name)).await?.ok_or(error),
            other => other,
        }
    }

    /// Fails with a conflict if the object exists.
    pub async fn create_new<T: DeserializeOwned>(
        &self,
        collection: &Collection,
        object: &Value,
    ) -> Result<T, Error> {
        self.request(Method::POST, &collection.path, Some(object)).await
    }

    /// A strategic merge patch. If it names a resourceVersion, it fails with a conflict on any other.
    pub async fn patch<T: DeserializeOwned>(&self, object: &ObjectRef, patch: &Value) -> Result<T, Error> {
        self.request(Method::PATCH, &object.path, Some(patch)).await
    }

    pub async fn replace(&self, object: &ObjectRef, content: &Value) -> Result<(), Error> {
        self.request_bytes(Method::PUT, &object.path, Some(content)).await.map(drop)
    }

    /// The JWKS of the keys that verify ServiceAccount tokens.
    pub async fn token_keys(&self) -> Result<Value, Error> {
        self.request(Method::GET, "/openid/v1/jwks", None).await
    }

    /// A token for a pod's ServiceAccount, which stops working when that pod is deleted.
    pub async fn token_for_pod(&self, namespace: &str, account: &str, pod: &str) -> Result<String, Error> {
        let request = json!({
            "apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest",
            "spec": {"expirationSeconds": 86_400, "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": pod}},
        });
        let subresource = ObjectRef::namespaced::<ServiceAccount>(namespace, account).subresource("token");
        let answer: Value = self.request(Method::POST, &subresource.path, Some(&request)).await?;
        let token = answer["status"]["token"].as_str().map(str::to_owned);
        token.ok_or_else(|| Error::Malformed("it has no token".to_owned()))
    }

    /// `uid` is a precondition, because a StatefulSet's next pod has the same name.
    pub async fn evict(&self, namespace: &str, pod: &str, uid: &str) -> Result<(), Error> {
        let eviction = json!({
            "apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod},
            "deleteOptions": {"preconditions": {"uid": uid}},
        });
        let subresource = ObjectRef::namespaced::<Pod>(namespace, pod).subresource("eviction");
        self.request_bytes(Method::POST, &subresource.path, Some(&eviction)).await.map(drop)
    }

    /// An existing namespace is left unchanged, and no permission to create namespaces is needed in that
    /// case.
    pub async fn ensure_namespace(&self, name: &str, labels: Value) -> Result<(), Error> {
        let namespaces = Collection::all::<Namespace>();
        if self.get::<Value>(&namespaces.object(name)).await?.is_none() {
            let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}});
            self.create::<Value>(&namespaces, name, &namespace).await?;
        }
        Ok(())
    }

    pub(crate) async fn log(
        &self,
        namespace: &str,
        pod: &str,
        tail_lines: Option<usize>,
        max_bytes: usize,
    ) -> Result<String, Error> {
        let tail = tail_lines.map_or(String::new(), |lines| format!("&tailLines={lines}"));
        let log = ObjectRef::namespaced::<Pod>(namespace, pod).subresource("log");
        let url = format!("{}?limitBytes={max_bytes}{tail}", log.path);
        Ok(String::from_utf8_lossy(&self.request_bytes(Method::GET, &url, None).await?).into_owned())
    }

    /// Also deletes what the object owns, which is not the default for a Job. A missing object is no error.
    pub async fn delete(&self, object: &ObjectRef) -> Result<(), Error> {
        self.delete_url(&object.path).await
    }

    pub(crate) async fn delete_all(&self, collection: &Collection) -> Result<(), Error> {
        self.delete_url(&collection.url(&[])).await
    }

    async fn delete_url(&self, url: &str) -> Result<(), Error> {
        let options = json!({"apiVersion": "v1", "kind": "DeleteOptions", "propagationPolicy": "Background"});
        match self.request_bytes(Method::DELETE, url, Some(&options)).await {
            Err(error) if !error.is_status(404) => Err(error),
            _ => Ok(()),
        }
    }

    /// The request is retried through throttling and restarts, so it must be safe to repeat.
    pub(crate) async fn request<T: DeserializeOwned>(
        &self,
        method: Method,
        url: &str,
        body: Option<&Value>,
    ) -> Result<T, Error> {
        serde_json::from_slice(&self.request_bytes(method, url, body).await?)
            .map_err(|error| Error::Malformed(error.to_string()))
    }

    #[boxed(?Send)]
    async fn request_bytes(&self, method: Method, url: &str, body: Option<&Value>) -> Result<Vec<u8>, Error> {
        let method = &method;
        let attempt = || async move { read_body(self.open(method.clone(), url, body).await?).await };
        self.retry(url, Error::is_transient, attempt).await
    }

    pub(crate) async fn retry<T, F: Future<Output = Result<T, Error>>>(
        &self,
        what: &str,
        is_retryable: fn(&Error) -> bool,
        attempt: impl Fn() -> F,
    ) -> Result<T, Error> {
        let started = Instant::now();
        let mut tries = 0;
        let mut first_refused = None;
        loop {
            tries += 1;
            let error = match with_deadline(attempt()).await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            let wait = match error {
                Error::Status { retry_after: Some(wait), .. } => wait,
                _ => Duration::from_millis(125 << tries.min(5)),
            };
            let budget = match error {
                Error::Transport(_) if self.has_answered.load(Ordering::Relaxed) => RESTART_BUDGET,
                Error::Transport(_) => CONNECT_BUDGET,
                _ => RETRY_BUDGET,
            };
            let expected_outage = self.expected_outage();
            let retry_until = match &error {
                _ if is_retryable(&error) => budget.max(expected_outage),
                // An API server that has just started refuses everyone until it has loaded the roles.
                Error::Forbidden(_) if !expected_outage.is_zero() => {
                    *first_refused.get_or_insert(started.elapsed()) + WARM_UP_BUDGET
                }
                _ => return Err(error),
            };
            if started.elapsed() + wait > retry_until {
                return Err(error);
            }
            tracing::debug!("trying {what} again in {wait:?}: {error}");
            sleep(wait).await;
        }
    }

    /// A successful response, with its body still to come.
    pub(crate) async fn open(
        &self,
        method: Method,
        url: &str,
        body: Option<&Value>,
    ) -> Result<Response<Body>, Error> {
        #[derive(Deserialize)]
        struct Status {
            message: String,
        }

        let response = self.send(method, url, body).await?;
        self.has_answered.store(true, Ordering::Relaxed);
        let code = response.status();
        if code.is_success() {
            return Ok(response);
        }
        let retry_after = response.headers().get(header::RETRY_AFTER);
        let retry_after = retry_after.and_then(|value| value.to_str().ok()?.parse::<u16>().ok());
        let body = read_body(response).await?;
        let message =
            serde_json::from_slice::<Status>(&body).map_or_else(|_| code.to_string(), |s| s.message);
        Err(Error::from_status(
            code.as_u16(),
            &message,
            retry_after.map(|s| Duration::from_secs(s.max(1).into())),
        ))
    }

    async fn send(&self, method: Method, url: &str, body: Option<&Value>) -> Result<Response<Body>, Error> {
        let content_type = if method == Method::PATCH {
            "application/strategic-merge-patch+json"
        } else {
            "application/json"
        };
        let request = Request::builder()
            .method(method)
            .uri(url)
            .header(header::CONTENT_TYPE, content_type)
            .header(header::ACCEPT, "application/json, */*")
            .header(header::USER_AGENT, concat!("keelwatch/", env!("CARGO_PKG_VERSION")))
            .body(body.map_or_else(Body::empty, |body| body.to_string().into_bytes().into()))
            .map_err(|error| Error::Kubeconfig(format!("cannot ask for {url:?}: {error}")))?;
        Ok(self.client().send(request).await?)
    }
}

async fn read_body(response: Response<Body>) -> Result<Vec<u8>, Error> {
    let body = Limited::new(response.into_body(), MAX_BODY_BYTES).collect().await;
    Ok(body.map_err(|error| Error::from_transport(&*error))?.to_bytes().into())
}

pub(crate) async fn with_deadline<T>(request: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    timeout(REQUEST_TIMEOUT, request).await.unwrap_or(Err(Error::TimedOut(REQUEST_TIMEOUT)))
}
