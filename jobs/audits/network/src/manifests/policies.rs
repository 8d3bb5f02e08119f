//! NetworkPolicies that leave pods with no route to DNS.

use std::net::IpAddr;

use k8s_openapi::{
    api::networking::v1::{IPBlock, NetworkPolicyPeer, NetworkPolicyPort, NetworkPolicySpec},
    apimachinery::pkg::util::intstr::IntOrString,
};
use keelwatch_results::{Finding, Severity, text::some_of};

use super::{
    objects::{Located, Objects, Workload},
    selector::{Answer, Labels},
};

const CODE: &str = "network.policy-blocks-dns";
/// Where DNS runs by default, and a label of its pods.
const USUAL_SERVERS: [(&str, &str, &str); 3] = [
    ("kube-system", "k8s-app", "kube-dns"),
    ("kube-system", "k8s-app", "node-local-dns"),
    ("openshift-dns", "dns.operator.openshift.io/daemonset-dns", "default"),
];
/// OpenShift's DNS pods listen on 5353.
const USUAL_PORTS: [(i32, &str); 4] = [(53, "dns"), (53, "dns-udp"), (53, "udp-53"), (5353, "dns")];

type Policy = Located<NetworkPolicySpec>;

struct DnsServer {
    namespace: String,
    labels: Labels,
    /// It is empty if the manifests do not show them.
    udp_ports: Vec<(i32, String)>,
}

pub fn check(objects: &Objects) -> Vec<Finding> {
    let servers = dns_servers(objects);
    let policies = objects.policies.values();
    policies
        .flat_map(|policy| [egress(policy, objects, &servers), ingress(policy, objects, &servers)])
        .flatten()
        .collect()
}

fn dns_servers(objects: &Objects) -> Vec<DnsServer> {
    let given = objects.workloads.values().filter(|workload| workload.is_cluster_dns());
    let given: Vec<_> = given
        .map(|server| DnsServer {
            namespace: server.namespace.clone(),
            labels: server.labels(),
            udp_ports: server.spec.udp_ports.clone(),
        })
        .collect();
    let usual = USUAL_SERVERS.map(|(namespace, key, value)| DnsServer {
        namespace: namespace.to_owned(),
        labels: Labels { known: [(key.to_owned(), value.to_owned())].into(), are_complete: false },
        udp_ports: Vec::new(),
    });
    if given.is_empty() { usual.into() } else { given }
}

/// Policies add up, so a pod has a route if any policy that selects it gives one.
fn egress(policy: &Policy, objects: &Objects, servers: &[DnsServer]) -> Option<Finding> {
    if !limits(policy, "Egress") {
        return None;
    }
    let neighbours =
        || objects.policies.values().filter(|it| it.namespace == policy.namespace && limits(it, "Egress"));
    let allows_dns = |policy: &Policy| {
        let rules = policy.spec.egress.iter().flatten();
        Answer::any(rules.map(|rule| rule_reaches_dns(&rule.ports, &rule.to, policy, objects, servers)))
    };
    let is_cut_off =
        |pod: &Labels| Answer::any(neighbours().filter(|it| selects(it, pod)).map(allows_dns)).negated();

    let selected: Vec<_> =
        objects.workloads_in(&policy.namespace).filter(|it| selects(policy, &it.labels())).collect();
    let mut cut_off = Vec::new();
    let (answer, whom) = if selected.is_empty() {
        let pod = Labels::selected_by(policy.spec.pod_selector.as_ref());
        // Each of the real pods may have a policy of its own.
        let is_narrower = |it: &&Policy| selects(policy, &Labels::selected_by(it.spec.pod_selector.as_ref()));
        let may_all_have_a_route = neighbours().filter(is_narrower).any(|it| allows_dns(it) == Answer::Yes);
        let certainty = if may_all_have_a_route { Answer::Maybe } else { Answer::Yes };
        (is_cut_off(&pod).min(certainty), format!("the pods that it selects in {}", policy.namespace))
    } else {
        let answer;
        (answer, cut_off) = worst_off(selected.into_iter(), |workload| is_cut_off(&workload.labels()));
        (answer, some_of(&cut_off))
    };
    let remedy = "Allow egress on UDP and TCP port 53 to the pods labelled `k8s-app: kube-dns` in the namespace labelled \
                  `kubernetes.io/metadata.name: kube-system`. If a policy elsewhere does that, add it to the input.";
    finding(policy, objects, answer, &format!("{whom} with no route to DNS"), remedy)
        .map(|it| it.standing_for(cut_off))
}

fn ingress(policy: &Policy, objects: &Objects, servers: &[DnsServer]) -> Option<Finding> {
    let guards = |policy: &Policy, server: &DnsServer| {
        limits(policy, "Ingress") && policy.namespace == server.namespace && selects(policy, &server.labels)
    };
    let server = servers.iter().find(|server| guards(policy, server))?;
    let policies = objects.policies.values().filter(|it| guards(it, server));
    let rules = policies.flat_map(|it| it.spec.ingress.iter().flatten());
    let for_dns = Vec::from_iter(rules.filter(|rule| is_open(&rule.ports) || server.is_among(&rule.ports)));
    if for_dns.iter().any(|rule| is_open(&rule.from)) {
        return None;
    }
    let peers = || for_dns.iter().flat_map(|rule| rule.from.iter().flatten());
    let remedy = "Allow ingress to the DNS pods on UDP and TCP port 53 from all namespaces.";
    if !peers().any(|peer| peer.namespace_selector.is_some() || peer.ip_block.is_some()) {
        let what = format!("pods outside {} with no route to the DNS pods", policy.namespace);
        return finding(policy, objects, Answer::Yes, &what, remedy);
    }

    let is_cut_off = |client: &Located<Workload>| {
        let admits = |peer: &NetworkPolicyPeer| {
            let in_namespace = match (&peer.ip_block, &peer.namespace_selector) {
                (Some(_), _) => Answer::Yes,
                (None, None) => Answer::of(client.namespace == policy.namespace),
                (None, selector) => objects
                    .namespace_labels(&client.namespace)
                    .match_with(selector.as_ref(), |_| Answer::Maybe),
            };
            in_namespace.min(client.labels().match_opt_in(peer.pod_selector.as_ref()))
        };
        Answer::any(peers().map(admits)).negated()
    };
    let clients = objects.workloads.values().filter(|it| !it.is_cluster_dns());
    let (answer, cut_off) = worst_off(clients, is_cut_off);
    let what = format!("{} with no route to the DNS pods", some_of(&cut_off));
    finding(policy, objects, answer, &what, remedy).map(|it| it.standing_for(cut_off))
}

/// Returns the worst answer for any of the workloads, and those that have it. No policy applies to the host's network.
fn worst_off<'a>(
    workloads: impl Iterator<Item = &'a Located<Workload>>,
    is_cut_off: impl Fn(&Located<Workload>) -> Answer,
) -> (Answer, Vec<String>) {
    let on_pod_network = workloads.filter(|workload| !workload.spec.uses_host_network);
    let judged = Vec::from_iter(on_pod_network.map(|workload| (is_cut_off(workload), &workload.subject)));
    let answer = Answer::any(judged.iter().map(|(answer, _)| *answer));
    let worst = judged.into_iter().filter(|(own, _)| *own == answer);
    (answer, worst.map(|(_, subject)| subject.clone()).collect())
}

fn finding(
    policy: &Policy,
    objects: &Objects,
    is_cut_off: Answer,
    what: &str,
    remedy: &str,
) -> Option<Finding> {
    let severity =
        is_cut_off.min(if objects.has_other_policies { Answer::Maybe } else { Answer::Yes }).severity()?;
    let message = match severity {
        Severity::Fail => format!("The NetworkPolicy {} leaves {what}", policy.name),
        _ => format!(
            "The NetworkPolicy {} may leave {what}. That depends on labels, addresses or other kinds of policy that \
             keelwatch cannot judge from these files",
            policy.name
        ),
    };
    Some(policy.finding(CODE, severity, message, remedy))
}

/// Without `policyTypes`, a policy limits ingress, and egress too if it has egress rules.
fn limits(policy: &Policy, direction: &str) -> bool {
    match policy.spec.policy_types.as_deref() {
        None | Some([]) => direction == "Ingress" || !is_open(&policy.spec.egress),
        Some(types) => types.iter().any(|given| given == direction),
    }
}

fn selects(policy: &Policy, pod: &Labels) -> bool {
    pod.match_opt_in(policy.spec.pod_selector.as_ref()) != Answer::No
}

/// In a rule, an empty list of ports or peers allows all of them.
fn is_open<T>(list: &Option<Vec<T>>) -> bool {
    list.as_ref().is_none_or(Vec::is_empty)
}

impl DnsServer {
    /// Whether one of a rule's ports is one on which it answers over UDP.
    fn is_among(&self, ports: &Option<Vec<NetworkPolicyPort>>) -> bool {
        let declared = Vec::from_iter(self.udp_ports.iter().map(|(number, name)| (*number, name.as_str())));
        let own = if declared.is_empty() { &USUAL_PORTS } else { declared.as_slice() };
        let is_own = |port: &NetworkPolicyPort| {
            own.iter().any(|(number, name)| match &port.port {
                None => true,
                Some(IntOrString::Int(first)) => (*first..=port.end_port.unwrap_or(*first)).contains(number),
                Some(IntOrString::String(given)) => given == name,
            })
        };
        ports.iter().flatten().any(|port| port.protocol.as_deref() == Some("UDP") && is_own(port))
    }
}

fn rule_reaches_dns(
    ports: &Option<Vec<NetworkPolicyPort>>,
    peers: &Option<Vec<NetworkPolicyPeer>>,
    policy: &Policy,
    objects: &Objects,
    servers: &[DnsServer],
) -> Answer {
    let is_meant_for_dns = servers.iter().any(|server| server.is_among(ports));
    let reaches = |peer: &NetworkPolicyPeer, server: &DnsServer| {
        // A label that the files do not show is plausible in a rule for DNS, or if its value is the namespace's name.
        let unknown_label = |values: &[String]| match is_meant_for_dns || values.contains(&server.namespace) {
            true => Answer::Maybe,
            false => Answer::No,
        };
        let in_namespace = match &peer.namespace_selector {
            None => Answer::of(policy.namespace == server.namespace),
            Some(selector) => {
                objects.namespace_labels(&server.namespace).match_with(Some(selector), unknown_label)
            }
        };
        in_namespace.min(server.labels.match_with(peer.pod_selector.as_ref(), unknown_label))
    };
    let by_peer = peers.iter().flatten().map(|peer| match &peer.ip_block {
        Some(block) => block_reaches_dns(block, is_meant_for_dns),
        None => Answer::any(servers.iter().map(|server| reaches(peer, server))),
    });
    let is_to_dns = if is_open(peers) { Answer::Yes } else { Answer::any(by_peer) };
    is_to_dns.min(Answer::of(is_meant_for_dns || is_open(ports)))
}

/// The files do not show the DNS pods' addresses, but they are private ones.
fn block_reaches_dns(block: &IPBlock, is_meant_for_dns: bool) -> Answer {
    const PRIVATE_RANGES: [&str; 3] = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"];
    let except = block.except.as_deref().unwrap_or_default();
    let address = block.cidr.split('/').next().and_then(|address| address.parse::<IpAddr>().ok());
    match address {
        _ if PRIVATE_RANGES.iter().all(|range| except.iter().any(|excepted| excepted == range)) => Answer::No,
        // NodeLocal DNSCache listens on a link-local address.
        Some(IpAddr::V4(address)) if address.is_link_local() => {
            Answer::of(is_meant_for_dns || address.octets()[2] == 20)
        }
        // 100.64.0.0/10 is a common range for pods.
        Some(IpAddr::V4(address))
            if !(address.is_unspecified() || address.is_private() || address.octets()[0] == 100) =>
        {
            Answer::No
        }
        Some(address) if address.is_unspecified() && except.is_empty() => Answer::Yes,
        _ => Answer::Maybe,
    }
}
