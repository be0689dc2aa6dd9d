//! Line charts as SVG, for a page or as a picture of their own.

use std::fmt::Write;
use std::ops::Range;

use html_escape::encode_text as escape;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::table::{decimal, printable};

// Distinct also to colour-blind readers, on a light and on a dark page.
pub const BLUE: RGBColor = RGBColor(0x2f, 0x7e, 0xd8);
pub const GREEN: RGBColor = RGBColor(0x00, 0x9e, 0x73);
pub const RED: RGBColor = RGBColor(0xd5, 0x5e, 0x00);
const GREY: RGBColor = RGBColor(0x7a, 0x80, 0x8a);

/// For lines that stand for nothing bad.
pub const PALETTE: [RGBColor; 6] = [
    BLUE,
    GREEN,
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x56, 0xb4, 0xe9),
    GREY,
];

const WIDTH: u32 = 920;

/// The picture brings its own background, since a page's theme need not be the system's.
const PICTURE_STYLE: &str = "\
text { fill: #57606a; font-family: system-ui, sans-serif; }
.card { fill: #fff; stroke: #d8dce2; }
.strong { fill: #1c2128; font-weight: 600; }
@media (prefers-color-scheme: dark) {
  text { fill: #a8b0ba; }
  .card { fill: #161b22; stroke: #30363d; }
  .strong { fill: #e4e7eb; }
}";

/// One named line of a chart.
pub struct Series {
    pub name: String,
    pub colour: RGBColor,
    pub points: Vec<(f64, f64)>,
}

impl Series {
    pub fn css_colour(&self) -> String {
        let RGBColor(red, green, blue) = self.colour;
        format!("#{}", hex::encode([red, green, blue]))
    }
}

/// Lines over two axes that start at zero.
pub struct Chart<'a> {
    pub title: &'a str,
    pub x_label: &'a str,
    pub y_label: &'a str,
    pub series: &'a [Series],
    /// Stretches of the x axis, which are shaded.
    pub outages: &'a [Range<f64>],
}

impl Chart<'_> {
    /// The axes and lines as an SVG element, without the title and the legend.
    pub fn svg(&self, pixels_high: u32) -> anyhow::Result<String> {
        let points = || self.series.iter().flat_map(|series| &series.points);
        let largest =
            |values: &mut dyn Iterator<Item = f64>| values.filter(|v| *v > 0.0).reduce(f64::max);
        let width = largest(&mut points().map(|point| point.0)).unwrap_or(1.0);
        let height = largest(&mut points().map(|point| point.1)).unwrap_or(1.0) * 1.05;
        let tick = |value: &f64| decimal(*value);
        let lettering = ("sans-serif", 15).into_font().color(&GREY);

        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, (WIDTH, pixels_high)).into_drawing_area();
            let mut chart = ChartBuilder::on(&area)
                .margin(8)
                .margin_right(24)
                .x_label_area_size(44)
                .y_label_area_size(72)
                .build_cartesian_2d(0.0..width, 0.0..height)?;
            chart
                .configure_mesh()
                .disable_x_mesh()
                .max_light_lines(0)
                .bold_line_style(GREY.mix(0.2))
                .axis_style(GREY)
                .label_style(lettering.clone())
                .y_labels(6)
                .x_desc(self.x_label)
                .y_desc(self.y_label)
                .x_label_formatter(&tick)
                .y_label_formatter(&tick)
                .draw()?;
            for outage in self.outages.iter().filter(|outage| outage.start < width) {
                let (from, to) = (outage.start, outage.end.min(width));
                let plot = chart.plotting_area();
                plot.draw(&Rectangle::new([(from, 0.0), (to, height)], GREY.mix(0.15).filled()))?;
                let centred = lettering.pos(Pos::new(HPos::Center, VPos::Top));
                plot.draw(&Text::new("outage", (from.midpoint(to), height * 0.97), centred))?;
            }
            // The first matters most, so it goes on top.
            for series in self.series.iter().rev() {
                let line =
                    LineSeries::new(series.points.iter().copied(), series.colour.stroke_width(2));
                chart.draw_series(line.point_size(if series.points.len() == 1 { 3 } else { 0 }))?;
            }
            area.present()?;
        }
        Ok(svg)
    }
}

/// A self-contained SVG file: charts of the same series under one title, caption and legend.
pub fn picture(title: &str, caption: &str, charts: &[Chart]) -> anyhow::Result<String> {
    const CHART_HEIGHT: u32 = 210;
    // SVG does not wrap text, and XML has no way to write a control character.
    let line =
        |text: &str, most| escape(&console::truncate_str(&printable(text), most, "…")).into_owned();
    let title = line(title, 70);
    let mut body = format!(
        "<text class='strong' x='24' y='38' font-size='20'>{title}</text>\n\
         <text x='24' y='62' font-size='14'>{}</text>\n",
        line(caption, 120)
    );
    let mut y = 68;
    for series in charts.iter().take(1).flat_map(|chart| chart.series) {
        y += 22;
        let (colour, name) = (series.css_colour(), line(&series.name, 115));
        writeln!(body, "<rect x='24' y='{}' width='20' height='4' fill='{colour}'/>", y - 7)?;
        writeln!(body, "<text x='52' y='{y}' font-size='14'>{name}</text>")?;
    }
    y += 8;
    for chart in charts {
        y += 24;
        let (title, plot) = (line(chart.title, 100), chart.svg(CHART_HEIGHT)?);
        writeln!(body, "<text class='strong' x='24' y='{y}' font-size='15'>{title}</text>")?;
        writeln!(body, "<g transform='translate(10 {})'>{plot}</g>", y + 4)?;
        y += CHART_HEIGHT - 4;
    }
    let (width, height) = (WIDTH + 10, y + 14);
    Ok(format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
         viewBox='-1 -1 {} {}' role='img'>\n\
         <title>{title}</title>\n<style>\n{PICTURE_STYLE}\n</style>\n\
         <rect class='card' width='{width}' height='{height}' rx='8'/>\n{body}</svg>\n",
        width + 2,
        height + 2,
    ))
}
