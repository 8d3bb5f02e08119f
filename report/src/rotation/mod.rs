//! A rotation's section of the report, and its plan.

mod grid;
mod timeline;

use keelwatch_results::{
    Run,
    rotation::{Activity, Forecast, HostForecast, RotationData, RotationProgress},
    text,
};

pub(crate) use self::grid::Grid;
use crate::{
    Error,
    section::{Cell, Figure, Section, Table},
};

pub fn section(latest: &Run) -> Result<Section, Error> {
    let Some(data) = latest.data_of::<RotationData>() else { return Ok(Section::default()) };
    let caption = "Each bar is the latest attempt at a stage. Pauses between stages are left out.";
    let draw = |layout| timeline::chart(&data, latest.finished, layout);
    let figure = (!data.steps.is_empty())
        .then(|| Figure::drawn("Time in each stage", caption, "rotation-timeline", draw));
    let grid = Grid::of(&data);
    let stages = data.progress.as_ref().map(|it| format!(": {} of {} stages", it.stages_done, it.stages));
    Ok(Section {
        headline: Some(format!("{}{}", title(&data), stages.unwrap_or_default())),
        summary: Some(summary(&data)),
        figures: Vec::from_iter(figure.transpose()?),
        tables: tables(&data).into_iter().map(|table| Table { folded: grid.is_some(), ..table }).collect(),
        grid,
        notes: data.advice.clone(),
        ..Section::default()
    })
}

pub fn title(data: &RotationData) -> &str {
    match data.kind.as_deref() {
        None | Some("root-ca") => "Root CA",
        Some("leaves") => "Leaf certificates",
        Some("etcd-ca") => "etcd CA",
        Some("front-proxy-ca") => "Front-proxy CA",
        Some("service-account-key") => "ServiceAccount key",
        Some("mesh-anchor") => "Linkerd's identity",
        Some(other) => other,
    }
}

pub fn summary(data: &RotationData) -> String {
    let action = if data.rollback { "rollback of" } else { "rotation" };
    let kind = data
        .kind
        .as_deref()
        .filter(|kind| *kind != "root-ca")
        .map_or(String::new(), |kind| format!(" ({kind})"));
    let ids = [("from", &data.from_name, &data.from_id), ("to", &data.to_name, &data.to_id)]
        .map(|(word, name, id)| {
            name.as_ref().or(id.as_ref()).map_or(String::new(), |id| format!(" {word} {id}"))
        })
        .concat();
    match (&data.plan, &data.id) {
        (Some(Forecast { stages, estimate_seconds, .. }), _) => format!(
            "A rotation{kind}{ids} would take roughly {} for these stages: {}",
            text::duration(estimate_seconds.div_ceil(60) as i64 * 60_000),
            stages.join(", ")
        ),
        (None, Some(id)) => {
            let activity = data.progress.as_ref().map_or(String::new(), activity);
            let comma = if ids.is_empty() { "" } else { "," };
            format!("The {action} {id}{kind} is at {}{comma}{ids}{activity}", data.state)
        }
        (None, None) => "There is no rotation".to_owned(),
    }
}

fn activity(progress: &RotationProgress) -> String {
    let RotationProgress { activity, stages_done, stages, .. } = progress;
    let runner = match progress.runner_is_alive {
        _ if *activity == Activity::Completed => return String::new(),
        Some(true) => "a runner is alive",
        Some(false) => "no runner is alive",
        None => "its runner's Lease could not be read",
    };
    format!(". Status: {}, with {stages_done} of {stages} stages done, and {runner}", activity.as_str())
}

pub fn tables(data: &RotationData) -> Vec<Table> {
    let tables = match &data.plan {
        Some(plan) => {
            vec![blockers(plan), planned_workloads(plan), planned_hosts(&plan.hosts), not_checked(plan)]
        }
        None => {
            let or_dash = |text: &Option<String>| Cell::text(text.as_deref().unwrap_or("-"));
            let rows = data.hosts.iter().map(|host| {
                [
                    Cell::text(&host.name),
                    Cell::text(host.role.as_str()),
                    or_dash(&host.state.as_ref().map(ToString::to_string)),
                    or_dash(&host.effective_id),
                    or_dash(&host.target_id),
                ]
            });
            vec![Table::new("Hosts", ["Host", "Role", "State", "Effective ID", "Target ID"], rows)]
        }
    };
    tables.into_iter().filter(|table| !table.rows.is_empty()).map(Table::unfolded).collect()
}

fn blockers(plan: &Forecast) -> Table {
    let rows = plan.blockers.iter().map(|it| [&it.subject, &it.blocks, &it.reason].map(Cell::text));
    Table::new("To fix or exclude", ["Blocker", "Blocks", "Why"], rows)
}

fn not_checked(plan: &Forecast) -> Table {
    let rows = plan.not_checked.iter().map(|check| [&check.what, &check.why].map(Cell::text));
    Table::new("Not checked", ["Not checked", "Why"], rows)
}

/// Hosts of one role have the same files, so each file is one row.
fn planned_hosts(hosts: &[HostForecast]) -> Table {
    let mut changes: Vec<(String, Vec<&str>)> = Vec::new();
    for host in hosts {
        let all = host
            .files
            .iter()
            .map(|file| format!("write {file}"))
            .chain(host.restarts.iter().map(|name| format!("restart {name}")));
        for change in all {
            match changes.iter_mut().find(|(known, _)| *known == change) {
                Some((_, names)) => names.push(&host.name),
                None => changes.push((change, vec![&host.name])),
            }
        }
    }
    changes.sort_by_key(|(change, names)| (change.starts_with("restart"), std::cmp::Reverse(names.len())));
    Table::new(
        "On the hosts",
        ["Change", "Hosts"],
        changes.iter().map(|(change, names)| [Cell::text(change), Cell::text(text::some_of(names))]),
    )
}

fn planned_workloads(plan: &Forecast) -> Table {
    let mut workloads: Vec<_> = plan.workloads.iter().collect();
    workloads.sort_by_key(|workload| !workload.one_replica);
    let rows = workloads.iter().map(|workload| {
        let note = if workload.one_replica { "one replica: may be down while it restarts" } else { "" };
        [
            Cell::text(&workload.subject),
            Cell::count(workload.replicas),
            if workload.restarts == 0 { Cell::text("-") } else { Cell::count(workload.restarts) },
            Cell::text(&workload.method),
            Cell::text(note),
        ]
    });
    Table::new("Workloads to restart", ["Workload", "Pods", "Restarts", "By", "Note"], rows)
}
