//! Every job that talks to the API server, through a proxy that plants its faults. ci/long runs these.

use std::{
    net::TcpStream,
    process::{Child, Command, Stdio},
    sync::mpsc,
    thread::sleep,
    time::{Duration, Instant},
};

use keelwatch_testkit::{
    openssl::OpenSsl,
    process::{Background, free_port, wait_for},
    proxy::{Fault, FaultyProxy},
    tls::Identity,
};
use serde_json::json;

use super::{GATEWAY, IMAGE, admin, kubectl, on_node, wait_until_no_job_is_left};
use crate::{
    faults::SmallDisk,
    support::{Finish, NONE, Ran, User, signal},
};

const NETWORK: &str = "audit network --fail-on unknown";
const ROTATION: &str = "rotate run --id faults --yes --until new-ca --kubeconfig-out out.conf";
/// With a resource that it cannot do without.
const JOBS: [(&str, &str); 7] = [
    ("audit clock --watch-time 12s --fail-on unknown", "/nodes"),
    (NETWORK, "/jobs"),
    ("audit certs --fail-on unknown", "/configmaps"),
    ("audit certs --hosts --fail-on unknown", "/log"),
    ("audit mesh --fail-on unknown", "/deployments"),
    ("stages run plan.yaml --executor kubernetes", "/jobs"),
    (ROTATION, "/secrets"),
];

struct FaultyApi {
    proxy: FaultyProxy,
    user: User,
    _kubectl: Background,
}

impl FaultyApi {
    /// It serves the API server's own certificate, so that nothing but the fault is amiss.
    fn start() -> Self {
        let admin = admin();
        let port = free_port();
        let mut plain = admin.command("kubectl");
        plain.args(["proxy", "--reject-paths=^$", "--accept-hosts=.*", &format!("--port={port}")]);
        let _kubectl = Background::start(plain.stdout(Stdio::null()).stderr(Stdio::null()));
        let upstream =
            wait_for("kubectl proxy", 30, || TcpStream::connect(("127.0.0.1", port)).ok()?.peer_addr().ok());
        let [ca_pem, certificate_pem, key_pem] = ["ca.crt", "apiserver.crt", "apiserver.key"]
            .map(|file| on_node("cp1", &format!("cat /etc/kubernetes/pki/{file}")));
        let proxy = FaultyProxy::start(
            GATEWAY.parse().unwrap(),
            upstream,
            Some(Identity { ca_pem, certificate_pem, key_pem }),
        );
        let user = User::with_kubeconfig("faulty.conf");
        user.write(
            "faulty.conf",
            kubectl("config view --raw").replace(&format!("{GATEWAY}:6443"), &proxy.address.to_string()),
        );
        let stage = json!({"name": "each", "withItems": [1, 2], "run": ["keelwatch", "--version"]});
        user.write("plan.yaml", json!({"name": "plan", "stages": [stage]}).to_string());
        pretend_linkerd_is_installed(&admin);
        Self { proxy, user, _kubectl }
    }

    fn command(&self, job: &str) -> Command {
        self.user.keelwatch(&format!("{job} --image {IMAGE} -o json"))
    }

    fn spawn(&self, job: &str) -> Child {
        self.command(job).spawn().unwrap()
    }

    /// Prints a line of the table of outcomes.
    fn try_job(&self, job: &str, fault: &str, meanwhile: impl FnOnce(&Child)) -> Ran {
        let child = self.spawn(job);
        meanwhile(&child);
        let ran = child.ran().never_shows("panicked");
        let last_words = ran.stderr.lines().rfind(|line| line.contains("ERROR")).unwrap_or_default();
        println!("{job:.19} | {fault} | {:?} | {last_words:.220}", ran.code);
        forget_the_rotation(job);
        ran
    }

    fn under(&self, job: &str, fault: &str, rule: impl FnMut(&str) -> Option<Fault> + Send + 'static) -> Ran {
        self.proxy.set(rule);
        let ran = self.try_job(job, fault, |_| {});
        assert!(self.proxy.stop_faults() > 0, "{job} never met {fault}");
        ran
    }
}

/// Where there is no Linkerd, the mesh audit asks for nothing more.
fn pretend_linkerd_is_installed(admin: &User) {
    let ssl = OpenSsl::new();
    kubectl("delete namespace linkerd --ignore-not-found");
    admin.run(&format!("mesh init --backup {}", ssl.path("anchor.crt").display())).exits(0);
    ssl.write("anchor.key", ssl.text("anchor.crt"));
    ssl.leaf("issuer", "anchor", "/CN=identity", 300, "basicConstraints=CA:TRUE");
    let [cert, key] = ["issuer.crt", "issuer.key"].map(|file| ssl.path(file).display().to_string());
    kubectl(&format!("-n linkerd create secret tls linkerd-identity-issuer --cert {cert} --key {key}"));
    kubectl("-n linkerd create configmap linkerd-config --from-literal=values={}");
}

/// Up to `new-ca`, a rotation is these objects and nothing else.
fn forget_the_rotation(job: &str) {
    if job.starts_with("rotate") {
        kubectl("-n keelwatch-rotation delete configmap,secret,lease keelwatch-rotation --ignore-not-found");
    }
}

/// It may say that it could not tell, and why. It may neither pass nor blame the cluster.
#[track_caller]
fn assert_inconclusive(ran: &Ran, cause: &str) {
    assert!(
        matches!(ran.code, Some(1 | 2)) && (ran.stdout.contains(cause) || ran.stderr.contains(cause)),
        "{ran:?}"
    );
    assert!(ran.stdout.is_empty() || ran.result()["status"] != "pass", "{ran:?}");
    assert_blames_nothing(ran);
}

#[track_caller]
fn assert_blames_nothing(ran: &Ran) {
    let blames = |line: &&String| {
        !["unknown", "info", "fail stages.", "fail rotation."].iter().any(|start| line.starts_with(start))
    };
    let findings = if ran.stdout.is_empty() { Vec::new() } else { ran.findings() };
    assert_eq!(Vec::from_iter(findings.iter().filter(blames)), NONE, "{ran:?}");
}

#[test]
#[ignore = "needs the lab"]
fn a_slow_or_throttling_api_server_only_delays_a_job() {
    let api = FaultyApi::start();
    for (job, _) in JOBS {
        api.under(job, "slow", |_| Some(Fault::Delay(Duration::from_millis(400)))).exits(0);
        let mut requests = 0;
        let every_third = move |_: &str| {
            requests += 1;
            (requests % 3 == 1).then_some(Fault::Refuse(429))
        };
        api.under(job, "429", every_third).exits(0);
    }
    wait_until_no_job_is_left();
}

#[test]
#[ignore = "needs the lab"]
fn a_refusal_is_named_and_is_neither_a_pass_nor_the_clusters_fault() {
    let api = FaultyApi::start();
    for (job, needed) in JOBS {
        let forbid = move |request: &str| request.contains(needed).then_some(Fault::Refuse(403));
        assert_inconclusive(&api.under(job, "403", forbid), "planted 403");
        let expired = api.under(job, "expired token", |_| Some(Fault::Refuse(401))).exits(2).says("(401)");
        assert_inconclusive(&expired, "(401)");
        let mut accepted = 0..3;
        let expire = move |_: &str| accepted.next().is_none().then_some(Fault::Refuse(401));
        assert_inconclusive(&api.under(job, "token expires meanwhile", expire), "(401)");
    }
    wait_until_no_job_is_left();
}

#[test]
#[ignore = "needs the lab"]
fn an_api_server_that_never_answers_costs_a_job_its_deadline() {
    let api = FaultyApi::start();
    api.proxy.set(|_| Some(Fault::Delay(Duration::from_secs(3_600))));
    for child in JOBS.map(|(job, _)| api.spawn(job)) {
        child.ran().exits(2).says("no answer");
    }
}

#[test]
#[ignore = "needs the lab"]
fn a_restart_or_a_signal_at_any_moment_gives_no_false_finding_and_leaves_nothing() {
    let api = FaultyApi::start();
    for (job, _) in JOBS {
        let started = Instant::now();
        api.try_job(job, "none", |_| {}).exits(0);
        let moments = [0.3, 0.8].map(|share| started.elapsed().mul_f64(share));
        for moment in moments {
            let (heard, requests) = mpsc::channel();
            api.proxy.set(move |_| heard.send(()).ok().and(None));
            let ran = api.try_job(job, "restart", |_| {
                sleep(moment);
                // A server that has never answered is taken for a wrong address.
                (0..3).for_each(|_| requests.recv_timeout(Duration::from_secs(30)).unwrap());
                api.proxy.restart(Duration::from_secs(6));
            });
            // Agents end with their connections.
            assert!(
                ran.code == Some(0) || job == NETWORK && ran.stdout.contains("API server is lost"),
                "{ran:?}"
            );
            assert_blames_nothing(&ran);
        }
        for (name, moment) in [("TERM", moments[0]), ("TERM", moments[1]), ("KILL", moments[1])] {
            let ran = api.try_job(job, name, |child| {
                sleep(moment);
                signal(child, name);
            });
            assert!(ran.code != Some(1), "{ran:?}");
        }
        // A plan's Jobs wait for the next runner, so that no step runs twice.
        if job.starts_with("stages") {
            api.try_job(job, "none, after the kill", |_| {}).exits(0);
        }
    }
    wait_until_no_job_is_left();
    api.user.run("report").exits(0).never_shows("skipped");
}

#[test]
#[ignore = "needs the lab"]
fn two_audits_at_once_take_turns_and_a_second_runner_is_refused() {
    let api = FaultyApi::start();
    // For longer than an agent waits for its port.
    let long_sweep = format!("{NETWORK} --duration 25s");
    for job in JOBS.iter().map(|(job, _)| if *job == NETWORK { &long_sweep } else { *job }) {
        let mut both = [api.spawn(job), api.spawn(job)].map(Finish::ran);
        both.sort_by_key(|ran| ran.code);
        forget_the_rotation(job);
        let [first, second] = both;
        first.exits(0);
        assert!(
            second.code == Some(0)
                || !job.starts_with("audit")
                    && ["another runner", "is held by"].iter().any(|words| second.stderr.contains(words)),
            "{second:?}"
        );
    }
    wait_until_no_job_is_left();
}

#[test]
#[ignore = "needs the lab"]
fn neither_git_nor_the_disk_halts_a_rotation() {
    let api = FaultyApi::start();
    let disks = ["full", "read-only"].map(|folder| SmallDisk::mount(&api.user, folder));
    disks[0].fill();
    disks[1].remount("ro");
    api.user.git(".", "init -b main damaged");
    api.user.write("damaged/.git/refs/heads/main", "1".repeat(40));
    for results in
        [&format!("http://127.0.0.1:{}/r.git", free_port()), "full/repo", "read-only/repo", "damaged"]
    {
        let ran = api.try_job(&format!("{ROTATION} --results {results}"), results, |_| {});
        let result = ran.exits(2).says("its history was not stored").result();
        assert_eq!(result["data"]["state"], "update-new-rootca-cert-generated");
    }
}
