//! Linkerd's lists of ports, and which protocol a port speaks.

use std::{fmt, ops::RangeInclusive};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Ports(Vec<RangeInclusive<u16>>);

impl Ports {
    /// Also returns the invalid items: those that are not a port, a range or a name that `resolve` knows.
    pub fn read(text: &str, resolve: &dyn Fn(&str) -> Option<u16>) -> (Self, Vec<String>) {
        let mut ports = Vec::new();
        let mut bad = Vec::new();
        let text = text.trim();
        for item in
            text.strip_suffix(',').unwrap_or(text).split(',').map(str::trim).filter(|_| !text.is_empty())
        {
            let (low, high) = item.split_once('-').unwrap_or((item, item));
            let range = low.parse().ok().zip(high.parse().ok()).filter(|(low, high)| low <= high);
            match resolve(item).map(|port| (port, port)).or(range) {
                Some((low, high)) => ports.push(low..=high),
                None => bad.push(item.to_owned()),
            }
        }
        (Self(ports), bad)
    }

    /// Reads a list that has brackets, quotes, or other separators than commas.
    pub fn probably_meant(text: &str, resolve: &dyn Fn(&str) -> Option<u16>) -> Self {
        let items =
            text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').filter(|item| !item.is_empty());
        Self::read(&Vec::from_iter(items).join(","), resolve).0
    }

    pub fn has(&self, port: u16) -> bool {
        self.0.iter().any(|range| range.contains(&port))
    }

    /// An annotation replaces the defaults, so a remedy must repeat what is there.
    pub fn with(&self, more: impl IntoIterator<Item = u16>) -> Self {
        more.into_iter().fold(self.clone(), |mut all, port| {
            all.0.extend((!all.has(port)).then_some(port..=port));
            all
        })
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let item = |range: &RangeInclusive<u16>| match (range.start(), range.end()) {
            (low, high) if low == high => low.to_string(),
            (low, high) => format!("{low}-{high}"),
        };
        f.write_str(&Vec::from_iter(self.0.iter().map(item)).join(","))
    }
}

pub struct Protocol {
    pub name: &'static str,
    /// Words that identify the protocol in the name of a port or an image.
    words: &'static [&'static str],
    /// Ports that nothing else is likely to use. The first is the protocol's default.
    own_ports: &'static [u16],
    /// Ports that mean this protocol only when the image is the protocol's own server.
    shared_ports: &'static [u16],
    /// The client sends nothing at first, so each connection waits until protocol detection times out.
    pub server_speaks_first: bool,
}

const fn protocol(
    name: &'static str,
    words: &'static [&'static str],
    own_ports: &'static [u16],
    shared_ports: &'static [u16],
) -> Protocol {
    Protocol { name, words, own_ports, shared_ports, server_speaks_first: false }
}

/// Ports that a server uses for something other than its own protocol.
const SIDE_PROTOCOLS: [(u16, &str); 6] = [
    (4369, "Erlang's port mapper"),
    (25672, "Erlang's distribution protocol"),
    (5552, "RabbitMQ's stream protocol"),
    (7199, "JMX"),
    (4444, "Galera's state transfer"),
    (16379, "Redis's cluster bus"),
];

static PROTOCOLS: [Protocol; 14] = [
    Protocol {
        server_speaks_first: true,
        ..protocol("MySQL", &["mysql", "mariadb", "percona", "galera"], &[3306, 33060], &[4444])
    },
    Protocol {
        server_speaks_first: true,
        ..protocol("SMTP", &["smtp", "postfix", "submission"], &[25, 587], &[])
    },
    Protocol { server_speaks_first: true, ..protocol("NATS", &["nats"], &[4222, 6222], &[]) },
    protocol("Redis Sentinel", &["sentinel"], &[26379], &[]),
    protocol("Redis", &["redis", "valkey"], &[6379, 16379], &[]),
    protocol("Cassandra", &["cassandra", "cql", "scylla"], &[9042, 9160], &[7000, 7001, 7199]),
    protocol("PostgreSQL", &["postgres", "postgresql", "pgbouncer"], &[5432, 6432], &[]),
    protocol("MongoDB", &["mongo", "mongodb"], &[27017], &[]),
    protocol("Memcached", &["memcache", "memcached"], &[11211], &[]),
    protocol("AMQP", &["amqp", "rabbitmq"], &[5672], &[5671, 5552, 4369, 25672]),
    protocol("Kafka", &["kafka"], &[9092], &[9093, 9094, 9095, 19092, 29092]),
    protocol("ZooKeeper", &["zookeeper"], &[2181], &[2888, 3888]),
    protocol("MQTT", &["mqtt", "mosquitto"], &[1883], &[]),
    protocol("Elasticsearch's transport", &[], &[9300], &[]),
];

/// These words can appear next to a protocol's name without changing its meaning.
const PLAIN_WORDS: [&str; 20] = [
    "tcp", "tls", "port", "server", "client", "db", "main", "primary", "replica", "cluster", "bus", "gossip",
    "broker", "internal", "external", "native", "xtradb", "stack", "eclipse", "cp",
];

/// A port whose name has one of these words is HTTP, whatever its number or image.
const HTTP_WORDS: [&str; 20] = [
    "http",
    "http2",
    "https",
    "h2c",
    "grpc",
    "ws",
    "web",
    "ui",
    "api",
    "rest",
    "metrics",
    "prom",
    "prometheus",
    "health",
    "healthz",
    "monitor",
    "management",
    "exporter",
    "operator",
    "admin",
];

fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(|c: char| !c.is_ascii_alphanumeric())
}

pub fn is_called_http(name: &str) -> bool {
    words(name).any(|word| HTTP_WORDS.contains(&word))
}

/// Returns `redis` for `registry.example.com:5000/library/redis:7`.
pub fn image_name(image: &str) -> &str {
    image.split('@').next().and_then(|name| name.rsplit('/').next()?.split(':').next()).unwrap_or_default()
}

impl Protocol {
    /// Matches only the protocol or its server. `kafka-connect` and `mongo-express` are different programs.
    pub fn named(name: &str) -> Option<&'static Self> {
        let is_a_protocol = |word: &str| PROTOCOLS.iter().any(|protocol| protocol.words.contains(&word));
        let is_plain = words(name)
            .all(|word| is_a_protocol(word) || PLAIN_WORDS.contains(&word) || word.parse::<u16>().is_ok());
        PROTOCOLS
            .iter()
            .find(|protocol| words(name).any(|word| protocol.words.contains(&word)))
            .filter(|_| is_plain)
    }

    pub fn of_image(image: &str) -> Option<&'static Self> {
        Self::named(image_name(image))
    }

    pub fn on_port(port: u16) -> Option<&'static Self> {
        PROTOCOLS.iter().find(|protocol| protocol.own_ports.contains(&port))
    }

    pub fn name_on(&self, port: u16) -> &'static str {
        let is_its_own = self.own_ports.contains(&port) || self.also_uses(port);
        SIDE_PROTOCOLS
            .iter()
            .find(|(side, _)| *side == port && is_its_own)
            .map_or(self.name, |(_, name)| name)
    }

    pub fn default_port(&self) -> u16 {
        self.own_ports[0]
    }

    pub fn also_uses(&self, port: u16) -> bool {
        self.shared_ports.contains(&port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_have_ranges_names_spaces_and_one_trailing_comma() {
        let read = |text| {
            let (ports, bad) = Ports::read(text, &|name| (name == "my-db").then_some(3307));
            (ports.to_string(), bad.join("|"))
        };
        assert_eq!(read(" 25, 4000-4002 ,my-db,"), ("25,4000-4002,3307".to_owned(), String::new()));
        assert_eq!(read("0,65536,9-8,other,1;2,,"), ("0".to_owned(), "65536|9-8|other|1;2|".to_owned()));
        assert_eq!(read(""), Default::default());
    }

    #[test]
    fn a_tool_that_is_named_after_a_server_is_not_that_server() {
        let name = |image| Protocol::of_image(image).map(|protocol| protocol.name);
        assert_eq!(name("registry:5000/bitnami/redis-sentinel:7@sha256:0"), Some("Redis Sentinel"));
        assert_eq!(name("percona/percona-xtradb-cluster"), Some("MySQL"));
        for tool in [
            "prom/mysqld-exporter",
            "oliver006/redis_exporter",
            "mongo-express",
            "kafka-ui",
            "cp-kafka-connect",
            "redis/app",
        ] {
            assert_eq!(name(tool), None, "{tool}");
        }
    }
}
