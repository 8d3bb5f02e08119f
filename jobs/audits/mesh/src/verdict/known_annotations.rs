//! Every annotation that configures Linkerd's proxy, and the values that each takes.
//!
//! From `pkg/k8s/labels.go` and `pkg/inject/inject.go` of linkerd2 after 2.20, and its policy controller.

use std::net::IpAddr;

use super::keys::{
    AWAIT, INJECT, NATIVE_SIDECAR, OPAQUE, SHUTDOWN, SKIP_INBOUND, SKIP_OUTBOUND, VALUES, boolean,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Text,
    Boolean,
    OneOf(&'static [&'static str]),
    Port,
    /// Numbers and ranges. The caller checks these, because only it knows the names of ports.
    Ports,
    Count,
    Quantity,
    Ratio,
    Duration,
    /// The policy controller takes one whole number with one unit.
    SimpleDuration,
    Subnets,
    JsonList,
}

/// Where Linkerd reads an annotation.
#[derive(Clone, Copy, PartialEq)]
pub enum ReadOn {
    PodOrNamespace,
    /// It is not inherited from a namespace.
    Pod,
    Service,
}

const SWITCH: Form = Form::OneOf(&["enabled", "disabled"]);
const PULL_POLICY: Form = Form::OneOf(&["IfNotPresent", "Always", "Never"]);
const INBOUND_POLICY: Form = Form::OneOf(&[
    "all-unauthenticated",
    "all-authenticated",
    "cluster-unauthenticated",
    "cluster-authenticated",
    "deny",
    "audit",
]);

const INHERITED: [(&str, Form); 43] = [
    (INJECT, Form::OneOf(&VALUES)),
    (OPAQUE, Form::Ports),
    (SKIP_INBOUND, Form::Ports),
    (SKIP_OUTBOUND, Form::Ports),
    (AWAIT, SWITCH),
    (SHUTDOWN, SWITCH),
    (NATIVE_SIDECAR[0], Form::Boolean),
    (NATIVE_SIDECAR[2], Form::Boolean),
    ("config.alpha.linkerd.io/proxy-wait-before-exit-seconds", Form::Count),
    ("config.linkerd.io/access-log", Form::OneOf(&["apache", "json", ""])),
    ("config.linkerd.io/admin-port", Form::Port),
    ("config.linkerd.io/control-port", Form::Port),
    ("config.linkerd.io/default-inbound-policy", INBOUND_POLICY),
    ("config.linkerd.io/enable-debug-sidecar", Form::Boolean),
    ("config.linkerd.io/enable-external-profiles", Form::Boolean),
    ("config.linkerd.io/image-pull-policy", PULL_POLICY),
    ("config.linkerd.io/inbound-port", Form::Port),
    ("config.linkerd.io/outbound-port", Form::Port),
    ("config.linkerd.io/pod-inbound-ports", Form::Text),
    ("config.linkerd.io/proxy-additional-env", Form::JsonList),
    ("config.linkerd.io/proxy-cpu-limit", Form::Quantity),
    ("config.linkerd.io/proxy-cpu-request", Form::Quantity),
    ("config.linkerd.io/proxy-disable-inbound-protocol-detect-timeout", Form::Boolean),
    ("config.linkerd.io/proxy-disable-outbound-protocol-detect-timeout", Form::Boolean),
    ("config.linkerd.io/proxy-ephemeral-storage-limit", Form::Quantity),
    ("config.linkerd.io/proxy-ephemeral-storage-request", Form::Quantity),
    ("config.linkerd.io/proxy-gid", Form::Count),
    ("config.linkerd.io/proxy-image", Form::Text),
    ("config.linkerd.io/proxy-inbound-connect-timeout", Form::Duration),
    ("config.linkerd.io/proxy-inbound-discovery-cache-unused-timeout", Form::Duration),
    ("config.linkerd.io/proxy-log-format", Form::OneOf(&["plain", "json"])),
    ("config.linkerd.io/proxy-log-http-headers", Form::OneOf(&["off", "insecure"])),
    ("config.linkerd.io/proxy-log-level", Form::Text),
    ("config.linkerd.io/proxy-memory-limit", Form::Quantity),
    ("config.linkerd.io/proxy-memory-request", Form::Quantity),
    ("config.linkerd.io/proxy-metrics-hostname-labels", Form::Boolean),
    ("config.linkerd.io/proxy-outbound-connect-timeout", Form::Duration),
    ("config.linkerd.io/proxy-outbound-discovery-cache-unused-timeout", Form::Duration),
    ("config.linkerd.io/proxy-require-identity-inbound-ports", Form::Text),
    ("config.linkerd.io/proxy-uid", Form::Count),
    ("config.linkerd.io/proxy-version", Form::Text),
    ("config.linkerd.io/shutdown-grace-period", Form::Duration),
    ("config.linkerd.io/skip-subnets", Form::Subnets),
];

const ON_PODS: [(&str, Form); 7] = [
    (NATIVE_SIDECAR[1], Form::Boolean),
    ("config.linkerd.io/close-wait-timeout", Form::Duration),
    ("config.linkerd.io/debug-image", Form::Text),
    ("config.linkerd.io/debug-image-pull-policy", PULL_POLICY),
    ("config.linkerd.io/debug-image-version", Form::Text),
    ("config.linkerd.io/enable-gateway", Form::Boolean),
    ("config.linkerd.io/proxy-cpu-ratio-limit", Form::Ratio),
];

const ON_SERVICES: [(&str, Form); 12] = [
    ("balancer.linkerd.io/failure-accrual", Form::Text),
    ("balancer.linkerd.io/failure-accrual-consecutive-jitter-ratio", Form::Text),
    ("balancer.linkerd.io/failure-accrual-consecutive-max-failures", Form::Count),
    ("balancer.linkerd.io/failure-accrual-consecutive-max-penalty", Form::SimpleDuration),
    ("balancer.linkerd.io/failure-accrual-consecutive-min-penalty", Form::SimpleDuration),
    ("retry.linkerd.io/grpc", Form::Text),
    ("retry.linkerd.io/http", Form::Text),
    ("retry.linkerd.io/limit", Form::Count),
    ("retry.linkerd.io/timeout", Form::SimpleDuration),
    ("timeout.linkerd.io/idle", Form::SimpleDuration),
    ("timeout.linkerd.io/request", Form::SimpleDuration),
    ("timeout.linkerd.io/response", Form::SimpleDuration),
];

/// Linkerd writes these itself, or releases that are still in use read them.
const OTHERS: [&str; 14] = [
    "linkerd.io/created-by",
    "linkerd.io/identity-mode",
    "linkerd.io/proxy-version",
    "linkerd.io/trust-root-sha256",
    "linkerd.io/helm-release-version",
    "config.linkerd.io/admission-webhooks",
    "config.linkerd.io/disable-identity",
    "config.linkerd.io/disable-tap",
    "config.linkerd.io/init-image",
    "config.linkerd.io/init-image-version",
    "config.linkerd.io/trace-collector",
    "config.linkerd.io/trace-collector-name",
    "config.linkerd.io/trace-collector-protocol",
    "config.alpha.linkerd.io/trace-collector-service-account",
];

/// Every key under these prefixes is listed above. The extensions have prefixes of their own.
const COMPLETE_PREFIXES: [&str; 7] = [
    "linkerd.io",
    "config.linkerd.io",
    "config.alpha.linkerd.io",
    "config.beta.linkerd.io",
    "balancer.linkerd.io",
    "retry.linkerd.io",
    "timeout.linkerd.io",
];

fn all() -> impl Iterator<Item = (&'static str, Form, ReadOn)> + Clone {
    let lists: [(&[_], _); 3] =
        [(&INHERITED, ReadOn::PodOrNamespace), (&ON_PODS, ReadOn::Pod), (&ON_SERVICES, ReadOn::Service)];
    lists.into_iter().flat_map(|(list, read_on)| list.iter().map(move |(key, form)| (*key, *form, read_on)))
}

pub fn look_up(key: &str) -> Option<(Form, ReadOn)> {
    all().find(|(known, ..)| *known == key).map(|(_, form, read_on)| (form, read_on))
}

pub fn is_unknown(key: &str) -> bool {
    let prefix = key.split('/').next().unwrap_or_default();
    let is_an_extensions = prefix.ends_with(".linkerd.io") && !COMPLETE_PREFIXES.contains(&prefix);
    let has_a_typo_in_prefix =
        || likely_meant(key).is_some_and(|meant| strsim::damerau_levenshtein(key, meant) <= 2);
    look_up(key).is_none()
        && !OTHERS.contains(&key)
        && (COMPLETE_PREFIXES.contains(&prefix)
            || !is_an_extensions && likely_meant(key).is_some()
            || has_a_typo_in_prefix())
}

/// Compares the names alone, because the prefix is as often wrong.
pub fn likely_meant(key: &str) -> Option<&'static str> {
    let name = |key: &str| key.rsplit('/').next().unwrap_or_default().to_lowercase().replace(['-', '_'], "");
    let given = name(key);
    let scored = all().map(|(known, ..)| (strsim::damerau_levenshtein(&given, &name(known)), known));
    let (distance, known) =
        scored.min_by_key(|(distance, known)| (*distance, strsim::levenshtein(key, known)))?;
    (distance <= given.len().div_ceil(3).min(5)).then_some(known)
}

impl Form {
    /// For a value that Linkerd would not accept, returns what it must be, and the value that was probably meant.
    pub fn objection(self, value: &str) -> Option<(String, String)> {
        let (is_valid, expected, example) = match self {
            Self::Text | Self::Ports => return None,
            Self::Boolean => (boolean(value).is_some(), "true or false", guess(value, &["true", "false"])),
            Self::OneOf(words) => {
                let named = Vec::from_iter(words.iter().copied().filter(|word| !word.is_empty()));
                let (last, others) = named.split_last()?;
                let expected = format!("{} or {last}", others.join(", "));
                return (!words.contains(&value)).then(|| (expected, guess(value, &named).to_owned()));
            }
            Self::Port => (value.parse::<u16>().is_ok(), "a port number", "4191"),
            Self::Count => (value.parse::<u64>().is_ok(), "a whole number", "10"),
            Self::Quantity => {
                (quantity(value).is_some(), "a Kubernetes quantity, such as 100m or 256Mi", "100m")
            }
            Self::Ratio => {
                (value.parse().is_ok_and(|it: f64| it > 0.0 && it < 1.0), "between 0 and 1", "0.5")
            }
            Self::Duration => (is_go_duration(value), "a duration with a unit, such as 30s", "30s"),
            Self::SimpleDuration => {
                (is_simple_duration(value), "a whole number with a unit, such as 30s", "30s")
            }
            Self::Subnets => {
                (value.split(',').all(is_subnet) || value.is_empty(), "a list of CIDRs", "10.0.0.0/8")
            }
            Self::JsonList => {
                let is_list = serde_json::from_str::<Vec<serde_json::Map<_, _>>>(value).is_ok();
                (is_list || value.is_empty(), "a JSON list of variables", "[]")
            }
        };
        (!is_valid).then(|| (expected.to_owned(), self.repaired(value).unwrap_or(example.to_owned())))
    }

    /// Keeps the author's number, with the unit that they probably meant.
    fn repaired(self, value: &str) -> Option<String> {
        let (number, unit) = split_number(value.trim());
        let unit = match (self, unit.trim().to_lowercase().as_str()) {
            (Self::Quantity, "kb" | "ki" | "kib") => "Ki",
            (Self::Quantity, "mb" | "mi" | "mib") => "Mi",
            (Self::Quantity, "gb" | "gi" | "gib" | "g") => "Gi",
            (Self::Duration | Self::SimpleDuration, "min" | "mins" | "minute" | "minutes") => "m",
            (Self::Duration | Self::SimpleDuration, "" | "s" | "sec" | "secs" | "second" | "seconds") => "s",
            (Self::Count | Self::Port | Self::Quantity, _) => "",
            _ => return None,
        };
        let repaired = format!("{number}{unit}");
        (number.parse::<u16>().is_ok()).then_some(repaired)
    }
}

/// The first word means on, and the second off.
fn guess(value: &str, words: &[&'static str]) -> &'static str {
    let lower = value.to_lowercase();
    let is_off =
        boolean(value) == Some(false) || lower.starts_with("dis") || ["no", "off"].contains(&lower.as_str());
    let is_switch = ["true", "enabled"].contains(&words[0]);
    let same = words.iter().copied().find(|word| word.eq_ignore_ascii_case(value));
    let close = || keelwatch_input::closest(value, words.iter().copied());
    same.or((is_switch && is_off).then(|| words[1])).or_else(close).unwrap_or(words[0])
}

fn split_number(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()))
}

/// The value of a Kubernetes quantity.
pub fn quantity(text: &str) -> Option<f64> {
    const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
    const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    let (number, suffix) = split_number(text.trim_start_matches('+'));
    let place_in =
        |suffixes: &[&str]| suffixes.iter().position(|own| *own == suffix).map(|place| place as i32);
    let factor = match (place_in(&DECIMAL), place_in(&BINARY)) {
        (Some(place), _) => 1000_f64.powi(place - 3),
        (_, Some(place)) => 1024_f64.powi(place + 1),
        _ => 10_f64.powi(suffix.strip_prefix(['e', 'E'])?.parse().ok()?),
    };
    Some(number.parse::<f64>().ok()? * factor)
}

fn is_go_duration(text: &str) -> bool {
    let mut rest = text.trim_start_matches('+');
    while !rest.is_empty() && text != "0" {
        let (number, after) = split_number(rest);
        let (unit, after) = after.split_at(after.find(|c: char| c.is_ascii_digit()).unwrap_or(after.len()));
        if number.parse::<f64>().is_err() || !["ns", "us", "µs", "ms", "s", "m", "h"].contains(&unit) {
            return false;
        }
        rest = after;
    }
    !text.is_empty()
}

fn is_simple_duration(text: &str) -> bool {
    let (number, unit) = split_number(text.trim());
    text == "0" || number.parse::<u64>().is_ok() && ["ms", "s", "m", "h", "d"].contains(&unit)
}

pub fn is_subnet(text: &str) -> bool {
    let parts = text.trim().split_once('/');
    parts.is_some_and(|(address, bits)| {
        address.parse::<IpAddr>().is_ok() && bits.parse().is_ok_and(|n: u8| n <= 128)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_value_that_is_offered_for_a_bad_one_is_good() {
        for (key, form, _) in all() {
            for bad in ["yes please", "512MB", "5 seconds", "70000x", "-", "1.5.2"] {
                let offered = form.objection(bad).map(|(_, offered)| offered);
                assert_eq!(offered.and_then(|it| form.objection(&it)), None, "{key}: {bad}");
            }
        }
    }

    #[test]
    fn values_are_read_as_go_reads_them() {
        for (form, good, bad) in [
            (Form::Duration, &["0", "1.5h", "1m30s", "100ms"][..], &["30", "1d", "", "5 s"][..]),
            (Form::Quantity, &["1", "0.5", "100m", "128Mi", "1e3", "1G"], &["512MB", "1gi", "1 Gi", ""]),
            (Form::Ratio, &["0.2"], &["1", "20%"]),
        ] {
            assert!(good.iter().all(|value| form.objection(value).is_none()), "{good:?}");
            assert!(bad.iter().all(|value| form.objection(value).is_some()), "{bad:?}");
        }
    }

    #[test]
    fn a_typo_in_the_name_or_the_prefix_is_unknown_and_an_extensions_key_is_not() {
        for (key, meant) in [
            ("config.linkerd.io/opauqe-ports", Some(OPAQUE)),
            ("linkerd.io/opaque-ports", Some(OPAQUE)),
            ("confg.linkerd.io/opaque-ports", Some(OPAQUE)),
            ("linkerd.io/injection", Some(INJECT)),
            ("linkerd.com/inject", Some(INJECT)),
            ("config.linkerd.io/turbo", None),
        ] {
            assert_eq!((is_unknown(key), likely_meant(key)), (true, meant), "{key}");
        }
        assert!(!["viz.linkerd.io/tap-enabled", "linkerd.io/created-by", OPAQUE].into_iter().any(is_unknown));
    }
}
