//! An API server in memory, for tests that run on tokio's paused clock. It stores objects, and has no controllers.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use http::{Method, Request, Response, header};
use jiff::Timestamp;
use kube::client::Body;
use serde_json::{Value, json};
use tokio::time::Instant;

#[derive(Clone)]
pub struct MemoryApi {
    /// By resource, namespace and name. A cluster-scoped object has an empty namespace.
    objects: BTreeMap<[String; 3], Value>,
    version: u64,
    origin: (Timestamp, Instant),
}

pub struct Call {
    pub method: Method,
    pub resource: String,
    pub namespace: String,
    pub name: Option<String>,
    pub subresource: Option<String>,
    /// From a field selector. Other selectors are ignored.
    pub only_name: Option<String>,
    pub body: Value,
}

pub struct Reply {
    pub code: u16,
    body: Value,
    date: Timestamp,
}

impl Default for MemoryApi {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), version: 0, origin: (Timestamp::now(), Instant::now()) }
    }
}

impl MemoryApi {
    /// In whole seconds, as the API server writes times.
    pub fn now(&self) -> Timestamp {
        Timestamp::from_second((self.origin.0 + self.origin.1.elapsed()).as_second()).unwrap()
    }

    pub fn get(&self, resource: &str, namespace: &str, name: &str) -> Option<&Value> {
        self.objects.get(&[resource, namespace, name].map(str::to_owned))
    }

    pub fn list(&self, resource: &str) -> impl Iterator<Item = &Value> {
        self.objects.iter().filter(move |([own, ..], _)| own == resource).map(|(_, object)| object)
    }

    /// Creates the object, or merges `patch` into it.
    pub fn put(&mut self, resource: &str, namespace: &str, name: &str, patch: Value) -> Value {
        self.version += 1;
        let metadata = json!({"name": name, "namespace": namespace, "uid": format!("uid-{}", self.version), "creationTimestamp": self.now()});
        let object = self
            .objects
            .entry([resource, namespace, name].map(str::to_owned))
            .or_insert(json!({"metadata": metadata}));
        merge(object, patch);
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
        object.clone()
    }

    pub fn remove(&mut self, resource: &str, namespace: &str, name: &str) -> Option<Value> {
        self.objects.remove(&[resource, namespace, name].map(str::to_owned))
    }

    pub fn add_node(&mut self, name: &str, is_control_plane: bool) {
        let labels = json!({"node-role.kubernetes.io/control-plane": is_control_plane.then_some("")});
        let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        self.put("nodes", "", name, json!({"metadata": {"labels": labels}, "status": status}));
    }

    pub fn reply(&self, code: u16, body: Value) -> Reply {
        Reply { code, body, date: self.now() }
    }

    pub fn refuse(&self, code: u16, message: &str) -> Reply {
        self.reply(code, json!({"kind": "Status", "code": code, "message": message}))
    }

    pub fn handle(&mut self, call: &Call) -> Reply {
        let Call { resource, namespace, body, .. } = call;
        let Some(name) = call.name.as_deref().or(body["metadata"]["name"].as_str()) else {
            let is_asked_for = |object: &&Value| {
                let metadata = &object["metadata"];
                (namespace.is_empty() || metadata["namespace"] == *namespace)
                    && call.only_name.as_ref().is_none_or(|name| metadata["name"] == *name)
            };
            return self.reply(
                200,
                json!({"metadata": {}, "items": Vec::from_iter(self.list(resource).filter(is_asked_for))}),
            );
        };
        let existing = self.get(resource, namespace, name).cloned();
        let expected_version = body["metadata"]["resourceVersion"].as_str();
        let object = match (&call.method, existing) {
            (&Method::POST, Some(_)) => return self.refuse(409, "it already exists"),
            (&Method::POST, None) => self.put(resource, namespace, name, body.clone()),
            (_, None) => return self.refuse(404, "not found"),
            (_, Some(object))
                if expected_version
                    .is_some_and(|version| object["metadata"]["resourceVersion"] != version) =>
            {
                return self.refuse(409, "the object has been modified");
            }
            (&Method::GET, Some(object)) => object,
            (&Method::DELETE, Some(_)) => self.remove(resource, namespace, name).unwrap(),
            (_, Some(_)) => self.put(resource, namespace, name, body.clone()),
        };
        self.reply(200, object)
    }
}

impl Call {
    fn new(request: &http::request::Parts, body: &[u8]) -> Self {
        let path: Vec<_> = request.uri.path().split('/').skip(1).collect();
        let within_group = match path[..] {
            ["api", _, ..] => &path[2..],
            ["apis", _, _, ..] => &path[3..],
            _ => &path[..],
        };
        let (namespace, rest) = match within_group {
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (*namespace, rest),
            rest => ("", rest),
        };
        let mut query = url::form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
        Self {
            method: request.method.clone(),
            resource: rest[0].to_owned(),
            namespace: namespace.to_owned(),
            name: rest.get(1).map(|name| (*name).to_owned()),
            subresource: rest.get(2).map(|name| (*name).to_owned()),
            only_name: query.find_map(|(_, value)| value.strip_prefix("metadata.name=").map(str::to_owned)),
            body: serde_json::from_slice(body).unwrap_or_default(),
        }
    }

    pub fn is_write(&self) -> bool {
        self.method != Method::GET
    }
}

/// A client whose every request goes to `handle`.
pub fn client(handle: impl Fn(Call) -> Reply + Send + Sync + 'static) -> kube::Client {
    let handle = Arc::new(handle);
    let service = tower::service_fn(move |request: Request<Body>| {
        let handle = Arc::clone(&handle);
        async move {
            let (head, body) = request.into_parts();
            let reply = handle(Call::new(&head, &body.collect_bytes().await.unwrap()));
            let date = reply.date.strftime("%a, %d %b %Y %H:%M:%S GMT").to_string();
            let response = Response::builder().status(reply.code).header(header::DATE, date);
            Ok::<_, Infallible>(response.body(Body::from(reply.body.to_string().into_bytes())).unwrap())
        }
    });
    kube::Client::new(service, "default")
}

/// A kubeconfig with these fields in its one cluster and its one user. Its server is never dialled.
pub fn kubeconfig(mut cluster: Value, user: Value) -> Value {
    cluster["server"] = "https://memory.invalid".into();
    json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "memory",
        "clusters": [{"name": "memory", "cluster": cluster}], "users": [{"name": "memory", "user": user}],
        "contexts": [{"name": "memory", "context": {"cluster": "memory", "user": "memory"}}],
    })
}

/// A JSON merge patch.
fn merge(target: &mut Value, patch: Value) {
    let Value::Object(fields) = patch else { return *target = patch };
    if !target.is_object() {
        *target = json!({});
    }
    for (key, value) in fields {
        match value {
            Value::Null => drop(target.as_object_mut().unwrap().remove(&key)),
            value => merge(&mut target[key], value),
        }
    }
}
