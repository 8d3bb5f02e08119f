//! How Linkerd is set up: from the Helm values in `linkerd-config`, and otherwise its defaults.

use std::{fmt, str::FromStr};

use serde_json::Value;

use crate::{Options, ports::Ports};

const OPAQUE: &str = "25,587,3306,4444,5432,6379,9300,11211";
const SKIPPED: &str = "4567,4568";
/// The first edge release whose sidecars are native by default.
const FIRST_NATIVE_EDGE: (u32, u32, u32) = (26, 5, 2);

#[derive(Debug, Clone)]
pub struct Version {
    text: String,
    has_native_sidecars: bool,
}

pub struct Config {
    pub version: Option<String>,
    /// This is `None` if neither the version nor the Helm values are known.
    pub native_sidecars: Option<bool>,
    /// This is `None` if neither a flag nor the Helm values say.
    pub uses_cni: Option<bool>,
    pub opaque: Ports,
    pub skip_inbound: Ports,
    pub skip_outbound: Ports,
    pub awaits_proxy: bool,
    pub has_shutdown_endpoint: Option<bool>,
    pub projects_tokens: bool,
    pub issuer_scheme: Option<String>,
}

impl Config {
    pub fn of(values: &Value, options: &Options) -> Self {
        let given = options.version.as_ref();
        let ports = |value: &Value, default: &str| {
            let text = value.as_str().map(str::to_owned).or(value.as_u64().map(|port| port.to_string()));
            Ports::read(text.as_deref().unwrap_or(default), &|_| None).0
        };
        let proxy = &values["proxy"];
        let installed = values["linkerdVersion"].as_str();
        let by_version = || Some(installed?.parse::<Version>().ok()?.has_native_sidecars);
        Self {
            version: given.map(Version::to_string).or(installed.map(str::to_owned)),
            native_sidecars: proxy["nativeSidecar"]
                .as_bool()
                .or(given.map(|version| version.has_native_sidecars))
                .or_else(by_version),
            uses_cni: options.uses_cni.or(values.is_object().then(|| values["cniEnabled"] == true)),
            opaque: ports(&proxy["opaquePorts"], OPAQUE),
            skip_inbound: ports(&values["proxyInit"]["ignoreInboundPorts"], SKIPPED),
            skip_outbound: ports(&values["proxyInit"]["ignoreOutboundPorts"], SKIPPED),
            awaits_proxy: proxy["await"] != false,
            has_shutdown_endpoint: proxy["enableShutdownEndpoint"].as_bool(),
            projects_tokens: values["identity"]["serviceAccountTokenProjection"] != false,
            issuer_scheme: values["identity"]["issuer"]["scheme"].as_str().map(str::to_owned),
        }
    }
}

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers = text
            .trim_start_matches(|c: char| !c.is_ascii_digit())
            .split(['.', '-'])
            .map(|number| number.parse::<u32>().ok());
        let has_native_sidecars = match (text.starts_with("edge-"), &Vec::from_iter(numbers.take(3))[..]) {
            (false, [Some(2), Some(minor), ..]) => *minor >= 20,
            (true, [Some(year), Some(month), Some(number)]) => (*year, *month, *number) >= FIRST_NATIVE_EDGE,
            _ => return Err(format!("{text:?} is not a Linkerd version, such as 2.19 or edge-26.8.3")),
        };
        Ok(Self { text: text.to_owned(), has_native_sidecars })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}
