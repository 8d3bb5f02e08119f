//! What to check, before it is known which hosts and addresses there are.

use std::{net::IpAddr, str::FromStr, time::Duration};

use http::Uri;
use keelwatch_agent::protocol::Https;
use keelwatch_results::network::{Check, Network};

use crate::model::{IpFamily, Mesh};

#[derive(Debug, Clone, Default)]
pub struct Checks {
    pub(crate) specs: Vec<JobSpec>,
    /// Each host probes at most this many peers, whatever the size of the cluster.
    pub(crate) max_peers: Option<usize>,
}

#[derive(Debug, Clone)]
pub struct JobSpec {
    pub id: String,
    pub check: Check,
    pub from: Network,
    pub aim: Aim,
    pub period: Duration,
    /// The period grows with the number of hosts, to limit the load on the destination.
    pub scale_period: bool,
}

#[derive(Debug, Clone)]
pub enum Aim {
    Hosts(Mesh),
    Endpoints(Vec<WantedEndpoint>),
}

#[derive(Debug, Clone)]
pub enum WantedEndpoint {
    /// The API server, through its Service.
    ApiInternal,
    /// Names that go through the DNS search path, as those of applications do.
    SearchedNames,
    /// Each backend of the API server's Service, or for a lookup, of the DNS Service.
    Backends,
    ApiExternal,
    /// The Service in front of the agents.
    Service,
    Given(Endpoint),
}

/// Something outside the cluster that the user wants checked.
#[derive(Debug, Clone)]
pub struct Endpoint {
    pub(crate) name: String,
    pub(crate) check: Check,
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) path: String,
    pub(crate) verify: bool,
    pub(crate) statuses: Vec<u16>,
    pub(crate) ca_pem: Option<String>,
}

impl Checks {
    /// Returns NWPD's default jobs with their IDs, plus ping and the checks that only keelwatch has.
    pub fn standard(period: Duration, scale_period: bool) -> Self {
        let mut specs = Vec::new();
        let mut add = |id: String, check, from, aim: Aim| {
            let scale_period = scale_period && matches!(aim, Aim::Endpoints(_));
            specs.push(JobSpec { id, check, from, aim, period, scale_period });
        };
        let aim_at = |wanted: &[WantedEndpoint]| Aim::Endpoints(wanted.to_vec());
        for from in [Network::Host, Network::Pod] {
            let f = letter(from);
            for (family, suffix) in [(IpFamily::V4, ""), (IpFamily::V6, "-ipv6")] {
                for network in [Network::Host, Network::Pod] {
                    add(
                        format!("tcp-{f}2{}{suffix}", letter(network)),
                        Check::Tcp,
                        from,
                        Aim::Hosts(Mesh { network, family, port: None }),
                    );
                }
            }
            add(
                format!("ping-{f}2n"),
                Check::Ping,
                from,
                Aim::Hosts(Mesh { network: Network::Host, family: IpFamily::V4, port: None }),
            );
            add(format!("tcp-{f}2api-int"), Check::Tcp, from, aim_at(&[WantedEndpoint::ApiInternal]));
            add(format!("tcp-{f}2api-ext"), Check::Tcp, from, aim_at(&[WantedEndpoint::ApiExternal]));
            add(format!("https-{f}2api-ext"), Check::Https, from, aim_at(&[WantedEndpoint::ApiExternal]));
        }
        add("https-p2api-int".to_owned(), Check::Https, Network::Pod, aim_at(&[WantedEndpoint::ApiInternal]));
        add("nslookup-n".to_owned(), Check::Dns, Network::Host, aim_at(&[WantedEndpoint::ApiExternal]));
        add(
            "nslookup-p".to_owned(),
            Check::Dns,
            Network::Pod,
            aim_at(&[WantedEndpoint::ApiInternal, WantedEndpoint::ApiExternal]),
        );
        Self::around(specs, None)
    }

    /// Adds keelwatch's checks to NWPD's jobs: UDP for each TCP mesh, a ClusterIP, DNS through the search path,
    /// and each DNS pod and API server.
    pub(crate) fn around(mut specs: Vec<JobSpec>, max_peers: Option<usize>) -> Self {
        let beside = |spec: &JobSpec| match (&spec.aim, spec.check, spec.from) {
            (Aim::Hosts(Mesh { port: None, network, family }), Check::Tcp, from) => {
                let id = format!("udp-{}", spec.id.strip_prefix("tcp-").unwrap_or(&spec.id));
                let mut extra = vec![JobSpec { id, check: Check::Udp, ..spec.clone() }];
                if (from, *network, *family) == (Network::Pod, Network::Pod, IpFamily::V4) {
                    extra.push(JobSpec {
                        id: "tcp-p2svc".to_owned(),
                        aim: Aim::Endpoints(vec![WantedEndpoint::Service]),
                        ..spec.clone()
                    });
                }
                extra
            }
            (Aim::Endpoints(wanted), Check::Dns | Check::Https, Network::Pod)
                if wanted.iter().any(|w| matches!(w, WantedEndpoint::ApiInternal)) =>
            {
                let searched =
                    (spec.check == Check::Dns).then_some(("search", WantedEndpoint::SearchedNames));
                let extra = |(suffix, wanted)| JobSpec {
                    id: format!("{}-{suffix}", spec.id),
                    aim: Aim::Endpoints(vec![wanted]),
                    ..spec.clone()
                };
                searched.into_iter().chain([("direct", WantedEndpoint::Backends)]).map(extra).collect()
            }
            _ => Vec::new(),
        };
        for extra in specs.iter().flat_map(beside).collect::<Vec<_>>() {
            if specs.iter().all(|spec| spec.id != extra.id) {
                specs.push(extra);
            }
        }
        Self { specs, max_peers }
    }

    /// Probes the endpoint from both networks. A DNS name is added to NWPD's lookup job, if there is one.
    pub fn add_endpoint(&mut self, endpoint: &Endpoint, period: Duration, scale_period: bool) {
        for from in [Network::Host, Network::Pod] {
            let id = match endpoint.check {
                Check::Dns => format!("nslookup-{}", letter(from)),
                Check::Https => format!("https-{}2ext", letter(from)),
                Check::Ping => format!("ping-{}2ext", letter(from)),
                Check::Tcp | Check::Udp => format!("tcp-{}2ext", letter(from)),
            };
            let wanted = WantedEndpoint::Given(endpoint.clone());
            match self.specs.iter_mut().find(|spec| spec.id == id && spec.check == endpoint.check) {
                Some(JobSpec { aim: Aim::Endpoints(all), .. }) => all.push(wanted),
                _ => self.specs.push(JobSpec {
                    id,
                    check: endpoint.check,
                    from,
                    aim: Aim::Endpoints(vec![wanted]),
                    period,
                    scale_period,
                }),
            }
        }
    }

    pub fn remove(&mut self, check: Check) {
        self.specs.retain(|spec| spec.check != check);
    }
}

fn letter(network: Network) -> char {
    if network == Network::Host { 'n' } else { 'p' }
}

impl Endpoint {
    pub(crate) fn new(check: Check, name: &str, host: &str, port: u16) -> Self {
        let name = name.trim_end_matches('.').to_owned();
        let host = host.trim_matches(['[', ']']).to_owned();
        Self {
            name,
            check,
            host,
            port,
            path: "/".to_owned(),
            verify: true,
            statuses: Vec::new(),
            ca_pem: None,
        }
    }

    /// Sets CAs to trust in addition to the system's.
    pub fn trusting(self, ca_pem: Option<String>) -> Self {
        Self { ca_pem, ..self }
    }

    pub(crate) fn is_named(&self) -> bool {
        self.host.parse::<IpAddr>().is_err()
    }

    pub(crate) fn request(&self) -> Https {
        let Self { host, port, path, verify, statuses, ca_pem, .. } = self.clone();
        Https { host, port, path, server_name: None, verify, ca_pem, statuses }
    }
}

/// `tcp://HOST:PORT`, `dns://NAME`, `ping://ADDRESS` or `https://HOST[:PORT][/PATH][#STATUS+STATUS]`.
impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('@') {
            return Err(
                "an endpoint must not contain credentials, because it is written to the results".to_owned()
            );
        }
        let bad = |problem: &str| format!("{text:?} {problem}");
        let forms =
            || bad("is not tcp://HOST:PORT, https://HOST[:PORT][/PATH], dns://NAME or ping://ADDRESS");
        let (url, statuses) =
            text.split_once('#').map_or((text, None), |(url, statuses)| (url, Some(statuses)));
        let uri: Uri = url.parse().map_err(|_| forms())?;
        let authority = uri.authority().ok_or_else(forms)?;
        let name = authority.as_str();
        let host = authority.host();
        let has_port = authority.as_str() != authority.host();
        let endpoint = match (uri.scheme_str(), uri.port_u16(), statuses) {
            (Some("tcp"), Some(port), None) => Self::new(Check::Tcp, name, host, port),
            (Some("dns"), _, None) if !has_port => Self::new(Check::Dns, name, host, 0),
            (Some("ping"), _, None) if !has_port => Self::new(Check::Ping, name, host, 0),
            (Some("https"), port, _) if port.is_some() == has_port => {
                let status = |code: &str| code.parse().ok().filter(|code| (100..600).contains(code));
                let statuses =
                    statuses.map_or(Some(Vec::new()), |list| list.split('+').map(status).collect());
                let statuses = statuses.ok_or_else(|| bad("must end in statuses such as #200+401"))?;
                // The query may contain a token, so it is sent but left out of the name.
                let name = format!("{name}{}", uri.path().trim_end_matches('/'));
                let path = uri.path_and_query().map_or("/", |path| path.as_str()).to_owned();
                Self { path, statuses, ..Self::new(Check::Https, &name, host, port.unwrap_or(443)) }
            }
            _ => return Err(forms()),
        };
        if endpoint.check == Check::Ping && endpoint.is_named() { Err(forms()) } else { Ok(endpoint) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_standard_checks_have_all_nineteen_of_nwpds_job_ids() {
        let checks = Checks::standard(Duration::from_secs(5), false);
        let nwpd = "tcp-n2n tcp-p2n tcp-n2n-ipv6 tcp-p2n-ipv6 tcp-n2p tcp-p2p tcp-n2p-ipv6 tcp-p2p-ipv6 tcp-n2api-int tcp-p2api-int \
            tcp-n2api-ext tcp-p2api-ext https-p2api-int https-n2api-ext https-p2api-ext nslookup-n nslookup-p ping-n2n ping-p2n";
        for id in nwpd.split(' ').chain(["udp-p2p", "udp-n2n-ipv6", "tcp-p2svc", "nslookup-p-search"]) {
            assert_eq!(checks.specs.iter().filter(|spec| spec.id == id).count(), 1, "{id}");
        }
    }

    #[test]
    fn endpoints_are_written_as_urls() {
        let https: Endpoint = "https://[::1]:8443/healthz?key=1#200+401".parse().unwrap();
        assert_eq!((&*https.name, &*https.host, https.port), ("[::1]:8443/healthz", "::1", 8443));
        assert_eq!((&*https.path, https.statuses), ("/healthz?key=1", vec![200, 401]));
        for text in [
            "example.com",
            "tcp://db",
            "https://a:99999",
            "https://a#ok",
            "ping://name",
            "http://a",
            "https://u:p@a",
            "dns://a:53",
        ] {
            assert!(text.parse::<Endpoint>().is_err(), "{text}");
        }
    }
}
