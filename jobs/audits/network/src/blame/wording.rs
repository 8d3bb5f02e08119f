//! The text of the findings about faults between nodes.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use keelwatch_results::{
    Finding, Severity,
    network::{Check, ErrorClass, NODE_UNREACHABLE, Network},
    text::{count, some_of},
};

use super::{Explained, causes::Cause, evidence::Symptom, suspects::Culprit};
use crate::{
    model::{EdgeRef, HostId, IpFamily, Sweep},
    tally::EdgeProblem,
};

const FILTERED: &str = "network.filtered";
const ICMP: &str = "network.icmp";
/// A partial fault is a failure, and not a warning, if this share of connections fails.
const FAILING_SHARE: f64 = 1.0 / 3.0;

/// IP and TCP headers, with the timestamp option that Linux sends.
fn header_bytes(family: IpFamily) -> u32 {
    if family == IpFamily::V4 { 52 } else { 72 }
}

pub fn describe(sweep: &Sweep, cause: &Cause) -> Explained {
    let place = FaultLocation::of(sweep, cause);
    let is_severe = cause.totals.as_ref().is_none_or(|totals| totals.error_share() >= FAILING_SHARE);
    let by_rate = if is_severe { Severity::Fail } else { Severity::Warn };
    // Many networks filter ping or UDP everywhere, on purpose.
    let is_filtered = cause.symptom.may_be_a_filter()
        && cause.culprit == Culprit::Everywhere
        && cause.probes.iter().all(|at| sweep.tally(*at).has_never_worked());
    let (code, severity, what, remedy) = match cause.symptom {
        Symptom::Cut => (place.code, Severity::Fail, "Traffic does not get through", place.remedy.clone()),
        Symptom::Mtu => (
            "network.mtu",
            by_rate,
            "Large packets are dropped",
            "Lower the MTU of the pod network or the interface to the largest size that gets through, and \
             allow ICMP \"too big\" messages.".to_owned(),
        ),
        Symptom::Loss => (
            "network.loss",
            by_rate,
            "Packets are lost",
            "Look for drops in `ip -s link` and `conntrack -S`, a full conntrack table, and a bad link in a bond or \
             an ECMP group.".to_owned(),
        ),
        Symptom::Udp if is_filtered && is_in_the_pod_network_only(sweep, cause) => (
            "network.loss",
            Severity::Warn,
            "Every datagram of the pods is lost, although UDP works on the host network,",
            "Look for a NetworkPolicy or a rule of the network plugin that drops UDP. If that is on purpose, set --udp=false."
                .to_owned(),
        ),
        Symptom::Udp if is_filtered => (
            FILTERED,
            Severity::Info,
            "UDP does not get through, although TCP does,",
            "If UDP is filtered on purpose, set --udp=false. Otherwise open the agents' UDP port, so that loss and \
             its direction can be measured.".to_owned(),
        ),
        Symptom::Udp => (
            "network.loss",
            Severity::Warn,
            "Every datagram is lost, although TCP works,",
            "Compare the firewall rules for the agents' UDP port with those of the other nodes.".to_owned(),
        ),
        Symptom::Latency => (
            "network.latency",
            Severity::Warn,
            "Connections are slow",
            "Look for a saturated link or CPU. If the distance explains it, raise --max-latency.".to_owned(),
        ),
        Symptom::Icmp => (
            ICMP,
            if is_filtered { Severity::Info } else { Severity::Warn },
            "Ping gets no answer, although TCP works,",
            "Allow ICMP: path MTU discovery needs it. If ping is filtered on purpose, set --ping=false.".to_owned(),
        ),
    };
    let mut message = format!("{what} {}{}. ", place.text, where_in_the_stack(sweep, cause));
    message.extend(cause.totals.as_ref().map(|totals| format!("{}. ", totals.describe())));
    message += &summary(sweep, &cause.probes);
    message.extend(bracket(sweep, &cause.probes));
    if !cause.alternatives.is_empty() {
        let alternatives: Vec<_> =
            cause.alternatives.iter().map(|alternative| name_of(sweep, *alternative, cause)).collect();
        message += &format!(
            ". The probes would give the same results for a fault of {}",
            alternatives.join(", or of ")
        );
    }
    let node =
        if let Culprit::Node(host) = cause.culprit { Some((host, cause.networks_of(host))) } else { None };
    let mut explained = finish(sweep, code, severity, place.subject, message, &remedy, cause.probes.clone());
    explained.node = node;
    explained
}

/// A firewall around the nodes would stop the hosts' datagrams too.
fn is_in_the_pod_network_only(sweep: &Sweep, cause: &Cause) -> bool {
    let is_within = |at: EdgeRef, network: Network| {
        sweep.source(at).1 == network && sweep.far_end(at).is_some_and(|end| end.1 == network)
    };
    let mut of_hosts =
        sweep.edges().filter(|(at, job, _)| job.check == Check::Udp && is_within(*at, Network::Host));
    cause.probes.iter().any(|at| is_within(*at, Network::Pod))
        && of_hosts.any(|(_, _, edge)| edge.tally.observations > 0 && !edge.tally.has_never_worked())
}

/// One firewall that filters both UDP and ping is one note.
pub fn join_filter_notes(explained: &mut Vec<Explained>) {
    let position =
        |code: &str| explained.iter().position(|it| it.finding.code == code && !it.finding.counts());
    let Some((udp, ping)) = position(FILTERED).zip(position(ICMP)) else { return };
    let edges = std::mem::take(&mut explained[ping].edges);
    let note = &mut explained[udp];
    note.edges.extend(edges);
    note.finding.message += ". Ping gets no answer either";
    note.finding.remedy = note.finding.remedy.replace("--udp=false", "--udp=false and --ping=false");
    explained.remove(ping);
}

struct FaultLocation {
    subject: String,
    /// Such as "from w1 to w2".
    text: String,
    /// `code` and `remedy` are used when no traffic gets through.
    code: &'static str,
    remedy: String,
}

impl FaultLocation {
    fn new(code: &'static str, subject: impl Into<String>, text: String, remedy: impl Into<String>) -> Self {
        Self { subject: subject.into(), text, code, remedy: remedy.into() }
    }

    fn of(sweep: &Sweep, cause: &Cause) -> Self {
        match cause.culprit {
            Culprit::Node(host) => Self::node(sweep, cause, host),
            Culprit::Link(a, b) if a == b => {
                let name = sweep.name(a);
                let remedy = format!(
                    "Check the firewall and the CNI plugin on {name}: the kubelet's health checks take this path."
                );
                Self::new(
                    "network.link",
                    format!("link/{name}/{name}"),
                    format!("between {name} and its own pods"),
                    remedy,
                )
            }
            Culprit::Link(a, b) => {
                let (ends, text) = directed(cause, [sweep.name(a), sweep.name(b)], |host| host == a);
                let remedy = format!(
                    "Compare the routes, tunnels and firewall rules that {} and {} have for each other.",
                    ends[0], ends[1]
                );
                Self::new("network.link", format!("link/{}", ends.join("/")), text, remedy)
            }
            Culprit::Zones(a, b) => {
                let names = [a, b].map(|zone| cause.zones[zone as usize].as_str());
                let (ends, text) = directed(cause, names, |host| {
                    sweep.hosts[host as usize].zone.as_deref() == Some(names[0])
                });
                let text = if a == b {
                    format!("within the zone {}", ends[0])
                } else {
                    format!("{text}, for the nodes of those zones")
                };
                Self::new(
                    "network.link",
                    format!("zones/{}", ends.join("/")),
                    text,
                    "Check the routes and firewall rules between the zones' subnets.",
                )
            }
            Culprit::Partition => {
                let remedy = "Find what the nodes in each group have in common, such as a switch, subnet or \
                     security group. If the split is intended, declare it with --isolated.";
                Self::new("network.partition", "cluster", format!("between {}", sides(sweep, cause)), remedy)
            }
            Culprit::Everywhere => match only_family(sweep, cause) {
                Some(family) => {
                    let remedy = format!(
                        "Check the routes, forwarding and firewall rules for {}, and the CNI plugin's settings for it.",
                        family.name()
                    );
                    Self::new(
                        "network.family",
                        format!("family/{}", family.name().to_lowercase()),
                        "between any two nodes".to_owned(),
                        remedy,
                    )
                }
                None => {
                    let remedy = "Check that firewalls and NetworkPolicies allow the agents' port. If they do, check the CNI plugin and its tunnels.";
                    Self::new("network.blocked", "cluster", "between any two nodes".to_owned(), remedy)
                }
            },
            Culprit::Scattered => {
                let pairs: BTreeSet<_> = cause.paths.iter().map(|(_, src, dest)| (src, dest)).collect();
                let text = format!("on {} that have no node or zone in common", count(pairs.len(), "link"));
                Self::new(
                    "network.link",
                    "link/*",
                    text,
                    "Check for a faulty link in a bond or an ECMP group, or a faulty shared switch.",
                )
            }
        }
    }

    fn node(sweep: &Sweep, cause: &Cause, host: HostId) -> Self {
        let name = sweep.name(host);
        let others = cause.paths.iter().filter(|(_, src, dest)| src != dest);
        let (senders, receivers): (Vec<_>, Vec<_>) = others.partition(|(_, _, dest)| *dest == host);
        let peers: BTreeSet<_> =
            senders.iter().map(|(_, src, _)| src).chain(receivers.iter().map(|(_, _, dest)| dest)).collect();
        let peers = count(peers.len(), "other node");
        let on_pods = cause.networks_of(host) == [Network::Pod];
        let whom = if on_pods { format!("the pods on {name}") } else { name.to_owned() };
        let (code, text) = match (senders.is_empty(), receivers.is_empty()) {
            (true, _) => ("network.node-egress", format!("from {whom} to {peers}")),
            (false, true) => (NODE_UNREACHABLE, format!("to {whom} from {peers}")),
            (false, false) => (NODE_UNREACHABLE, format!("between {whom} and {peers}, in both directions")),
        };
        let remedy = match on_pods {
            true => format!(
                "On {name}, check the CNI plugin's pod, IP forwarding, and the firewall's FORWARD rules."
            ),
            false => format!(
                "On {name}, check the link, the routes and the firewall, and its security group if it has one."
            ),
        };
        Self::new(code, format!("node/{name}"), text, remedy)
    }
}

/// Returns the two ends with the sender first, and the text that describes the direction.
fn directed<'a>(
    cause: &Cause,
    [a, b]: [&'a str; 2],
    is_a: impl Fn(HostId) -> bool,
) -> ([&'a str; 2], String) {
    let from_a = cause.paths.iter().filter(|(_, src, _)| is_a(*src)).count();
    match from_a {
        0 => ([b, a], format!("from {b} to {a}")),
        all if all == cause.paths.len() => ([a, b], format!("from {a} to {b}")),
        _ => ([a, b], format!("between {a} and {b}, in both directions")),
    }
}

fn sides(sweep: &Sweep, cause: &Cause) -> String {
    let mut sides: BTreeMap<u32, Vec<&str>> = BTreeMap::new();
    for (host, side) in sweep.hosts.iter().zip(&cause.sides) {
        side.iter().for_each(|side| sides.entry(*side).or_default().push(&host.name));
    }
    let mut sides: Vec<_> = sides.into_values().collect();
    sides.sort_by_key(Vec::len);
    let each: Vec<_> = sides.iter().map(|names| format!("[{}]", some_of(names))).collect();
    format!("{} that each work internally: {}", count(sides.len(), "group"), some_of(&each))
}

/// Returns the family that fails, if the sweep has another family that works.
fn only_family(sweep: &Sweep, cause: &Cause) -> Option<IpFamily> {
    let family = cause.paths.first()?.0.to.family;
    let has_another = sweep.jobs.iter().any(|job| job.mesh().is_some_and(|mesh| mesh.family != family));
    (has_another && cause.paths.iter().all(|(layer, _, _)| layer.to.family == family)).then_some(family)
}

/// Returns text such as ", pod to pod, over IPv6", with only the parts that narrow down the fault.
fn where_in_the_stack(sweep: &Sweep, cause: &Cause) -> String {
    let swept: BTreeSet<_> =
        sweep.jobs.iter().filter_map(|job| Some((job.from, job.mesh()?.network))).collect();
    let failing: BTreeSet<_> =
        cause.layers().into_iter().map(|layer| (layer.from, layer.to.network)).collect();
    let mut text = String::new();
    if let ([(from, to)], 2..) = (&Vec::from_iter(failing)[..], swept.len()) {
        text += &format!(", {} to {}", from.as_str(), to.as_str());
    }
    text.extend(only_family(sweep, cause).map(|family| format!(", over {}", family.name())));
    text
}

fn name_of(sweep: &Sweep, culprit: Culprit, cause: &Cause) -> String {
    match culprit {
        Culprit::Node(host) => format!("the node {}", sweep.name(host)),
        Culprit::Link(a, b) => format!("the link between {} and {}", sweep.name(a), sweep.name(b)),
        Culprit::Zones(a, b) => {
            format!("the path between the zones {} and {}", cause.zones[a as usize], cause.zones[b as usize])
        }
        Culprit::Partition => "a partition".to_owned(),
        Culprit::Everywhere | Culprit::Scattered => "the whole network".to_owned(),
    }
}

fn problems<'a>(sweep: &'a Sweep, edges: &'a [EdgeRef]) -> impl Iterator<Item = &'a EdgeProblem> {
    edges.iter().filter_map(|at| sweep.edge(*at).1.tally.problem.as_deref())
}

/// Returns text such as "4 checks failed, in tcp-n2p, tcp-p2p: no answer to the connection".
pub fn summary(sweep: &Sweep, edges: &[EdgeRef]) -> String {
    let jobs: BTreeSet<_> =
        edges.chunk_by(|a, b| a.0 == b.0).map(|same| sweep.jobs[same[0].0].id.as_str()).collect();
    // A wrong answer names its cause, so it is quoted even if other checks were slow more often.
    let mut details: BTreeMap<&str, (bool, usize)> = BTreeMap::new();
    for failure in problems(sweep, edges).map(|it| &it.failure).filter(|it| !it.detail.is_empty()) {
        details.entry(&failure.detail).or_insert((failure.class == ErrorClass::WrongAnswer, 0)).1 += 1;
    }
    let commonest =
        details.into_iter().max_by_key(|(_, rank)| *rank).map(|(detail, _)| format!(": {detail}"));
    format!(
        "{} failed, in {}{}",
        count(edges.len(), "check"),
        some_of(&Vec::from_iter(jobs)),
        commonest.unwrap_or_default()
    )
}

fn bracket(sweep: &Sweep, edges: &[EdgeRef]) -> Option<String> {
    let measured = edges
        .iter()
        .map(|at| sweep.edge(*at))
        .filter_map(|(job, edge)| Some((edge.tally.problem.as_ref()?.bracket?, job.mesh()?.family)));
    let ((passes, stalls), family) = measured.max()?;
    let packet = passes + header_bytes(family);
    Some(format!(
        ". A payload of {passes} bytes passes and one of {stalls} does not, so packets of up to about {packet} bytes get through"
    ))
}

/// A fault that has ended is still reported, but at most as a warning.
pub fn finish(
    sweep: &Sweep,
    code: &str,
    severity: Severity,
    subject: String,
    message: String,
    remedy: &str,
    edges: Vec<EdgeRef>,
) -> Explained {
    let mut finding = Finding::new(code, severity, subject, message, remedy);
    let has_ended = problems(sweep, &edges).all(|problem| !problem.ongoing);
    if let Some([first, last]) = has_ended.then(|| failure_period(sweep, &edges)).flatten() {
        let [from, to] = [first, last].map(|time| time.strftime("%H:%M:%S"));
        let period = if first == last { format!("at {from}") } else { format!("between {from} and {to}") };
        finding.message += &format!(". The failures were {period} UTC, and the latest probes succeeded");
        finding.severity = severity.min(Severity::Warn);
        finding.since = Some(first);
        finding.until = Some(last);
    }
    Explained { finding, worst: severity, edges, node: None }
}

/// Only the first and the last failure of each edge are recorded.
fn failure_period(sweep: &Sweep, edges: &[EdgeRef]) -> Option<[Timestamp; 2]> {
    let first = problems(sweep, edges).map(|problem| problem.between[0]).min()?;
    let last = problems(sweep, edges).map(|problem| problem.between[1]).max()?;
    Some([first, last].map(|second| Timestamp::from_second(second).unwrap_or_default()))
}

pub fn wrong_peer(sweep: &Sweep, host: HostId, edges: Vec<EdgeRef>) -> Explained {
    let name = sweep.name(host);
    let message = format!("Something else answers at the address of {name}. {}", summary(sweep, &edges));
    let remedy = "Look for a duplicate IP address, overlapping pod ranges, a stale route or NAT rule, or a transparent proxy.";
    finish(sweep, "network.wrong-peer", Severity::Fail, format!("node/{name}"), message, remedy, edges)
}
