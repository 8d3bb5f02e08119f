//! Clients outside the cluster, one for each TLS stack. Every request opens a new connection.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::JoinHandle,
};

use jiff::Timestamp;
use keelwatch_node_files::tls;
use keelwatch_x509::Bundle;

use super::*;

type Request = fn(&User) -> Result<(), String>;
/// When each request began, and how it went.
type Log = Vec<(Timestamp, Result<(), String>)>;

/// With the milliseconds between requests. kubectl costs the most to start.
const STACKS: [(&str, u64, Request); 3] =
    [("Go", 1_000, kubectl_request), ("OpenSSL", 150, curl_request), ("rustls", 100, rustls_request)];

pub struct Clients {
    user: Arc<User>,
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<Log>>,
}

impl Clients {
    pub fn start() -> Self {
        assert!(stdout_of(Command::new("curl").arg("--version")).contains("OpenSSL"));
        let user = Arc::new(User::new());
        let stop = Arc::new(AtomicBool::new(false));
        let token = kubectl("create token default --duration 2h");
        user.write("ca.pem", on_node("cp1", &format!("cat {CA}")));
        user.write("header", format!("Authorization: Bearer {token}"));
        let cluster = json!({"server": format!("https://{GATEWAY}:6443"), "certificate-authority": "ca.pem"});
        let kubeconfig = json!({
            "current-context": "lab", "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": {"token": token}}], "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        });
        user.write("client.conf", kubeconfig.to_string());
        let start = |(_, interval, request): (_, u64, Request)| {
            let user = user.clone();
            let stop = stop.clone();
            thread::spawn(move || {
                let mut log = Log::new();
                while !stop.load(Ordering::Relaxed) {
                    log.push((Timestamp::now(), request(&user)));
                    thread::sleep(Duration::from_millis(interval));
                }
                log
            })
        };
        Self { threads: STACKS.map(start).into(), user, stop }
    }

    pub fn trust(&self, bundle: &Value) {
        self.user.write("next.pem", bundle.as_str().unwrap());
        fs::rename(self.user.path("next.pem"), self.user.path("ca.pem")).unwrap();
    }

    pub fn assert_none_failed(self) {
        self.assert_outages_within(Duration::ZERO);
    }

    /// With one API server, each restart is an outage. It must be no longer than the plan says.
    pub fn assert_outages_within(mut self, limit: Duration) {
        self.stop.store(true, Ordering::Relaxed);
        let logs: Vec<_> = self.threads.drain(..).map(|thread| thread.join().unwrap()).collect();
        for ((stack, interval, _), log) in STACKS.iter().zip(logs) {
            let failed: Vec<_> = log.iter().filter(|(_, result)| result.is_err()).collect();
            let outages = log.chunk_by(|a, _| a.1.is_err()).filter(|run| run[0].1.is_err());
            let lengths =
                Vec::from_iter(outages.map(|run| run[run.len() - 1].0.duration_since(run[0].0).as_secs()));
            println!(
                "{stack}: {} of {} requests failed, in outages of {lengths:?} s",
                failed.len(),
                log.len()
            );
            let is_within = lengths.iter().all(|length| *length < limit.as_secs() as i64);
            assert!(
                is_within && log.len() as u64 * interval > 20_000,
                "{stack}: {:?}",
                &failed[..failed.len().min(5)]
            );
        }
    }
}

impl Drop for Clients {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}

fn kubectl_request(user: &User) -> Result<(), String> {
    succeeded(
        user.command("kubectl")
            .args("--kubeconfig client.conf --request-timeout 10s get --raw /api".split(' '))
            .ran(),
    )
}

fn curl_request(user: &User) -> Result<(), String> {
    let arguments = format!("-fsS -m 10 -o /dev/null --cacert ca.pem -H @header https://{GATEWAY}:6443/api");
    succeeded(user.command("curl").args(arguments.split(' ')).ran())
}

fn rustls_request(user: &User) -> Result<(), String> {
    match tls::status_of((GATEWAY, 6443), "/version", &Bundle::read(user.read("ca.pem").as_bytes())?, None)? {
        200 => Ok(()),
        other => Err(format!("the answer is {other}")),
    }
}

fn succeeded(ran: Ran) -> Result<(), String> {
    if ran.code == Some(0) { Ok(()) } else { Err(ran.stderr) }
}
