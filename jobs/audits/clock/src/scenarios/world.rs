//! A simulated cluster in which every clock's true error is known.

use std::time::Duration;

use keelwatch_results::{Outcome, Severity, clock::ClockData};

use crate::{
    Options,
    bounds::{Bounds, MILLISECOND, Micros, SECOND},
    estimate::apiserver::next_probe_time,
    observation::{DateProbe, Lease, Node, NtpAnswer, Observation, Renewal},
    verdict,
};

/// The true time at which the audit starts.
pub const START: Micros = 1_798_189_200_123_456;
const WATCH_TIME: Micros = 22 * SECOND;

#[derive(Debug, Clone, Copy, Default)]
pub struct Clock {
    pub error: Micros,
    /// The step's time since the start, and its size.
    pub step: Option<(Micros, Micros)>,
}

impl Clock {
    fn read(&self, time: Micros) -> Micros {
        time + self.error + self.step.filter(|(at, _)| time >= START + at).map_or(0, |(_, size)| size)
    }

    fn whole_seconds(&self, time: Micros) -> Micros {
        self.read(time) / SECOND * SECOND
    }
}

#[derive(Debug, Clone, Default)]
pub struct Kubelet {
    pub node: Node,
    pub clock: Clock,
    /// The time between the kubelet's timestamp and the API server's.
    pub write_delay: Micros,
    /// How long before the start it last renewed, if it has stopped.
    pub stopped: Option<Micros>,
    /// The clock of the replica that it writes to, if not the one that the auditor reaches.
    pub replica: Option<Clock>,
}

#[derive(Debug, Clone)]
pub struct World {
    pub kubelets: Vec<Kubelet>,
    pub api: Clock,
    /// This clock is the timeline, so a step here simulates a monotonic clock that jumped.
    pub auditor: Clock,
    pub proxy: Option<Clock>,
    pub round_trip: Micros,
    pub watch_lag: Micros,
    pub ntp: bool,
    pub options: Options,
    pub seed: u64,
}

impl World {
    /// Creates cp1, and workers w1, w2 and so on, all with correct clocks.
    pub fn healthy(workers: usize) -> Self {
        let names = ["cp1".to_owned()].into_iter().chain((1..=workers).map(|index| format!("w{index}")));
        let kubelet = |name: String| Kubelet {
            node: Node { control_plane: name == "cp1", name, ..Default::default() },
            write_delay: 5 * MILLISECOND,
            ..Default::default()
        };
        Self {
            kubelets: names.map(kubelet).collect(),
            api: Clock::default(),
            auditor: Clock::default(),
            proxy: None,
            round_trip: 2 * MILLISECOND,
            watch_lag: 5 * MILLISECOND,
            ntp: false,
            seed: 1,
            options: Options {
                watch_time: Some(Duration::from_secs(22)),
                warn_skew: Duration::from_secs(1),
                max_skew: Duration::from_secs(10),
                report_interval: Duration::from_secs(300),
                ntp: None,
                node_selector: None,
                linkerd_namespace: "linkerd".to_owned(),
                own_node: None,
            },
        }
    }

    /// The API server runs on cp1, so they share a clock.
    pub fn set_control_plane_clock(&mut self, clock: Clock) {
        self.api = clock;
        self.kubelets[0].clock = clock;
    }

    pub fn observe(&self) -> Observation {
        let mut random = fastrand::Rng::with_seed(self.seed);
        let watched_for = self.options.watch_time.map_or(0, |_| WATCH_TIME);
        let reference = Bounds::new(-MILLISECOND, MILLISECOND) - Bounds::exactly(self.auditor.error);
        Observation {
            started: self.auditor.read(START),
            finished: self.auditor.read(START + watched_for),
            nodes_listed: self.auditor.read(START),
            watched_for,
            probes: self.probes(watched_for),
            nodes: self.kubelets.iter().map(|kubelet| self.node(kubelet, watched_for, &mut random)).collect(),
            ntp: self.ntp.then(|| NtpAnswer { server: "ntp.example".to_owned(), offset: Ok(reference) }),
            ..Default::default()
        }
    }

    pub fn audit(&self) -> Audit {
        self.decide(&self.observe())
    }

    pub fn decide(&self, observation: &Observation) -> Audit {
        let outcome = verdict::decide(observation, &self.options);
        Audit { data: serde_json::from_value(outcome.data.clone()).unwrap(), outcome }
    }

    fn probes(&self, watched_for: Micros) -> Vec<DateProbe> {
        let mut probes = Vec::new();
        let mut time = START;
        while probes.len() < 3 || time < START + watched_for {
            let date = self.proxy.unwrap_or(self.api).whole_seconds(time + self.round_trip / 2);
            let sent = self.auditor.read(time);
            probes.push(DateProbe { sent, received: sent + self.round_trip, date });
            time += self.round_trip;
            if probes.len() >= 3 {
                let now = self.auditor.read(time);
                time += next_probe_time(&probes, now + 250 * MILLISECOND) - now;
            }
        }
        probes
    }

    fn node(&self, kubelet: &Kubelet, watched_for: Micros, random: &mut fastrand::Rng) -> Node {
        let mut time = START - kubelet.write_delay - kubelet.stopped.unwrap_or(random.i64(1..10 * SECOND));
        let mut renewals = Vec::new();
        loop {
            let written = time + kubelet.write_delay;
            let arrived = written + self.watch_lag;
            let live = written > START;
            if live && (arrived > START + watched_for || kubelet.stopped.is_some()) {
                break;
            }
            renewals.push(Renewal {
                stamped: kubelet.clock.read(time),
                written: Some(kubelet.replica.unwrap_or(self.api).whole_seconds(written)),
                seen: self.auditor.read(if live { arrived } else { START }),
                live,
            });
            time = kubelet
                .stopped
                .map_or(written + 10 * SECOND + random.i64(0..400 * MILLISECOND), |_| START + 1);
        }
        let lease =
            Lease { duration: 40 * SECOND, renewals, checked: self.auditor.read(START + watched_for) };
        Node { lease: Some(lease), ..kubelet.node.clone() }
    }
}

pub struct Audit {
    pub outcome: Outcome,
    pub data: ClockData,
}

impl Audit {
    /// Each finding as "severity code subject", sorted.
    pub fn findings(&self) -> Vec<String> {
        let line =
            |f: &keelwatch_results::Finding| format!("{} {} {}", f.severity.as_str(), f.code, f.subject);
        let mut lines: Vec<_> = self.outcome.findings.iter().map(line).collect();
        lines.sort();
        lines
    }

    pub fn message(&self) -> &str {
        &self.outcome.findings[0].message
    }

    pub fn worst(&self) -> Option<Severity> {
        self.outcome.findings.iter().map(|finding| finding.severity).max()
    }
}
