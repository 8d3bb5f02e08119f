//! A stub resolver that counts its attempts. The system resolver hides a lost query as a five-second delay.

use std::{
    fmt::Display,
    fs,
    net::{IpAddr, SocketAddr},
    path::Path,
    time::Duration,
};

use hickory_proto::{
    op::{Edns, Message, Query, ResponseCode},
    rr::{Name, RecordType},
};
use keelwatch_results::network::ErrorClass;
use tokio::{
    net::UdpSocket,
    time::{Instant, timeout_at},
};

use super::Prober;
use crate::{
    any_address_like,
    protocol::{ProbeFailure, ProbeResult, Reading},
};

const ATTEMPTS: u16 = 3;
const PORT: u16 = 53;
const MAX_ANSWER_BYTES: u16 = 1232;

pub struct Resolver {
    servers: Vec<SocketAddr>,
    search: Vec<String>,
    ndots: usize,
    hosts: String,
}

#[derive(Debug, Default)]
pub struct Resolved {
    pub addresses: Vec<IpAddr>,
    attempts: u16,
    /// The search domain under which the name was found.
    suffix: Option<String>,
}

/// Why a name got no usable answer.
enum NoAnswer {
    /// The server reported an error of its own. Resolvers go on to the next search domain.
    ServerError(String),
    Silence(String),
}

/// Where and for how long one name is looked up.
#[derive(Clone, Copy)]
struct Lookup<'a> {
    servers: &'a [SocketAddr],
    attempt_time: Duration,
    deadline: Instant,
}

impl Prober<'_> {
    pub(super) async fn lookup(
        &self,
        name: &str,
        expect: Option<IpAddr>,
        server: Option<SocketAddr>,
    ) -> Result<ProbeResult, ProbeFailure> {
        let started = Instant::now();
        let resolved = self.resolver.resolve(name, server, self.timeout).await?;
        match expect.filter(|expected| !resolved.addresses.contains(expected)) {
            Some(expected) => {
                let detail = format!("{}, and not to {expected}", resolved.describe(name));
                Err(ProbeFailure::new(ErrorClass::WrongAnswer, detail))
            }
            None => Ok(resolved.into_result(started)),
        }
    }

    /// An upstream server's error is accepted here, because an air-gapped cluster has no upstream.
    pub(super) async fn lookup_missing_name(&self, name: &str) -> Result<ProbeResult, ProbeFailure> {
        let started = Instant::now();
        let (resolved, _) = self.resolver.search(name, None, self.timeout).await?;
        if resolved.addresses.is_empty() {
            return Ok(resolved.into_result(started));
        }
        let detail = format!("{}, although it does not exist", resolved.describe(name));
        Err(ProbeFailure::new(ErrorClass::WrongAnswer, detail))
    }
}

impl Resolved {
    fn describe(&self, name: &str) -> String {
        let addresses = Vec::from_iter(self.addresses.iter().map(IpAddr::to_string)).join(", ");
        match &self.suffix {
            Some(suffix) => format!("under the search domain {suffix}, {name} resolves to {addresses}"),
            None => format!("{name} resolves to {addresses}"),
        }
    }

    fn into_result(self, started: Instant) -> ProbeResult {
        ProbeResult {
            reading: Some(Reading::Attempts(self.attempts)),
            ..ProbeResult::after(started.elapsed())
        }
    }
}

impl Resolver {
    /// As the C library does, it ignores files that are missing and lines that it does not know.
    pub fn read(etc: &Path) -> Self {
        let (config, _) =
            resolv_conf::Config::parse_with_errors(&fs::read(etc.join("resolv.conf")).unwrap_or_default());
        Self {
            servers: config
                .get_nameservers_or_local()
                .into_iter()
                .map(|ip| SocketAddr::new(ip.into(), PORT))
                .collect(),
            search: config
                .get_last_search_or_domain()
                .map(|domain| domain.trim_end_matches('.').to_owned())
                .collect(),
            ndots: config.ndots as usize,
            hosts: fs::read_to_string(etc.join("hosts")).unwrap_or_default(),
        }
    }

    pub fn search_domains(&self) -> &[String] {
        &self.search
    }

    /// A name with a final dot skips the search path. With `server`, only that server is asked.
    pub async fn resolve(
        &self,
        name: &str,
        server: Option<SocketAddr>,
        time_limit: Duration,
    ) -> Result<Resolved, ProbeFailure> {
        match self.search(name, server, time_limit).await? {
            (resolved, _) if !resolved.addresses.is_empty() => Ok(resolved),
            (_, Some(server_error)) => Err(ProbeFailure::new(ErrorClass::Dns, server_error)),
            (_, None) => Err(ProbeFailure::new(ErrorClass::NoSuchName, format!("{name} has no address"))),
        }
    }

    /// Tries each search domain until one has an address. Also returns the first error that a server reported.
    async fn search(
        &self,
        name: &str,
        server: Option<SocketAddr>,
        time_limit: Duration,
    ) -> Result<(Resolved, Option<String>), ProbeFailure> {
        let lookup = Lookup {
            servers: if server.is_some() { server.as_slice() } else { &self.servers },
            attempt_time: time_limit / 2,
            // Two attempts can be lost in one search, and a third still has time for its answer.
            deadline: Instant::now() + time_limit * 5 / 4,
        };
        let mut resolved = Resolved { addresses: self.in_hosts_file(name), attempts: 1, suffix: None };
        let mut server_error = None;
        for suffix in self.suffixes(name) {
            if !resolved.addresses.is_empty() {
                break;
            }
            let stem = name.trim_end_matches('.');
            let candidate = suffix.map_or(format!("{stem}."), |suffix| format!("{stem}.{suffix}."));
            let Ok(candidate) = Name::from_ascii(&candidate) else { continue };
            match lookup.ask_both_families(&candidate).await {
                Ok(Resolved { addresses, attempts, .. }) => {
                    let attempts = attempts.max(resolved.attempts);
                    resolved = Resolved { addresses, attempts, suffix: suffix.map(str::to_owned) };
                }
                Err(NoAnswer::ServerError(problem)) => server_error = server_error.or(Some(problem)),
                Err(NoAnswer::Silence(problem)) => return Err(ProbeFailure::new(ErrorClass::Dns, problem)),
            }
        }
        Ok((resolved, server_error))
    }

    fn in_hosts_file(&self, name: &str) -> Vec<IpAddr> {
        let address_of = |line: &str| {
            let mut words = line.split('#').next()?.split_whitespace();
            let address = words.next()?.parse().ok()?;
            words.any(|word| word.eq_ignore_ascii_case(name.trim_end_matches('.'))).then_some(address)
        };
        self.hosts.lines().filter_map(address_of).collect()
    }

    /// Returns the search domains in the order in which they are tried. `None` is the name as it is.
    fn suffixes(&self, name: &str) -> Vec<Option<&str>> {
        if name.ends_with('.') {
            return vec![None];
        }
        let mut suffixes: Vec<_> = self.search.iter().map(|domain| Some(domain.as_str())).collect();
        let as_it_is = if name.matches('.').count() >= self.ndots { 0 } else { suffixes.len() };
        suffixes.insert(as_it_is, None);
        suffixes
    }
}

impl Lookup<'_> {
    /// Both queries are sent at once, as the C library does, because a race between them is a known way to lose
    /// one.
    async fn ask_both_families(self, name: &Name) -> Result<Resolved, NoAnswer> {
        let (v4, v6) = tokio::join!(self.ask(name, RecordType::A), self.ask(name, RecordType::AAAA));
        let mut resolved = v4?;
        let v6 = match v6 {
            Err(_) if !resolved.addresses.is_empty() => Resolved { attempts: ATTEMPTS, ..Default::default() },
            other => other?,
        };
        resolved.addresses.extend(v6.addresses);
        resolved.attempts = resolved.attempts.max(v6.attempts);
        Ok(resolved)
    }

    async fn ask(self, name: &Name, kind: RecordType) -> Result<Resolved, NoAnswer> {
        let mut problem = NoAnswer::Silence(format!("no time was left to look up {name}"));
        for (attempts, server) in (1..=ATTEMPTS).zip(self.servers.iter().cycle()) {
            let now = Instant::now();
            if now >= self.deadline {
                break;
            }
            let describe = |cause: &dyn Display| format!("{cause} for {name} from {}", server.ip());
            let until = self.deadline.min(now + self.attempt_time);
            problem = match timeout_at(until, exchange(*server, name, kind)).await {
                Ok(Ok(answer)) => match answer.metadata.response_code {
                    ResponseCode::NoError | ResponseCode::NXDomain => {
                        let addresses = answer.answers.iter().filter_map(|record| record.data.ip_addr());
                        return Ok(Resolved { addresses: addresses.collect(), attempts, suffix: None });
                    }
                    code => NoAnswer::ServerError(describe(&code)),
                },
                Ok(Err(error)) => NoAnswer::Silence(describe(&error)),
                Err(_) => NoAnswer::Silence(describe(&"no answer")),
            };
        }
        Err(problem)
    }
}

async fn exchange(server: SocketAddr, name: &Name, kind: RecordType) -> std::io::Result<Message> {
    let mut query = Message::query();
    let mut edns = Edns::new();
    edns.set_max_payload(MAX_ANSWER_BYTES);
    query.add_query(Query::query(name.clone(), kind)).set_edns(edns).metadata.recursion_desired = true;
    let socket = UdpSocket::bind(any_address_like(server.ip())).await?;
    socket.connect(server).await?;
    socket.send(&query.to_vec().map_err(std::io::Error::other)?).await?;
    let mut buffer = vec![0; MAX_ANSWER_BYTES.into()];
    loop {
        // A plain `recv` is not woken by "connection refused", which is how a Service with no pods answers.
        let length = socket.async_io(tokio::io::Interest::READABLE | tokio::io::Interest::ERROR, || {
            socket.take_error()?.map_or_else(|| socket.try_recv(&mut buffer), Err)
        });
        let length = length.await?;
        if let Some(answer) =
            Message::from_vec(&buffer[..length]).ok().filter(|m| m.metadata.id == query.metadata.id)
        {
            return Ok(answer);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        collections::HashSet,
        sync::{Arc, Mutex},
    };

    use hickory_proto::rr::{RData, Record};

    use super::*;

    const TIME_LIMIT: Duration = Duration::from_secs(1);
    const ADDRESS: [u8; 4] = [10, 96, 0, 1];

    /// Knows one name, has a wildcard under `corp.example`, and fails under `broken.example`. Returns the names that it was asked for.
    async fn resolver(drop_first_query: bool) -> (Resolver, Arc<Mutex<Vec<String>>>) {
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let search = ["agents.svc.cluster.local", "svc.cluster.local"].map(str::to_owned).to_vec();
        let hosts = "# 10.0.0.9 api\n10.0.0.1 lb api # the balancer\n".to_owned();
        let resolver = Resolver { servers: vec![socket.local_addr().unwrap()], search, ndots: 5, hosts };
        let asked = Arc::new(Mutex::new(Vec::new()));
        let log = asked.clone();
        tokio::spawn(async move {
            let mut buffer = [0; 512];
            let mut seen = HashSet::new();
            while let Ok((length, peer)) = socket.recv_from(&mut buffer).await {
                let mut message = Message::from_vec(&buffer[..length]).unwrap().into_response();
                let query = message.queries[0].clone();
                if query.query_type() == RecordType::A {
                    log.lock().unwrap().push(query.name().to_string());
                    if seen.insert(query.name().clone()) && drop_first_query {
                        continue;
                    }
                    let name = query.name().to_string();
                    if name.ends_with(".broken.example.") {
                        message.metadata.response_code = ResponseCode::ServFail;
                    } else if name == "kubernetes.default.svc.cluster.local."
                        || name.ends_with(".corp.example.")
                    {
                        let data = RData::A(std::net::Ipv4Addr::from(ADDRESS).into());
                        message.add_answer(Record::from_rdata(query.name().clone(), 5, data));
                    }
                }
                socket.send_to(&message.to_vec().unwrap(), peer).await.unwrap();
            }
        });
        (resolver, asked)
    }

    #[tokio::test]
    async fn a_dropped_first_query_is_counted_as_a_second_attempt() {
        let (resolver, _) = resolver(true).await;
        let resolved =
            resolver.resolve("kubernetes.default.svc.cluster.local.", None, TIME_LIMIT).await.unwrap();
        assert_eq!((resolved.addresses, resolved.attempts), (vec![ADDRESS.into()], 2));
    }

    #[tokio::test]
    async fn the_search_path_is_used_unless_the_name_ends_in_a_dot() {
        let (resolver, asked) = resolver(false).await;
        assert_eq!(
            resolver.resolve("kubernetes.default", None, TIME_LIMIT).await.unwrap().addresses,
            [IpAddr::from(ADDRESS)]
        );
        let absolute = resolver.resolve("kubernetes.default.", None, TIME_LIMIT).await;
        assert_eq!(absolute.err().unwrap().class, ErrorClass::NoSuchName);
        let expected = [
            "kubernetes.default.agents.svc.cluster.local.",
            "kubernetes.default.svc.cluster.local.",
            "kubernetes.default.",
        ];
        assert_eq!(*asked.lock().unwrap(), expected);
    }

    #[tokio::test]
    async fn a_search_goes_past_a_failing_domain_and_names_the_one_with_a_wildcard() {
        let search = ["broken.example", "corp.example"].map(str::to_owned).to_vec();
        let resolver = Resolver { search, ..resolver(false).await.0 };
        let resolved = resolver.resolve("missing", None, TIME_LIMIT).await.unwrap();
        assert_eq!(
            resolved.describe("missing"),
            "under the search domain corp.example, missing resolves to 10.96.0.1"
        );
        let failure = resolver.resolve("a.broken.example.", None, TIME_LIMIT).await.unwrap_err();
        assert_eq!(failure.class, ErrorClass::Dns);
    }

    #[tokio::test]
    async fn a_server_that_is_named_is_the_only_one_asked() {
        let (resolver, asked) = resolver(false).await;
        let (other, asked_of_other) = self::resolver(false).await;
        resolver.resolve("a.corp.example.", Some(other.servers[0]), TIME_LIMIT).await.unwrap();
        assert_eq!([asked, asked_of_other].map(|log| log.lock().unwrap().len()), [0, 1]);
    }

    #[tokio::test]
    async fn the_hosts_file_comes_first() {
        let (resolver, asked) = resolver(false).await;
        assert_eq!(
            resolver.resolve("API.", None, TIME_LIMIT).await.unwrap().addresses,
            [IpAddr::from([10, 0, 0, 1])]
        );
        assert!(asked.lock().unwrap().is_empty());
    }

    #[tokio::test]
    async fn a_server_that_is_not_there_is_named_with_the_cause() {
        let closed = UdpSocket::bind("127.0.0.1:0").await.unwrap().local_addr().unwrap();
        let resolver = Resolver { servers: vec![closed], ..resolver(false).await.0 };
        let failure = resolver.resolve("example.", None, TIME_LIMIT).await.err().unwrap();
        assert!(failure.detail.contains("refused") && failure.detail.contains("127.0.0.1"), "{failure:?}");
    }
}
