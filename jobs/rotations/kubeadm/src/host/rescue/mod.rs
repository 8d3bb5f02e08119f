//! What `keelwatch rescue` does on one host. It runs as root on the host itself, with no pod around it.

mod backup;
mod finish;
mod rejoin;

use std::{
    fs,
    io::{self, Write as _},
    thread::sleep,
    time::Duration,
};

use jiff::Timestamp;
use keelwatch_node_files::{Inventory, Kubeconfig, Root};
use keelwatch_x509::Bundle;

use super::{
    ThisHost,
    disk::{Disk, RealDisk},
    health::{ADMIN_KUBECONFIG, health_problems},
    http::block_on,
    look_at_host,
    refusals::{dated_in_the_future, kubelet_problems, links, missing, unreadable},
    renewal,
};
use crate::{
    credential::Credential,
    rescue::protocol::{ANSWER, Envelope, HostState, RescueAnswer, RescueOrder},
};

/// A kubelet in a crash loop can end between two looks at it.
const LOOKS_AT_THE_KUBELET: usize = 5;

/// Reads one order from stdin, and answers on stdout.
pub fn answer() -> Result<(), String> {
    let Envelope { version, order } = serde_json::from_reader(io::stdin().lock())
        .map_err(|error| format!("the order cannot be read: {error}"))?;
    if version != env!("CARGO_PKG_VERSION") {
        return Err("the order is from another version of keelwatch".to_owned());
    }
    let answer = serde_json::json!(carry_out(order));
    writeln!(io::stdout(), "{ANSWER}{answer}").map_err(|error| error.to_string())
}

fn carry_out(order: RescueOrder) -> Result<RescueAnswer, String> {
    if !rustix::process::geteuid().is_root() {
        return Err("a rescue must run as root".to_owned());
    }
    let only_reads = matches!(
        order,
        RescueOrder::Look
            | RescueOrder::CheckHealth
            | RescueOrder::Sign(_)
            | RescueOrder::FindSilentNodes { .. }
    );
    let _lock = (!only_reads).then(backup::lock).transpose()?;
    let mut host = this_host();
    let mut answer = RescueAnswer::default();
    match order {
        RescueOrder::Look => answer.state = state_of(&host)?,
        RescueOrder::CheckHealth => answer.health_problems = health_problems(&host),
        RescueOrder::Sign(signing) => answer.signed = renewal::sign(&host.files, &signing, Timestamp::now())?,
        RescueOrder::Replace { certificates, restart_servers, restart_pods } => {
            answer.backup = Some(backup::begin(&host.files, restart_servers, restart_pods)?.backup);
            replace(&host, &certificates)?;
        }
        RescueOrder::Restart { seconds } => {
            let unfinished = backup::unfinished(&host.files.root)?;
            let inventory = Inventory::on_disk(&host.files.root, &host.files.layout);
            let of_servers =
                inventory.entries.iter().filter(|entry| entry.path.starts_with(&host.files.layout.pki));
            host.files.servers_due_since = of_servers
                .filter_map(|entry| entry.changed)
                .max()
                .filter(|_| unfinished.as_ref().is_some_and(|it| it.restart_servers));
            // A new kubelet has forgotten the back-off of whatever has been crashing.
            let needs_a_new_kubelet = !health_problems(&host).is_empty();
            host.settle_within(Duration::from_secs(seconds), needs_a_new_kubelet)?;
        }
        RescueOrder::Rejoin { token } => answer.backup = Some(rejoin::rejoin(&host, &token)?),
        RescueOrder::Finish { restart_pods, at_a_console } => {
            (answer.notes, answer.left_to_do) =
                block_on(finish::finish(&host.files.trusted(), restart_pods, at_a_console))?
        }
        RescueOrder::FindSilentNodes { at_a_console } => {
            answer.left_to_do = block_on(finish::find_silent_nodes(at_a_console))?
        }
        RescueOrder::Forget => backup::end(&host.files.root)?,
    }
    Ok(answer)
}

fn this_host() -> ThisHost<'static> {
    let (mut files, mut supervisor) = look_at_host(Root::new("/"));
    for _ in 1..LOOKS_AT_THE_KUBELET {
        if supervisor.is_err() {
            sleep(Duration::from_millis(300));
            (files, supervisor) = look_at_host(Root::new("/"));
        }
    }
    files.credential = Credential::Leaves;
    let address = files.kubelet.address.clone().unwrap_or("127.0.0.1".to_owned());
    ThisHost { files, supervisor, excluded_pods: Vec::new(), keys: None, address, ask: &|_| Ok(None) }
}

fn state_of(host: &ThisHost) -> Result<HostState, String> {
    let files = &host.files;
    let inventory = Inventory::on_disk(&files.root, &files.layout);
    let mut problems = Vec::from_iter(missing(files, files.is_control_plane()));
    problems.extend(unreadable(&inventory).chain(kubelet_problems(files)).chain(links(files, &inventory)));
    problems.extend(dated_in_the_future(&inventory).into_iter().chain(host.supervisor.clone().err()));
    let admin = files.read(ADMIN_KUBECONFIG).and_then(|bytes| Kubeconfig::read(&bytes)).ok();
    let hardware_clock = fs::read_to_string("/sys/class/rtc/rtc0/since_epoch").ok();
    Ok(HostState {
        now: Timestamp::now(),
        hardware_clock: hardware_clock
            .and_then(|seconds| Timestamp::from_second(seconds.trim().parse().ok()?).ok()),
        is_control_plane: files.is_control_plane(),
        server: admin.and_then(|admin| admin.server(&admin.context(None)?[0]).map(str::to_owned)),
        unfinished: backup::unfinished(&files.root)?,
        inventory,
        problems,
    })
}

fn replace(host: &ThisHost, certificates: &Bundle) -> Result<(), String> {
    let files = &host.files;
    let writes = renewal::replacements(files, &Inventory::on_disk(&files.root, &files.layout), certificates)?;
    writes.iter().try_for_each(|write| RealDisk(&files.root).write(write))
}
