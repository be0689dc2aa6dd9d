//! A self-contained HTML page of figures, tables and charts, with no scripts and nothing to fetch.

use std::fmt::Write;

use html_escape::encode_text as escape;

use super::chart::Chart;
use super::table::Table;

const STYLE: &str = include_str!("page.css");

/// A page under construction. All text given to it is escaped.
pub struct Page(String);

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
        for series in chart.series {
            let (colour, name) = (series.css_colour(), escape(&series.name));
            self.add(format_args!("<span><i style=\"background:{colour}\"></i>{name}</span>"));
        }
        Ok(self.add(format_args!("</figcaption>\n{}</figure>\n", chart.svg(300)?)))
    }

    pub fn finish(self) -> String {
        self.0 + "</main>\n</html>\n"
    }
}
