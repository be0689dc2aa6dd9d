//! A self-contained HTML page of figures, tables and charts, with no scripts and nothing to fetch.

use std::fmt::Write;

use html_escape::encode_text as escape;
use plotters::prelude::*;

use super::table::Table;

const STYLE: &str = include_str!("page.css");

/// Distinct also to colour-blind readers, on a light and on a dark page.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0x2f, 0x7e, 0xd8),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xd5, 0x5e, 0x00),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x56, 0xb4, 0xe9),
    RGBColor(0x8a, 0x8f, 0x98),
];

/// One named line of a chart.
pub(crate) struct Series {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

/// Lines over two axes that start at zero.
pub(crate) struct Chart<'a> {
    pub title: &'a str,
    pub x_label: &'a str,
    pub y_label: &'a str,
    pub series: &'a [Series],
}

impl Chart<'_> {
    /// The axes and lines as an SVG element, without the title and the legend.
    pub fn svg(&self) -> anyhow::Result<String> {
        let points = || self.series.iter().flat_map(|series| &series.points);
        let largest =
            |values: &mut dyn Iterator<Item = f64>| values.filter(|v| *v > 0.0).reduce(f64::max);
        let width = largest(&mut points().map(|point| point.0)).unwrap_or(1.0);
        let height = largest(&mut points().map(|point| point.1)).unwrap_or(1.0) * 1.05;
        let grey = RGBColor(0x7a, 0x80, 0x8a);
        let tick = |value: &f64| super::table::decimal(*value);

        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, (920, 300)).into_drawing_area();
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
                .bold_line_style(grey.mix(0.2))
                .axis_style(grey)
                .label_style(("sans-serif", 15).into_font().color(&grey))
                .y_labels(6)
                .x_desc(self.x_label)
                .y_desc(self.y_label)
                .x_label_formatter(&tick)
                .y_label_formatter(&tick)
                .draw()?;
            for (series, colour) in self.series.iter().zip(COLOURS.iter().cycle()) {
                let line = LineSeries::new(series.points.iter().copied(), colour.stroke_width(2));
                chart.draw_series(line.point_size(if series.points.len() == 1 { 3 } else { 0 }))?;
            }
            area.present()?;
        }
        Ok(svg)
    }
}

/// A page under construction. All text given to it is escaped.
pub(crate) struct Page(String);

impl Page {
    pub fn new(title: &str) -> Self {
        let title = escape(title);
        Self(format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <title>{title}</title>\n<style>\n{STYLE}</style>\n<main>\n<h1>{title}</h1>\n"
        ))
    }

    fn add(&mut self, html: std::fmt::Arguments) -> &mut Self {
        // Writing to a string cannot fail.
        let _ = self.0.write_fmt(html);
        self
    }

    pub fn heading(&mut self, text: &str) -> &mut Self {
        self.add(format_args!("<h2>{}</h2>\n", escape(text)))
    }

    pub fn paragraph(&mut self, text: &str) -> &mut Self {
        self.add(format_args!("<p>{}</p>\n", escape(text)))
    }

    /// A row of large figures, each as `(label, value)`.
    pub fn figures(&mut self, figures: &[(&str, String)]) -> &mut Self {
        self.add(format_args!("<dl>"));
        for (label, value) in figures {
            self.add(format_args!(
                "<div><dt>{}</dt><dd>{}</dd></div>",
                escape(label),
                escape(value)
            ));
        }
        self.add(format_args!("</dl>\n"))
    }

    pub fn table(&mut self, table: &Table) -> &mut Self {
        self.add(format_args!("<section><table>\n"));
        for (index, row) in table.rows().iter().enumerate() {
            let tag = if index == 0 { "th" } else { "td" };
            self.add(format_args!("<tr>"));
            for cell in row {
                // Lets a long URL wrap between its segments.
                let cell = escape(cell).replace('/', "/<wbr>");
                self.add(format_args!("<{tag}>{cell}</{tag}>"));
            }
            self.add(format_args!("</tr>\n"));
        }
        self.add(format_args!("</table></section>\n"))
    }

    /// A bar for each `(label, count)`.
    pub fn bars(&mut self, title: &str, bars: &[(&str, u64)]) -> &mut Self {
        let longest = bars.iter().map(|bar| bar.1).max().unwrap_or(0).max(1) as f64;
        self.add(format_args!(
            "<figure><figcaption><b>{}</b></figcaption><div class=\"bars\">\n",
            escape(title)
        ));
        for &(label, count) in bars {
            self.add(format_args!(
                "<span>{}</span><span><i style=\"width:{:.1}%\"></i>{}</span>\n",
                escape(label),
                85.0 * count as f64 / longest,
                indicatif::HumanCount(count),
            ));
        }
        self.add(format_args!("</div></figure>\n"))
    }

    pub fn chart(&mut self, chart: &Chart) -> anyhow::Result<&mut Self> {
        self.add(format_args!("<figure><figcaption><b>{}</b>", escape(chart.title)));
        for (series, RGBColor(r, g, b)) in chart.series.iter().zip(COLOURS.iter().cycle()) {
            let name = escape(&series.name);
            self.add(format_args!(
                "<span><i style=\"background:#{r:02x}{g:02x}{b:02x}\"></i>{name}</span>"
            ));
        }
        Ok(self.add(format_args!("</figcaption>\n{}</figure>\n", chart.svg()?)))
    }

    pub fn finish(self) -> String {
        self.0 + "</main>\n</html>\n"
    }
}
