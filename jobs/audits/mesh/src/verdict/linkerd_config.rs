//! Reads and checks the Helm values in `linkerd-config`, which are the defaults of every proxy.

use keelwatch_input::manifests;
use keelwatch_results::{Finding, Severity};
use serde_json::Value;

use super::{
    keys::{OPAQUE, SKIP_INBOUND, SKIP_OUTBOUND},
    known_annotations::{Form, look_up},
};
use crate::{
    Options,
    objects::{CONFIG, ObjectLocation, Objects, text},
    ports::Ports,
};

/// Each value that an annotation can override, and so has that annotation's form.
const VALUES: [(&str, &str); 14] = [
    ("proxyInit.ignoreInboundPorts", SKIP_INBOUND),
    ("proxyInit.ignoreOutboundPorts", SKIP_OUTBOUND),
    ("proxyInit.skipSubnets", "config.linkerd.io/skip-subnets"),
    ("proxy.opaquePorts", OPAQUE),
    ("proxy.defaultInboundPolicy", "config.linkerd.io/default-inbound-policy"),
    ("proxy.logFormat", "config.linkerd.io/proxy-log-format"),
    ("proxy.accessLog", "config.linkerd.io/access-log"),
    ("proxy.inboundConnectTimeout", "config.linkerd.io/proxy-inbound-connect-timeout"),
    ("proxy.outboundConnectTimeout", "config.linkerd.io/proxy-outbound-connect-timeout"),
    ("proxy.shutdownGracePeriod", "config.linkerd.io/shutdown-grace-period"),
    ("proxy.resources.cpu.limit", "config.linkerd.io/proxy-cpu-limit"),
    ("proxy.resources.cpu.request", "config.linkerd.io/proxy-cpu-request"),
    ("proxy.resources.memory.limit", "config.linkerd.io/proxy-memory-limit"),
    ("proxy.resources.memory.request", "config.linkerd.io/proxy-memory-request"),
];

/// Returns null to use Linkerd's defaults.
pub fn values(objects: &Objects, options: &Options, findings: &mut Vec<Finding>) -> Value {
    let Some((config, place)) =
        objects.control.get(&format!("configmap/{}/{CONFIG}", options.linkerd_namespace))
    else {
        return Value::Null;
    };
    match config["data"]["values"].as_str().map_or(Ok(Value::Null), manifests::only_document) {
        Ok(values) => {
            findings.extend(
                VALUES.iter().filter_map(|(path, annotation)| bad_value(&values, path, annotation, place)),
            );
            values
        }
        Err(problem) => {
            let message = format!("Linkerd's config is not valid, so its defaults are assumed: {problem}");
            let remedy = "Install or upgrade Linkerd's control plane again.";
            findings.push(place.finding("mesh.identity", Severity::Fail, message, remedy));
            Value::Null
        }
    }
}

fn bad_value(values: &Value, path: &str, annotation: &str, place: &ObjectLocation) -> Option<Finding> {
    let value = text(path.split('.').fold(values, |inner, key| &inner[key]));
    if value.is_empty() || manifests::placeholder(&value).is_some() {
        return None;
    }
    let (fault, right) = match look_up(annotation)?.0 {
        Form::Ports => {
            let bad = Ports::read(&value, &|_| None).1.into_iter().next()?;
            (
                format!("{bad:?} is not a port or a range"),
                Ports::probably_meant(&value, &|_| None).to_string(),
            )
        }
        form => form.objection(&value).map(|(expected, right)| (format!("it must be {expected}"), right))?,
    };
    let effect = if path.starts_with("proxyInit") {
        "linkerd-init crashes, so no meshed pod starts"
    } else {
        "Every proxy gets it"
    };
    let remedy = format!("Set `{path}: \"{right}\"` in the Helm values of Linkerd's control plane.");
    Some(place.finding(
        "mesh.config",
        Severity::Fail,
        format!("{path} is {value:?}: {fault}. {effect}"),
        remedy,
    ))
}
