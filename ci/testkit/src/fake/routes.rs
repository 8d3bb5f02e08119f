//! The few endpoints that the fake API server has.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, Mutex},
};

use axum::{
    Json, Router,
    body::Body,
    extract::{self, Request},
    http::{StatusCode, header},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
};
use futures::stream;
use serde_json::json;

use super::{Seen, TOKEN, WatchFault, state::State};
use crate::clock;

type Shared = extract::State<Arc<Mutex<State>>>;
type Query = extract::Query<HashMap<String, String>>;

pub fn router(state: Arc<Mutex<State>>) -> Router {
    Router::new()
        .route("/version", get(async || Json(json!({"major": "1", "minor": "34"}))))
        .route("/api/v1/nodes", get(nodes))
        .route("/api/v1/namespaces/kube-system", get(kube_system))
        .route("/api/v1/namespaces/linkerd/configmaps/linkerd-config", get(linkerd_config))
        .route("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases", get(leases))
        .fallback(get(other_list))
        .layer(middleware::from_fn_with_state(state.clone(), front_door))
        .with_state(state)
}

/// Records, delays, refuses and dates every request.
async fn front_door(state: Shared, request: Request, next: Next) -> Response {
    let uri = request.uri().to_string();
    let credentials = request.headers().get(header::AUTHORIZATION).cloned();
    let (latency, refusal) = {
        let mut state = state.lock().unwrap();
        state.requests.push(Seen {
            method: request.method().to_string(),
            uri: uri.clone(),
            had_credentials: credentials.is_some(),
        });
        let scenario = &mut state.scenario;
        let refusal = if credentials.is_none_or(|given| given != format!("Bearer {TOKEN}")) {
            Some(status(401, "Unauthorized"))
        } else if scenario.forbidden.iter().any(|part| uri.contains(part)) {
            Some(status(403, &format!("{} is forbidden", request.uri().path())))
        } else if scenario.throttled > 0 && uri.contains("limit=") {
            scenario.throttled -= 1;
            Some(([(header::RETRY_AFTER, "1")], status(429, "Too many requests")).into_response())
        } else {
            (uri.contains("continue=") && std::mem::take(&mut scenario.expire_first_page))
                .then(|| status(410, "Expired"))
        };
        (scenario.latency, refusal)
    };
    tokio::time::sleep(latency / 2).await;
    let mut response = match refusal {
        Some(refusal) => refusal,
        None => next.run(request).await,
    };
    let date = clock(state.lock().unwrap().scenario.api_offset_ms).strftime("%a, %d %b %Y %H:%M:%S GMT");
    response.headers_mut().insert(header::DATE, date.to_string().parse().unwrap());
    tokio::time::sleep(latency / 2).await;
    response
}

async fn nodes(state: Shared, query: Query) -> Response {
    let state = state.lock().unwrap();
    page(&state, &query, |index| state.node(index).to_string())
}

async fn leases(shared: Shared, query: Query) -> Response {
    if query.contains_key("watch") {
        return watch(shared.0, query["resourceVersion"].parse().unwrap());
    }
    let state = shared.lock().unwrap();
    page(&state, &query, |index| state.leases[index].clone().unwrap())
}

/// Of the field selectors, only that for a name is heeded.
async fn other_list(state: Shared, uri: axum::http::Uri, query: Query) -> Response {
    let state = state.lock().unwrap();
    let Some(all) = state.scenario.lists.get(uri.path()) else { return status(404, "not found") };
    let name = query.get("fieldSelector").and_then(|selector| selector.strip_prefix("metadata.name="));
    let named = |object: &&String| name.is_none_or(|name| object.contains(&format!("\"name\":\"{name}\"")));
    let number = |key: &str| query.get(key).map_or(0, |number| number.parse().unwrap());
    let items: Vec<_> =
        all.iter().filter(named).skip(number("continue")).take(number("limit")).map(String::as_str).collect();
    let next = if items.len() == number("limit") {
        (number("continue") + items.len()).to_string()
    } else {
        String::new()
    };
    format!("{{\"metadata\":{},\"items\":[{}]}}", json!({"continue": next}), items.join(",")).into_response()
}

/// The continue token carries the first page's version, as a real one does.
fn page(state: &State, query: &Query, object: impl Fn(usize) -> String) -> Response {
    let token = query.get("continue").and_then(|token| token.split_once('/'));
    let (version, start) = token.map_or((state.events.len(), 0), |(version, start)| {
        (version.parse().unwrap(), start.parse().unwrap())
    });
    let end = state
        .leases
        .len()
        .min(start + query.get("limit").map_or(state.leases.len(), |limit| limit.parse().unwrap()));
    let items: Vec<_> = (start..end).filter(|index| state.leases[*index].is_some()).map(object).collect();
    let next = if end < state.leases.len() { format!("{version}/{end}") } else { String::new() };
    let metadata = json!({"resourceVersion": version.to_string(), "continue": next});
    format!("{{\"metadata\":{metadata},\"items\":[{}]}}", items.join(",")).into_response()
}

fn watch(shared: Arc<Mutex<State>>, from: usize) -> Response {
    let mut state = shared.lock().unwrap();
    match state
        .scenario
        .watch_fault
        .take_if(|fault| *fault != WatchFault::Silent)
        .or(state.scenario.watch_fault)
    {
        Some(WatchFault::Cut) => return "{\"type\":\"MODIFIED\",\"obj".into_response(),
        Some(WatchFault::GoneStatus) => return status(410, "too old resource version"),
        Some(WatchFault::GoneEvent) => {
            return format!("{}\n", json!({"type": "ERROR", "object": {"code": 410, "message": "too old"}}))
                .into_response();
        }
        Some(WatchFault::Silent) => {
            return Body::from_stream(stream::pending::<Result<String, Infallible>>()).into_response();
        }
        None => {}
    }
    let mut changed = state.changed.subscribe();
    changed.mark_changed();
    let events = stream::unfold((shared.clone(), changed, from), |(shared, mut changed, sent)| async move {
        changed.changed().await.ok()?;
        let (chunk, sent) = {
            let state = shared.lock().unwrap();
            (state.events[sent..].concat(), state.events.len())
        };
        Some((Ok::<_, Infallible>(chunk), (shared, changed, sent)))
    });
    Body::from_stream(events).into_response()
}

async fn kube_system(state: Shared) -> Response {
    Json(json!({"metadata": {"name": "kube-system", "uid": state.lock().unwrap().scenario.uid}}))
        .into_response()
}

async fn linkerd_config(state: Shared) -> Response {
    let Some(allowance) = state.lock().unwrap().scenario.linkerd_allowance else {
        return status(404, "not found");
    };
    Json(json!({"data": {"values": format!("identity:\n  issuer:\n    clockSkewAllowance: {allowance}\n")}}))
        .into_response()
}

fn status(code: u16, message: &str) -> Response {
    let body = json!({"kind": "Status", "status": "Failure", "code": code, "message": message});
    (StatusCode::from_u16(code).unwrap(), Json(body)).into_response()
}
