//! The stages and their dependencies, as Mermaid and as SVG.

use std::collections::HashMap;

use keelwatch_results::stages::{StageKind, StageRecord, StageState, StagesData};

use crate::{
    Error,
    chart::{self, Align, Canvas, GRID, INK, Layout, MUTED, Point, shorten, status_colour},
};

const BOX: Point = (186, 46);
const ROW_HEIGHT: i32 = 76;
/// The space next to the boxes, for lines that skip rows.
const LANE: i32 = 20;

/// Names are safe as they are: a `Name` has no character that means anything inside Mermaid's quotes.
pub fn mermaid(data: &StagesData) -> String {
    let mut out = "flowchart TD\n".to_owned();
    for (at, stage) in data.stages.iter().enumerate() {
        let [open, close] = match stage.kind {
            _ if stage.approval => ["{{", "}}"],
            StageKind::Barrier => ["([", "])"],
            StageKind::Until => ["[/", "/]"],
            StageKind::Run => ["[", "]"],
        };
        let detail = Some(detail(stage))
            .filter(|detail| !detail.is_empty())
            .map_or(String::new(), |detail| format!("<br>{detail}"));
        out += &format!("  s{at}{open}\"{}{detail}\"{close}\n", stage.name);
    }
    for (from, to) in edges(data) {
        out += &format!("  s{from} {} s{to}\n", if data.stages[to].always { "-.->" } else { "-->" });
    }
    for (at, stage) in data.stages.iter().enumerate().filter(|(_, stage)| stage.state != StageState::Pending)
    {
        let colour = status_colour(stage.state.status());
        out += &format!(
            "  style s{at} stroke:#{:02x}{:02x}{:02x},stroke-width:3px\n",
            colour.0, colour.1, colour.2
        );
    }
    out
}

fn detail(stage: &StageRecord) -> String {
    let is_until = stage.kind == StageKind::Until;
    let words = [
        (stage.approval, "approval"),
        (is_until, "until"),
        (stage.always, "always"),
        (stage.state != StageState::Pending, stage.state.as_str()),
    ];
    words.iter().filter(|(applies, _)| *applies).map(|(_, word)| *word).collect::<Vec<_>>().join(", ")
}

fn edges(data: &StagesData) -> Vec<(usize, usize)> {
    let positions: HashMap<_, _> =
        data.stages.iter().enumerate().map(|(at, stage)| (&stage.name, at)).collect();
    let named = data
        .stages
        .iter()
        .enumerate()
        .flat_map(|(to, stage)| stage.depends.iter().map(move |name| (name, to)));
    named.filter_map(|(name, to)| Some((*positions.get(name)?, to))).collect()
}

pub fn chart(data: &StagesData, layout: Layout) -> Result<String, Error> {
    let edges = edges(data);
    let centres = centres(data.stages.len(), &edges, layout);
    chart::draw(layout, centres.iter().map(|(_, y)| *y).max().unwrap_or(0) + BOX.1, |canvas| {
        for (from, to) in edges {
            draw_edge(canvas, centres[from], centres[to], data.stages[to].always, layout.width());
        }
        for (stage, (x, y)) in data.stages.iter().zip(centres) {
            let status = stage.state.status();
            let [left, right, top, bottom] = [x - BOX.0 / 2, x + BOX.0 / 2, y - BOX.1 / 2, y + BOX.1 / 2];
            let outline = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)];
            canvas.shade(outline, GRID, 0.5);
            canvas.line(outline, status_colour(status), 2);
            canvas.marker((left + 14, y), status);
            canvas.text(&shorten(stage.name.as_str(), 21), (left + 28, y - 9), Align::Left, INK);
            let detail = Some(detail(stage)).filter(|detail| !detail.is_empty());
            canvas.text(
                &shorten(detail.as_deref().unwrap_or("pending"), 22),
                (left + 28, y + 10),
                Align::Left,
                MUTED,
            );
        }
    })
}

/// Each stage is below all that it depends on. The number of passes is bounded, since a stored graph may have a cycle.
fn centres(stages: usize, edges: &[(usize, usize)], layout: Layout) -> Vec<Point> {
    let mut depths = vec![0; stages];
    for (from, to) in (0..stages).flat_map(|_| edges) {
        depths[*to] = depths[*to].max(depths[*from] + 1);
    }
    let mut order: Vec<_> = (0..stages).collect();
    order.sort_by_key(|at| depths[*at]);
    let mut centres = vec![(0, 0); stages];
    for (row, y) in order
        .chunk_by(|a, b| depths[*a] == depths[*b])
        .flat_map(|level| level.chunks((layout.width() / (BOX.0 + LANE)) as usize))
        .zip((30..).step_by(ROW_HEIGHT as usize))
    {
        for (at, place) in row.iter().zip(0..) {
            centres[*at] = (layout.width() / 2 + (2 * place + 1 - row.len() as i32) * (BOX.0 + LANE) / 2, y);
        }
    }
    centres
}

/// A line that skips rows goes round the side, so that it is not taken for a line to a box on its way.
fn draw_edge(canvas: &mut Canvas, from: Point, to: Point, is_dashed: bool, width: i32) {
    let start = (from.0, from.1 + BOX.1 / 2);
    let end = (to.0, to.1 - BOX.1 / 2);
    let side = if from.0 <= width / 2 {
        4 + from.1 / ROW_HEIGHT % 4 * 4
    } else {
        width - 4 - from.1 / ROW_HEIGHT % 4 * 4
    };
    let detour = [(start.0, start.1 + 8), (side, start.1 + 8), (side, end.1 - 14), (end.0, end.1 - 14)];
    let points: Vec<_> = [start]
        .into_iter()
        .chain(detour.into_iter().filter(|_| to.1 - from.1 > ROW_HEIGHT))
        .chain([(end.0, end.1 - 7), end])
        .collect();
    match is_dashed {
        true => points.windows(2).for_each(|pair| canvas.dashed(pair[0], pair[1], MUTED)),
        false => canvas.line(points, MUTED, 1),
    }
    canvas.shade([end, (end.0 - 4, end.1 - 7), (end.0 + 4, end.1 - 7)], MUTED, 1.0);
}
