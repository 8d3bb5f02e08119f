//! Linkerd's annotation and label keys, and how their values are read.

pub const INJECT: &str = "linkerd.io/inject";
pub const WEBHOOKS: &str = "config.linkerd.io/admission-webhooks";
pub const VALUES: [&str; 3] = ["enabled", "disabled", "ingress"];
pub const OPAQUE: &str = "config.linkerd.io/opaque-ports";
pub const SKIP_INBOUND: &str = "config.linkerd.io/skip-inbound-ports";
pub const SKIP_OUTBOUND: &str = "config.linkerd.io/skip-outbound-ports";
pub const AWAIT: &str = "config.linkerd.io/proxy-await";
pub const SHUTDOWN: &str = "config.linkerd.io/proxy-admin-shutdown";
pub const NATIVE_SIDECAR: [&str; 3] = [
    "config.linkerd.io/proxy-enable-native-sidecar",
    "config.beta.linkerd.io/proxy-enable-native-sidecar",
    "config.alpha.linkerd.io/proxy-enable-native-sidecar",
];

/// Parses a boolean as Go's `strconv.ParseBool` does.
pub fn boolean(text: &str) -> Option<bool> {
    let is_one_of = |words: [&str; 6]| words.contains(&text);
    is_one_of(["1", "t", "T", "true", "True", "TRUE"])
        .then_some(true)
        .or(is_one_of(["0", "f", "F", "false", "False", "FALSE"]).then_some(false))
}
