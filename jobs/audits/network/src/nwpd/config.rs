//! NWPD's agent config, with the virtual command lines of its jobs.

use std::{collections::HashSet, net::IpAddr, time::Duration};

use clap::{Args, Parser, Subcommand};
use jiff::SignedDuration;
use keelwatch_results::network::{Check, Network};
use serde::{Deserialize, de::IgnoredAny};

use crate::{
    checks::{Aim, Checks, Endpoint, JobSpec, WantedEndpoint},
    model::{IpFamily, Mesh},
};

const DEFAULT_HOST_PORT: u16 = 12996;
const DEFAULT_PERIOD: Duration = Duration::from_secs(1);

/// The keys that say how NWPD stores and exports its observations are accepted and have no effect.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "NWPD's agent config")]
pub struct AgentConfig {
    host_network: Option<NetworkConfig>,
    pod_network: Option<NetworkConfig>,
    max_peer_nodes: usize,
    output_dir: IgnoredAny,
    retention_hours: IgnoredAny,
    log_observations: IgnoredAny,
    k8s_exporter: IgnoredAny,
    aggregation_report_period: IgnoredAny,
    aggregation_time_window: IgnoredAny,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct NetworkConfig {
    jobs: Option<Vec<JobConfig>>,
    default_period: Option<String>,
    http_port: Option<u16>,
    data_file_prefix: IgnoredAny,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct JobConfig {
    #[serde(rename = "jobID")]
    id: String,
    args: Vec<String>,
}

#[derive(Parser)]
#[command(
    no_binary_name = true,
    disable_help_flag = true,
    disable_help_subcommand = true,
    args_override_self = true
)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
    #[arg(long, global = true, value_parser = period)]
    period: Option<Duration>,
    #[arg(long, global = true, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    scale_period: Option<bool>,
}

#[derive(Subcommand)]
enum Command {
    #[command(name = "checkTCPPort")]
    Tcp {
        #[arg(long, value_delimiter = ',')]
        endpoints: Vec<String>,
        #[arg(long, default_value_t = 0)]
        node_port: u16,
        #[arg(long, default_value_t = 0)]
        node_port_ipv6: u16,
        #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
        endpoints_of_pod_ds: Option<bool>,
        #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
        endpoints_of_pod_ds_ipv6: Option<bool>,
        #[command(flatten)]
        api: ApiFlags,
    },
    #[command(name = "checkHTTPSGet")]
    Https {
        #[arg(long, value_delimiter = ',')]
        endpoints: Vec<String>,
        #[command(flatten)]
        api: ApiFlags,
    },
    #[command(name = "nslookup")]
    Lookup {
        #[arg(long, value_delimiter = ',')]
        names: Vec<String>,
        #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
        name_internal_kube_apiserver: Option<bool>,
        #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
        name_external_kube_apiserver: Option<bool>,
    },
    #[command(name = "pingHost")]
    Ping {
        #[arg(long, value_delimiter = ',')]
        hosts: Vec<String>,
    },
}

#[derive(Args)]
struct ApiFlags {
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    endpoint_internal_kube_apiserver: Option<bool>,
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    endpoint_external_kube_apiserver: Option<bool>,
}

/// `yaml` is the text that `config` was read from. An error has the job's line in that text, and the cause.
pub fn read_config(
    config: AgentConfig,
    yaml: &str,
    period_override: Option<Duration>,
) -> Result<Checks, (usize, String)> {
    let line_of = |word: &str| {
        1 + yaml
            .lines()
            .position(|line| line.split(|c: char| " \"',{}".contains(c)).any(|w| w == word))
            .unwrap_or(0)
    };
    let agent_port =
        config.host_network.as_ref().and_then(|host| host.http_port).unwrap_or(DEFAULT_HOST_PORT);
    let mut specs = Vec::new();
    let mut ids = HashSet::new();
    for (from, section) in [(Network::Host, config.host_network), (Network::Pod, config.pod_network)] {
        let NetworkConfig { jobs, default_period, .. } = section.unwrap_or_default();
        let written = default_period
            .map(|text| {
                period(&text).map_err(|problem| (line_of(&text), format!("defaultPeriod: {problem}")))
            })
            .transpose()?;
        let default_period =
            period_override.or(written.filter(|period| !period.is_zero())).unwrap_or(DEFAULT_PERIOD);
        for job in jobs.unwrap_or_default() {
            let mut spec = read_job(&job, from, default_period, agent_port)
                .map_err(|problem| (line_of(&job.id), format!("job {}: {problem}", job.id)))?;
            // NWPD's two agents are separate, so both may have a job with the same ID.
            if !ids.insert(spec.id.clone()) {
                spec.id = format!("{}-{}", spec.id, from.as_str());
                if !ids.insert(spec.id.clone()) {
                    return Err((line_of(&job.id), format!("job {}: another job has the same ID", job.id)));
                }
            }
            specs.push(spec);
        }
    }
    if specs.is_empty() {
        return Err((1, "it has no job under hostNetwork or podNetwork".to_owned()));
    }
    Ok(Checks::around(specs, Some(config.max_peer_nodes).filter(|peers| *peers > 0)))
}

/// Where several flags are given, the one that NWPD would use wins.
fn read_job(
    job: &JobConfig,
    from: Network,
    default_period: Duration,
    agent_port: u16,
) -> Result<JobSpec, String> {
    let first_line = |error: clap::Error| {
        error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").to_owned()
    };
    let line = CommandLine::try_parse_from(&job.args).map_err(first_line)?;
    let mesh = |network, family, port: u16| {
        Aim::Hosts(Mesh { network, family, port: Some(port).filter(|port| ![0, agent_port].contains(port)) })
    };
    let given = |texts: &[String], read: fn(&str) -> Option<Endpoint>, form: &str| {
        let one = |text: &String| {
            read(text).map(WantedEndpoint::Given).ok_or_else(|| format!("{text:?} is not {form}"))
        };
        texts.iter().map(one).collect::<Result<Vec<_>, _>>()
    };
    let (check, aim) = match line.command {
        Command::Tcp { endpoints, .. } if !endpoints.is_empty() => {
            (Check::Tcp, Aim::Endpoints(given(&endpoints, tcp_endpoint, "HOSTNAME:IP:PORT")?))
        }
        Command::Tcp { node_port: port @ 1.., .. } => (Check::Tcp, mesh(Network::Host, IpFamily::V4, port)),
        Command::Tcp { node_port_ipv6: port @ 1.., .. } => {
            (Check::Tcp, mesh(Network::Host, IpFamily::V6, port))
        }
        Command::Tcp { endpoints_of_pod_ds: Some(true), .. } => {
            (Check::Tcp, mesh(Network::Pod, IpFamily::V4, 0))
        }
        Command::Tcp { endpoints_of_pod_ds_ipv6: Some(true), .. } => {
            (Check::Tcp, mesh(Network::Pod, IpFamily::V6, 0))
        }
        Command::Tcp { api, .. } => (Check::Tcp, api.aim()),
        Command::Https { endpoints, api } if endpoints.is_empty() => (Check::Https, api.aim()),
        Command::Https { endpoints, .. } => {
            (Check::Https, Aim::Endpoints(given(&endpoints, https_endpoint, "HOSTNAME[:PORT]")?))
        }
        Command::Lookup {
            names,
            name_internal_kube_apiserver: internal,
            name_external_kube_apiserver: external,
        } => {
            let mut wanted = given(
                &names,
                |name| Some(Endpoint::new(Check::Dns, name, name, 0)).filter(|_| !name.is_empty()),
                "a name",
            )?;
            wanted.extend(flagged(internal, external));
            (Check::Dns, Aim::Endpoints(wanted))
        }
        Command::Ping { hosts } if hosts.is_empty() => (Check::Ping, mesh(Network::Host, IpFamily::V4, 0)),
        Command::Ping { hosts } => {
            (Check::Ping, Aim::Endpoints(given(&hosts, ping_endpoint, "HOSTNAME:IP")?))
        }
    };
    if matches!(&aim, Aim::Endpoints(wanted) if wanted.is_empty()) {
        return Err("it names nothing to check".to_owned());
    }
    let period = line.period.filter(|period| !period.is_zero()).unwrap_or(default_period);
    Ok(JobSpec {
        id: job.id.clone(),
        check,
        from,
        aim,
        period,
        scale_period: line.scale_period == Some(true),
    })
}

impl ApiFlags {
    fn aim(self) -> Aim {
        Aim::Endpoints(
            flagged(self.endpoint_internal_kube_apiserver, self.endpoint_external_kube_apiserver)
                .take(1)
                .collect(),
        )
    }
}

fn flagged(internal: Option<bool>, external: Option<bool>) -> impl Iterator<Item = WantedEndpoint> {
    [(internal, WantedEndpoint::ApiInternal), (external, WantedEndpoint::ApiExternal)]
        .into_iter()
        .filter(|(flag, _)| *flag == Some(true))
        .map(|(_, wanted)| wanted)
}

fn tcp_endpoint(text: &str) -> Option<Endpoint> {
    let (name, address) = text.split_once(':')?;
    let (host, port) = address.rsplit_once(':')?;
    Some(Endpoint::new(Check::Tcp, name, if host.is_empty() { name } else { host }, port.parse().ok()?))
}

/// As in NWPD, any certificate and any status are accepted.
fn https_endpoint(text: &str) -> Option<Endpoint> {
    let (host, port) = text.split_once(':').unwrap_or((text, "443"));
    Some(Endpoint {
        verify: false,
        ..Endpoint::new(Check::Https, host, host, port.parse().ok().filter(|_| !host.is_empty())?)
    })
}

fn ping_endpoint(text: &str) -> Option<Endpoint> {
    let (name, address) = text.split_once(':')?;
    address.parse::<IpAddr>().ok().map(|_| Endpoint::new(Check::Ping, name, address, 0))
}

fn period(text: &str) -> Result<Duration, String> {
    let duration = if text == "0" { Ok(SignedDuration::ZERO) } else { text.parse::<SignedDuration>() };
    let duration = duration.ok().and_then(|duration| Duration::try_from(duration).ok());
    duration
        .filter(|duration| duration.as_secs() < 1 << 32)
        .ok_or_else(|| format!("{text:?} is not a duration such as 5s"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(yaml: &str) -> Result<Checks, (usize, String)> {
        read_config(serde_yaml::from_str(yaml).unwrap(), yaml, None)
    }

    fn job(args: &str) -> Result<JobSpec, (usize, String)> {
        let yaml = format!(
            "retentionHours: 24\nhostNetwork:\n  defaultPeriod: 5s\n  jobs:\n  - jobID: mine\n    args: {:?}\n",
            Vec::from_iter(args.split(' '))
        );
        read(&yaml).map(|mut checks| checks.specs.remove(0))
    }

    #[test]
    fn every_command_and_option_is_read() {
        for (args, expected) in [
            ("checkTCPPort --node-port 12996", "network: Host, family: V4, port: None"),
            ("checkTCPPort --node-port=22", "network: Host, family: V4, port: Some(22)"),
            ("checkTCPPort --node-port-ipv6 12996", "network: Host, family: V6, port: None"),
            ("checkTCPPort --endpoints-of-pod-ds", "network: Pod, family: V4"),
            (
                "checkTCPPort --endpoints-of-pod-ds=false --endpoints-of-pod-ds-ipv6",
                "network: Pod, family: V6",
            ),
            (
                "checkTCPPort --endpoint-internal-kube-apiserver --scale-period",
                "[ApiInternal]), period: 5s, scale_period: true",
            ),
            (
                "--period 1m30s checkTCPPort --endpoint-external-kube-apiserver",
                "[ApiExternal]), period: 90s, scale_period: false",
            ),
            (
                "checkTCPPort --endpoints a:10.0.0.1:80,db:10.0.0.2:5432",
                "name: \"db\", check: Tcp, host: \"10.0.0.2\", port: 5432",
            ),
            (
                "checkHTTPSGet --endpoints a --endpoints b:8443",
                "host: \"b\", port: 8443, path: \"/\", verify: false",
            ),
            (
                "checkHTTPSGet --endpoint-external-kube-apiserver --scale-period --period 10s",
                "[ApiExternal]), period: 10s",
            ),
            (
                "nslookup --names a.example. --name-internal-kube-apiserver --name-external-kube-apiserver",
                "}), ApiInternal, ApiExternal]",
            ),
            ("pingHost", "check: Ping, from: Host, aim: Hosts"),
            ("pingHost --hosts gateway:10.0.0.1", "name: \"gateway\", check: Ping, host: \"10.0.0.1\""),
        ] {
            let spec = format!("{:?}", job(args).unwrap());
            assert!(spec.contains(expected), "{args}: {spec}");
        }
    }

    #[test]
    fn a_bad_job_is_named_with_its_line_and_cause() {
        for (args, cause) in [
            ("checkTCPPort", "nothing to check"),
            ("checkUDP", "checkUDP"),
            ("checkTCPPort --node-prot 1", "--node-prot"),
            ("checkTCPPort --endpoints db:5432", "HOSTNAME:IP:PORT"),
            ("pingHost --period soon", "not a duration"),
        ] {
            let (line, message) = job(args).unwrap_err();
            assert!(
                line == 5 && message.starts_with("job mine: ") && message.contains(cause),
                "{line} {message}"
            );
        }
    }

    #[test]
    fn the_agents_own_port_and_the_peer_limit_follow_the_config() {
        let checks = read("maxPeerNodes: 10\nhostNetwork: {httpPort: 1011, jobs: [{jobID: tcp-n2n, args: [checkTCPPort, --node-port, 1011]}]}").unwrap();
        assert_eq!(
            (checks.max_peers, Vec::from_iter(checks.specs.iter().map(|spec| &*spec.id))),
            (Some(10), vec!["tcp-n2n", "udp-n2n"])
        );
    }
}
