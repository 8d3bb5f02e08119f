//! The mesh audit's section of the report.

use keelwatch_results::{Run, Status, mesh::MeshData, text::count};

use crate::{
    Error,
    chart::{self, Align, GRID, INK, MUTED, WIDTH, shorten, status_colour},
    section::{Cell, Figure, Section, Table},
};

const CHART_ROWS: usize = 40;
const TABLE_ROWS: usize = 2_000;
const LEFT: i32 = 250;
const RIGHT: i32 = WIDTH - 130;
const ROW_HEIGHT: i32 = 22;

pub fn section(latest: &Run) -> Result<Section, Error> {
    let Some(data) = latest.data_of::<MeshData>() else { return Ok(Section::default()) };
    if data.workloads.is_empty() {
        return Ok(Section { notes: data.notes, ..Section::default() });
    }
    let meshed = data.workloads.iter().filter(|workload| workload.meshed).count();
    let namespaces = data.coverage().len();
    let version =
        data.linkerd_version.as_ref().map_or(String::new(), |version| format!(", with Linkerd {version}"));
    let largest = if namespaces > CHART_ROWS {
        format!(" The {CHART_ROWS} largest of {namespaces} are shown.")
    } else {
        String::new()
    };
    let caption = format!("The share of each namespace's workloads whose new pods get a proxy.{largest}");
    Ok(Section {
        summary: Some(format!(
            "Meshed: {meshed} of {}, in {}{version}",
            count(data.workloads.len(), "workload"),
            count(namespaces, "namespace")
        )),
        figures: vec![Figure::of("Coverage", caption, "mesh-coverage", coverage_chart(&data)?)],
        tables: vec![coverage_table(&data), workload_table(&data, TABLE_ROWS)],
        notes: data.notes.clone(),
        ..Section::default()
    })
}

pub fn coverage_table(data: &MeshData) -> Table {
    let rows = data
        .coverage()
        .into_iter()
        .map(|(name, [meshed, all])| [Cell::text(name), Cell::count(meshed), Cell::count(all)]);
    Table::new("Namespaces", ["Namespace", "Meshed", "Workloads"], rows)
}

pub fn workload_table(data: &MeshData, rows: usize) -> Table {
    let total = data.workloads.len();
    let title =
        if total > rows { format!("The first {rows} of {total} workloads") } else { "Workloads".to_owned() };
    let rows = data.workloads.iter().take(rows).map(|workload| {
        let meshed = format!(
            "{}{}",
            if workload.meshed { "yes" } else { "no" },
            if workload.stale { ", stale" } else { "" }
        );
        [Cell::text(workload.label()), Cell::text(meshed), Cell::text(&workload.reason)]
    });
    Table::new(title, ["Workload", "Meshed", "Because"], rows)
}

fn coverage_chart(data: &MeshData) -> Result<String, Error> {
    let mut rows: Vec<_> = data.coverage().into_iter().collect();
    rows.sort_by_key(|(_, [_, all])| std::cmp::Reverse(*all));
    rows.truncate(CHART_ROWS);
    let bottom = 8 + ROW_HEIGHT * rows.len() as i32;
    let x_of = |part: usize, all: usize| LEFT + (RIGHT - LEFT) * part as i32 / all as i32;
    chart::draw(bottom + 46, |canvas| {
        for ((name, [meshed, all]), y) in rows.iter().zip((8 + ROW_HEIGHT / 2..).step_by(ROW_HEIGHT as usize))
        {
            canvas.text(&shorten(name, 32), (LEFT - 10, y), Align::Right, INK);
            for (right, colour) in [(RIGHT, GRID), (x_of(*meshed, *all), status_colour(Status::Pass))] {
                canvas.shade([(LEFT, y - 6), (right, y - 6), (right, y + 6), (LEFT, y + 6)], colour, 1.0);
            }
            canvas.text(&format!("{meshed} of {all}"), (RIGHT + 12, y), Align::Left, INK);
        }
        (0..=4).for_each(|quarter| {
            canvas.text(&format!("{}%", quarter * 25), (x_of(quarter, 4), bottom + 11), Align::Centre, MUTED)
        });
        canvas.text("workloads in the mesh", (LEFT.midpoint(RIGHT), bottom + 33), Align::Centre, MUTED);
    })
}
