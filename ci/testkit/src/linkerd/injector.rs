//! As `controller/proxy-injector`: it reads its mounted bundle for each pod, and writes it into the proxy's variable.

use axum::{Json, Router, routing::post};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::{IMAGE, MOUNTED_BUNDLE, identity_of};
use crate::tls::Identity;

const CERTIFICATE_SECONDS: &str = "30";

pub async fn run() {
    let read = |name: &str| std::fs::read_to_string(format!("/tls/{name}")).unwrap();
    let identity =
        Identity { ca_pem: String::new(), certificate_pem: read("tls.crt"), key_pem: read("tls.key") };
    let listener = identity.listener(TcpListener::bind("0.0.0.0:8443").await.unwrap());
    axum::serve(listener, Router::new().route("/", post(review))).await.unwrap();
}

/// The app's variables say whom the proxy calls, and may give it another lifetime.
async fn review(Json(review): Json<Value>) -> Json<Value> {
    let anchors = json!({"value": std::fs::read_to_string(MOUNTED_BUNDLE).unwrap()});
    let mut proxy = proxy_container(anchors, &std::env::var("IDENTITY_ADDRESS").unwrap());
    let of_app =
        review["request"]["object"]["spec"]["containers"][0]["env"].as_array().cloned().unwrap_or_default();
    proxy["env"].as_array_mut().unwrap().extend(of_app);
    let mut annotations = review["request"]["object"]["metadata"]["annotations"].clone();
    annotations["linkerd.io/created-by"] = "linkerd/proxy-injector stand-in".into();
    let patch = json!([
        {"op": "add", "path": "/spec/containers/-", "value": proxy},
        {"op": "add", "path": "/metadata/annotations", "value": annotations},
    ]);
    let response = json!({"uid": review["request"]["uid"], "allowed": true, "patchType": "JSONPatch", "patch": STANDARD.encode(patch.to_string())});
    Json(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}))
}

/// `anchors` is the variable's `value` or `valueFrom`.
pub fn proxy_container(mut anchors: Value, identity_address: &str) -> Value {
    anchors["name"] = "LINKERD2_PROXY_IDENTITY_TRUST_ANCHORS".into();
    let field =
        |name: &str, path: &str| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
    json!({
        "name": "linkerd-proxy", "image": IMAGE, "args": ["proxy"],
        "ports": [{"name": "linkerd-admin", "containerPort": 4191}],
        "readinessProbe": {"tcpSocket": {"port": 4191}, "periodSeconds": 1, "timeoutSeconds": 5},
        "env": [
            field("_pod_sa", "spec.serviceAccountName"), field("_pod_ns", "metadata.namespace"), anchors,
            {"name": "LINKERD2_PROXY_IDENTITY_LOCAL_NAME", "value": identity_of("$(_pod_sa)", "$(_pod_ns)")},
            {"name": "IDENTITY_ADDRESS", "value": identity_address},
            {"name": "CERTIFICATE_SECONDS", "value": CERTIFICATE_SECONDS},
        ],
    })
}
