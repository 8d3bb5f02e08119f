//! A small drawing surface over plotters, in pixels, with the page's colours.
//!
//! The stylesheet matches these exact colours to restyle a chart for dark mode.

use keelwatch_results::{
    Status,
    text::{self, printable},
};
use plotters::{
    coord::Shift,
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use crate::Error;

pub const INK: RGBColor = RGBColor(0x1c, 0x25, 0x30);
pub const MUTED: RGBColor = RGBColor(0x5b, 0x67, 0x75);
pub const GRID: RGBColor = RGBColor(0xdd, 0xe2, 0xe8);

/// Okabe and Ito's palette, which the colour-blind can tell apart.
pub const SERIES: [RGBColor; 5] = [
    RGBColor(0x00, 0x72, 0xb2),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0x56, 0xb4, 0xe9),
    RGBColor(0xe6, 0x9f, 0x00),
];

pub const WIDTH: i32 = 860;
const PHONE_WIDTH: i32 = 350;
const FONT_SIZE: f64 = 15.0;
pub const CHAR_WIDTH: i32 = 7;

/// A page has each chart in both layouts, and shows the one that fits.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    Wide,
    Phone,
}

impl Layout {
    pub fn width(self) -> i32 {
        if self == Self::Wide { WIDTH } else { PHONE_WIDTH }
    }
}

pub type Point = (i32, i32);

#[derive(Clone, Copy)]
pub enum Align {
    Left,
    Centre,
    Right,
}

pub fn status_colour(status: Status) -> RGBColor {
    match status {
        Status::Pass => RGBColor(0x0b, 0x6e, 0x99),
        Status::Unknown => MUTED,
        Status::Warn => RGBColor(0x9a, 0x62, 0x00),
        Status::Fail => RGBColor(0xc2, 0x30, 0x1c),
    }
}

pub struct Canvas<'a> {
    area: DrawingArea<SVGBackend<'a>, Shift>,
    first_error: Option<String>,
}

pub fn draw(layout: Layout, height: i32, paint: impl FnOnce(&mut Canvas)) -> Result<String, Error> {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (layout.width().unsigned_abs(), height.unsigned_abs()))
        .into_drawing_area();
    let mut canvas = Canvas { area, first_error: None };
    paint(&mut canvas);
    canvas.keep_error(canvas.area.present());
    let error = canvas.first_error.take();
    drop(canvas);
    error.map_or(Ok(svg), |error| Err(Error(error)))
}

impl Canvas<'_> {
    pub fn line(&mut self, points: impl Into<Vec<Point>>, colour: RGBColor, width: u32) {
        self.keep_error(self.area.draw(&PathElement::new(points, colour.stroke_width(width))));
    }

    pub fn dashed(&mut self, from: Point, to: Point, colour: RGBColor) {
        self.keep_error(self.area.draw(&plotters::element::DashedPathElement::new([from, to], 5, 4, colour)));
    }

    pub fn shade(&mut self, outline: impl Into<Vec<Point>>, colour: RGBColor, opacity: f64) {
        self.keep_error(self.area.draw(&Polygon::new(outline, colour.mix(opacity))));
    }

    pub fn dot(&mut self, centre: Point, radius: u32, colour: RGBColor) {
        self.keep_error(self.area.draw(&Circle::new(centre, radius, colour.filled())));
    }

    /// A shape for each status, so that colour is never the only sign.
    pub fn marker(&mut self, (x, y): Point, status: Status) {
        let colour = status_colour(status);
        match status {
            Status::Pass => self.dot((x, y), 4, colour),
            Status::Unknown => {
                self.keep_error(self.area.draw(&Circle::new((x, y), 4, colour.stroke_width(2))))
            }
            Status::Warn => self.shade([(x, y - 6), (x + 6, y + 5), (x - 6, y + 5)], colour, 1.0),
            Status::Fail => self.shade([(x, y - 7), (x + 7, y), (x, y + 7), (x - 7, y)], colour, 1.0),
        }
    }

    /// plotters escapes markup, but not the control characters that XML forbids.
    pub fn text(&mut self, text: &str, at: Point, align: Align, colour: RGBColor) {
        let across = match align {
            Align::Left => HPos::Left,
            Align::Centre => HPos::Center,
            Align::Right => HPos::Right,
        };
        let style = ("sans-serif", FONT_SIZE).into_font().color(&colour).pos(Pos::new(across, VPos::Center));
        self.keep_error(self.area.draw(&Text::new(printable(text), at, style)));
    }

    fn keep_error(&mut self, result: Result<(), impl std::error::Error>) {
        self.first_error = self.first_error.take().or(result.err().map(|error| error.to_string()));
    }
}

/// The chart as a file of its own: with its styles, and a background that suits any page behind it.
pub fn standalone(svg: &str) -> String {
    const STYLES: &str =
        concat!(include_str!("../templates/palette.css"), include_str!("../templates/chart.css"));
    svg.trim_start().replacen(
        '>',
        &format!("><style>{STYLES}:root {{ background: var(--card); }}</style>"),
        1,
    )
}

/// A tick's label, in one unit so that it is short.
pub fn round_duration(milliseconds: f64) -> String {
    match milliseconds {
        ..0.5 => "0".to_owned(),
        ..1e4 => text::duration(milliseconds as i64),
        ..1.2e5 => format!("{:.0} s", milliseconds / 1e3),
        ..7.2e6 => format!("{:.1} min", milliseconds / 6e4),
        _ => format!("{:.1} h", milliseconds / 3.6e6),
    }
}

/// Drops the domain, which is the same for all nodes.
pub fn host_name(name: &str) -> &str {
    name.split('.').next().filter(|host| !host.bytes().all(|byte| byte.is_ascii_digit())).unwrap_or(name)
}

/// Cuts the middle: generated names share their start and differ at the end.
pub fn shorten(name: &str, max_chars: usize) -> String {
    let chars: Vec<char> = name.chars().collect();
    if chars.len() <= max_chars {
        return name.to_owned();
    }
    let head = max_chars / 3;
    let tail = max_chars - max_chars / 3 - 1;
    chars[..head].iter().chain(&['…']).chain(&chars[chars.len() - tail..]).collect()
}
