//! The mesh audit's section of the report.

use keelwatch_results::{Run, Status, mesh::MeshData, text::count};

use crate::{
    Error,
    chart::{self, Layout},
    rows::Rows,
    section::{Cell, Figure, Section, Table},
};

const CHART_ROWS: usize = 40;
const TABLE_ROWS: usize = 2_000;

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
        headline: Some(format!("{meshed} of {} meshed", count(data.workloads.len(), "workload"))),
        summary: Some(format!(
            "Meshed: {meshed} of {}, in {}{version}",
            count(data.workloads.len(), "workload"),
            count(namespaces, "namespace")
        )),
        figures: vec![Figure::drawn("Coverage", caption, "mesh-coverage", |layout| {
            coverage_chart(&data, layout)
        })?],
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

fn coverage_chart(data: &MeshData, layout: Layout) -> Result<String, Error> {
    let mut namespaces: Vec<_> = data.coverage().into_iter().collect();
    namespaces.sort_by_key(|(_, [_, all])| std::cmp::Reverse(*all));
    namespaces.truncate(CHART_ROWS);
    let labels =
        namespaces.iter().map(|(name, [meshed, all])| [(*name).to_owned(), format!("{meshed} of {all}")]);
    let rows = Rows::new(layout, labels);
    chart::draw(layout, rows.height(), |canvas| {
        rows.draw_frame(
            canvas,
            rows.even_ticks(|share| format!("{}%", share * 100.0)),
            "workloads in the mesh",
        );
        for (row, (_, [meshed, all])) in
            namespaces.iter().enumerate().filter(|(_, (_, [meshed, _]))| *meshed > 0)
        {
            rows.draw_bar(canvas, row, [0.0, *meshed as f64 / *all as f64], Status::Pass);
        }
    })
}
