use futures::FutureExt;
use keelwatch_input::Source;
use keelwatch_manifests::Input;

use super::audit;

const DENY_ALL: &str = "{podSelector: {}, policyTypes: [Ingress, Egress]}";
const SYSTEM: &str = "{matchLabels: {kubernetes.io/metadata.name: kube-system}}";
const UDP: &str = "ports: [{protocol: UDP, port: 53}]";

/// The severity of each finding.
fn severities(documents: &[String]) -> String {
    let source = Source::File { path: "a.yaml".to_owned(), bytes: documents.join("\n---\n").into_bytes() };
    let findings = audit(&Input::load(vec![source]).now_or_never().unwrap(), "shop").outcome.findings;
    Vec::from_iter(findings.iter().map(|finding| finding.severity.as_str())).join(" ")
}

fn policy(name: &str, spec: &str) -> String {
    format!(
        "{{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {{name: {name}}}, spec: {spec}}}"
    )
}

fn deployment(metadata: &str, labels: &str, more: &str) -> String {
    format!(
        "{{kind: Deployment, metadata: {metadata}, spec: {{template: {{metadata: {{labels: {labels}}}}}, {more}}}}}"
    )
}

#[test]
fn an_egress_rule_is_a_route_to_dns_only_if_its_port_and_its_peer_fit() {
    for (rule, expected) in [
        ("{}".to_owned(), ""),
        (format!("{{{UDP}}}"), ""),
        (
            format!(
                "{{to: [{{namespaceSelector: {SYSTEM}, podSelector: {{matchLabels: {{k8s-app: kube-dns}}}}}}], {UDP}}}"
            ),
            "",
        ),
        ("{to: [{namespaceSelector: {}}], ports: [{protocol: UDP, port: 1, endPort: 99}]}".to_owned(), ""),
        (format!("{{to: [{{ipBlock: {{cidr: 169.254.20.10/32}}}}], {UDP}}}"), ""),
        ("{to: [{ipBlock: {cidr: 0.0.0.0/0}}]}".to_owned(), ""),
        ("{ports: [{port: 53}]}".to_owned(), "fail"),
        ("{ports: [{protocol: TCP, port: 443}]}".to_owned(), "fail"),
        (format!("{{to: [{{podSelector: {{matchLabels: {{k8s-app: kube-dns}}}}}}], {UDP}}}"), "fail"),
        (
            format!(
                "{{to: [{{namespaceSelector: {SYSTEM}, podSelector: {{matchLabels: {{k8s-app: dns}}}}}}], {UDP}}}"
            ),
            "fail",
        ),
        ("{to: [{namespaceSelector: {matchLabels: {team: db}}}]}".to_owned(), "fail"),
        (format!("{{to: [{{ipBlock: {{cidr: 8.8.8.8/32}}}}], {UDP}}}"), "fail"),
        (
            "{to: [{ipBlock: {cidr: 0.0.0.0/0, except: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16]}}]}"
                .to_owned(),
            "fail",
        ),
        ("{to: [{namespaceSelector: {matchLabels: {name: kube-system}}}]}".to_owned(), "unknown"),
        (format!("{{to: [{{ipBlock: {{cidr: 10.96.0.10/32}}}}], {UDP}}}"), "unknown"),
    ] {
        assert_eq!(
            severities(&[policy("p", &format!("{{podSelector: {{}}, egress: [{rule}]}}"))]),
            expected,
            "{rule}"
        );
    }
}

#[test]
fn policies_add_up_for_each_workload() {
    let deny = policy("deny", DENY_ALL);
    let allow = |selector: &str| policy("dns", &format!("{{podSelector: {selector}, egress: [{{{UDP}}}]}}"));
    let for_web = allow("{matchLabels: {app: web}}");
    let [web, db] =
        ["web", "db"].map(|name| deployment(&format!("{{name: {name}}}"), &format!("{{app: {name}}}"), ""));
    let by_name = policy("p", "{egress: [{to: [{namespaceSelector: {matchLabels: {name: kube-system}}}]}]}");
    for (documents, expected) in [
        (vec![deny.clone()], "fail"),
        (vec![policy("p", "{podSelector: {}}")], ""),
        (vec![deny.clone(), allow("{}")], ""),
        (vec![deny.clone(), allow("{}").replace("name: dns", "name: dns, namespace: other")], "fail"),
        (vec![deny.clone(), for_web.clone(), web.clone()], ""),
        (vec![deny.clone(), for_web.clone(), web, db], "fail"),
        (vec![deny.clone(), for_web], "unknown"),
        (vec![deny, "{kind: CiliumClusterwideNetworkPolicy}".to_owned()], "unknown"),
        (vec![by_name, "{kind: Namespace, metadata: {name: kube-system}}".to_owned()], "fail"),
    ] {
        assert_eq!(severities(&documents), expected, "{documents:#?}");
    }
}

#[test]
fn a_policy_on_the_dns_pods_must_let_other_namespaces_in() {
    for (rules, expected) in [
        (String::new(), "fail"),
        ("{from: [{podSelector: {}}]}".to_owned(), "fail"),
        (format!("{{from: [{{namespaceSelector: {{}}}}], {UDP}}}"), ""),
    ] {
        let spec = format!("{{podSelector: {{}}, ingress: [{rules}]}}");
        assert_eq!(severities(&[policy("p, namespace: kube-system", &spec)]), expected, "{rules}");
    }
}

#[test]
fn a_policy_on_the_dns_pods_must_let_each_workload_in() {
    let web = deployment("{name: web}", "{app: web}", "");
    let only =
        |name: &str| format!("namespaceSelector: {{matchLabels: {{kubernetes.io/metadata.name: {name}}}}}");
    for (peer, expected) in [
        (only("shop"), ""),
        (only("monitoring"), "fail"),
        ("namespaceSelector: {}, podSelector: {matchLabels: {app: web}}".to_owned(), ""),
        ("namespaceSelector: {}, podSelector: {matchLabels: {app: prometheus}}".to_owned(), "fail"),
        ("namespaceSelector: {matchLabels: {dns: allowed}}".to_owned(), "unknown"),
        ("ipBlock: {cidr: 10.0.0.0/8}".to_owned(), ""),
    ] {
        let spec = format!("{{podSelector: {{}}, ingress: [{{from: [{{{peer}}}], {UDP}}}]}}");
        assert_eq!(
            severities(&[policy("p, namespace: kube-system", &spec), web.clone()]),
            expected,
            "{peer}"
        );
    }
}

#[test]
fn a_rule_must_name_a_port_on_which_the_given_dns_pods_listen() {
    let dns = "{kind: Deployment, metadata: {name: coredns, namespace: kube-system}, spec: {template: {spec: {containers: \
               [{ports: [{name: dns, containerPort: 53, protocol: UDP}, {name: dns-tcp, containerPort: 53}]}]}}}}";
    for (port, expected) in [("53", ""), ("dns", ""), ("5353", "fail"), ("dns-tcp", "fail")] {
        let spec = format!("{{podSelector: {{}}, egress: [{{ports: [{{protocol: UDP, port: {port}}}]}}]}}");
        assert_eq!(severities(&[policy("p", &spec), dns.to_owned()]), expected, "{port}");
    }
}

#[test]
fn dns_may_be_at_zero_only_if_another_deployment_serves_it() {
    let dns = |name: &str, replicas: &str| {
        deployment(&format!("{{name: {name}, namespace: kube-system}}"), "{k8s-app: kube-dns}", replicas)
    };
    assert_eq!(severities(&[dns("coredns", "replicas: 0")]), "fail");
    assert_eq!(severities(&[dns("coredns", "")]), "");
    assert_eq!(severities(&[dns("kube-dns", "replicas: 0"), dns("custom", "replicas: 2")]), "");
    assert_eq!(severities(&[deployment("{name: coredns}", "{}", "replicas: 0")]), "");
}

#[test]
fn a_fail_closed_webhook_must_spare_its_own_pods_and_kube_system() {
    let not_in = |key: &str, values: &str| {
        format!("{{matchExpressions: [{{key: {key}, operator: NotIn, values: [{values}]}}]}}")
    };
    let spares = |names: &str| format!("namespaceSelector: {}", not_in("kubernetes.io/metadata.name", names));
    let spares_itself = format!("{}, objectSelector: {}", spares("kube-system"), not_in("app", "hook"));
    for (resources, fields, expected) in [
        ("pods", String::new(), "fail"),
        ("'*'", spares("kube-system"), "fail"),
        ("pods", spares("policy"), "fail"),
        ("pods", spares("policy, kube-system"), ""),
        ("pods", "failurePolicy: Ignore".to_owned(), ""),
        ("secrets, pods/exec", String::new(), ""),
        ("pods", "namespaceSelector: {matchLabels: {istio-injection: enabled}}".to_owned(), ""),
        ("pods", "objectSelector: {matchLabels: {inject: 'yes'}}".to_owned(), ""),
        ("pods", spares_itself, ""),
        ("pods", format!("namespaceSelector: {}", not_in("webhooks", "disabled")), "unknown"),
        ("pods", "matchConditions: [{name: a, expression: 'true'}]".to_owned(), "unknown"),
    ] {
        let webhook = format!(
            "{{kind: MutatingWebhookConfiguration, metadata: {{name: w}}, webhooks: [{{name: w.example.com, \
             clientConfig: {{service: {{namespace: policy, name: hook}}}}, \
             rules: [{{apiGroups: [''], operations: [CREATE], resources: [{resources}]}}], {fields}}}]}}"
        );
        let service =
            "{kind: Service, metadata: {name: hook, namespace: policy}, spec: {selector: {app: hook}}}";
        let neighbour = deployment("{name: other, namespace: policy}", "{app: other}", "");
        assert_eq!(severities(&[webhook, service.to_owned(), neighbour]), expected, "{resources} {fields}");
    }
}
