//! A stub resolver that counts its attempts. The system resolver hides a lost query as a five-second delay.

use std::{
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
    time::{Instant, timeout},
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

pub struct Resolved {
    pub addresses: Vec<IpAddr>,
    attempts: u16,
}

impl Prober<'_> {
    pub(super) async fn lookup(
        &self,
        name: &str,
        expect: Option<IpAddr>,
    ) -> Result<ProbeResult, ProbeFailure> {
        let started = Instant::now();
        let Resolved { addresses, attempts } = self.resolver.resolve(name, self.timeout).await?;
        match expect.filter(|expected| !addresses.contains(expected)) {
            Some(expected) => {
                Err(ProbeFailure::new(ErrorClass::WrongAnswer, format!("got {addresses:?}, not {expected}")))
            }
            None => Ok(ProbeResult {
                reading: Some(Reading::Attempts(attempts)),
                ..ProbeResult::after(started.elapsed())
            }),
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

    /// A name with a final dot skips the search path. `time_limit` is shared between the attempts of one
    /// query.
    pub async fn resolve(&self, name: &str, time_limit: Duration) -> Result<Resolved, ProbeFailure> {
        let mut resolved = Resolved { addresses: self.in_hosts_file(name), attempts: 1 };
        for candidate in self.candidates(name) {
            if !resolved.addresses.is_empty() {
                break;
            }
            let Ok(name) = Name::from_ascii(&candidate) else { continue };
            // Both queries are sent at once, as the C library does, because a race between them is a known
            // way to lose one.
            let (v4, v6) = tokio::join!(
                self.ask(&name, RecordType::A, time_limit),
                self.ask(&name, RecordType::AAAA, time_limit)
            );
            let v6 = v6.or_else(|failure| match &v4 {
                Ok(v4) if !v4.addresses.is_empty() => {
                    Ok(Resolved { addresses: Vec::new(), attempts: ATTEMPTS })
                }
                _ => Err(failure),
            });
            for answer in [v4?, v6?] {
                resolved.addresses.extend(answer.addresses);
                resolved.attempts = resolved.attempts.max(answer.attempts);
            }
        }
        match resolved.addresses[..] {
            [] => Err(ProbeFailure::new(ErrorClass::NoSuchName, format!("{name} has no address"))),
            _ => Ok(resolved),
        }
    }

    fn in_hosts_file(&self, name: &str) -> Vec<IpAddr> {
        let address_of = |line: &str| {
            let mut words = line.split('#').next()?.split_whitespace();
            let address = words.next()?.parse().ok()?;
            words.any(|word| word.eq_ignore_ascii_case(name.trim_end_matches('.'))).then_some(address)
        };
        self.hosts.lines().filter_map(address_of).collect()
    }

    fn candidates(&self, name: &str) -> Vec<String> {
        if name.ends_with('.') {
            return vec![name.to_owned()];
        }
        let mut candidates: Vec<_> = self.search.iter().map(|domain| format!("{name}.{domain}.")).collect();
        let as_it_is = if name.matches('.').count() >= self.ndots { 0 } else { candidates.len() };
        candidates.insert(as_it_is, format!("{name}."));
        candidates
    }

    async fn ask(
        &self,
        name: &Name,
        kind: RecordType,
        time_limit: Duration,
    ) -> Result<Resolved, ProbeFailure> {
        let mut problem = String::new();
        for (attempts, server) in (1..=ATTEMPTS).zip(self.servers.iter().cycle()) {
            let cause = match timeout(time_limit / 2, exchange(*server, name, kind)).await {
                Ok(Ok(answer))
                    if matches!(
                        answer.metadata.response_code,
                        ResponseCode::NoError | ResponseCode::NXDomain
                    ) =>
                {
                    let addresses =
                        answer.answers.iter().filter_map(|record| record.data.ip_addr()).collect();
                    return Ok(Resolved { addresses, attempts });
                }
                Ok(Ok(answer)) => answer.metadata.response_code.to_string(),
                Ok(Err(error)) => error.to_string(),
                Err(_) => "no answer".to_owned(),
            };
            problem = format!("{cause} from {}, in {attempts} attempts", server.ip());
        }
        Err(ProbeFailure::new(ErrorClass::Dns, problem))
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

    /// Knows one name. Returns the names that it was asked for.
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
                    if query.name().to_string() == "kubernetes.default.svc.cluster.local." {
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
        let resolved = resolver.resolve("kubernetes.default.svc.cluster.local.", TIME_LIMIT).await.unwrap();
        assert_eq!((resolved.addresses, resolved.attempts), (vec![ADDRESS.into()], 2));
    }

    #[tokio::test]
    async fn the_search_path_is_used_unless_the_name_ends_in_a_dot() {
        let (resolver, asked) = resolver(false).await;
        assert_eq!(
            resolver.resolve("kubernetes.default", TIME_LIMIT).await.unwrap().addresses,
            [IpAddr::from(ADDRESS)]
        );
        let absolute = resolver.resolve("kubernetes.default.", TIME_LIMIT).await;
        assert_eq!(absolute.err().unwrap().class, ErrorClass::NoSuchName);
        let expected = [
            "kubernetes.default.agents.svc.cluster.local.",
            "kubernetes.default.svc.cluster.local.",
            "kubernetes.default.",
        ];
        assert_eq!(*asked.lock().unwrap(), expected);
    }

    #[tokio::test]
    async fn the_hosts_file_comes_first() {
        let (resolver, asked) = resolver(false).await;
        assert_eq!(
            resolver.resolve("API.", TIME_LIMIT).await.unwrap().addresses,
            [IpAddr::from([10, 0, 0, 1])]
        );
        assert!(asked.lock().unwrap().is_empty());
    }

    #[tokio::test]
    async fn a_server_that_is_not_there_is_named_with_the_cause() {
        let closed = UdpSocket::bind("127.0.0.1:0").await.unwrap().local_addr().unwrap();
        let resolver = Resolver { servers: vec![closed], ..resolver(false).await.0 };
        let failure = resolver.resolve("example.", TIME_LIMIT).await.err().unwrap();
        assert!(failure.detail.contains("refused") && failure.detail.contains("127.0.0.1"), "{failure:?}");
    }
}
