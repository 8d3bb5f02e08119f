//! Whether the proxy starts before a meshed program, and ends after it.

use keelwatch_results::{Finding, Severity};

use super::{
    keys::{AWAIT, INJECT, SHUTDOWN},
    subject::WorkloadSubject,
};

pub fn judge(subject: &WorkloadSubject) -> impl Iterator<Item = Finding> {
    never_ends(subject).into_iter().chain(starts_early(subject))
}

fn never_ends(subject: &WorkloadSubject) -> Option<Finding> {
    let WorkloadSubject { workload, config, .. } = subject;
    let is_native = subject.has_native_sidecar();
    if !workload.is_one_shot || is_native == Some(true) {
        return None;
    }
    let shuts_down = |command: &str| {
        command.contains("/shutdown")
            || command.split_whitespace().any(|word| ["-S", "--shutdown"].contains(&word))
    };
    let native = subject.use_native_sidecar();
    let either = format!("{native} Or keep it out of the mesh, with `{INJECT}: \"disabled\"` there.");
    let (severity, message, remedy) = match is_native {
        _ if workload
            .spec
            .containers
            .iter()
            .any(|container| !container.is_init && shuts_down(&container.command)) =>
        {
            let is_off = subject
                .setting(SHUTDOWN)
                .map_or(config.has_shutdown_endpoint == Some(false), |value| value != "enabled");
            is_off.then(|| {
                (
                    Severity::Fail,
                    "It asks its proxy to shut down, but that endpoint is off, so it never finishes",
                    subject.annotate(SHUTDOWN, "enabled"),
                )
            })?
        }
        None => (
            Severity::Info,
            "It finishes only with a native sidecar, the default from Linkerd 2.20, which is assumed \
             here: set --linkerd-version to check",
            either,
        ),
        Some(_) => (
            Severity::Fail,
            "Its proxy is an ordinary container that keeps running, so it never finishes",
            either,
        ),
    };
    Some(workload.place.finding("mesh.job-sidecar", severity, message, remedy))
}

fn starts_early(subject: &WorkloadSubject) -> Option<Finding> {
    let awaits = subject.setting(AWAIT).map_or(subject.config.awaits_proxy, |value| value != "disabled");
    let waits_itself =
        subject.workload.spec.containers.iter().any(|container| container.command.contains("linkerd-await"));
    let message =
        "It starts before its proxy is ready, since proxy-await is off, so its first connections fail";
    (!awaits && !waits_itself).then(|| {
        subject.workload.place.finding(
            "mesh.should-not-mesh",
            Severity::Warn,
            message,
            subject.annotate(AWAIT, "enabled"),
        )
    })
}
