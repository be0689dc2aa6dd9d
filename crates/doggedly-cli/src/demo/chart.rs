//! What the server sees, drawn a row at a time while it happens.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use console::{Style, style};
use doggedly_flaky::{Outage, Seen, Server};

use super::show;

const ROW_SECONDS: f64 = 0.5;
const REQUESTS_PER_MARK: usize = 5;
const WIDTH: usize = 40;

/// The marks differ in shape too, for terminals without colour.
const MARKS: [(&str, &str, Style); 3] = [
    ("█", "answered", Style::new().green()),
    ("▒", "throttled", Style::new().yellow()),
    ("x", "failed", Style::new().red()),
];

fn mark(seen: &Seen) -> usize {
    match (seen.status, seen.fault) {
        (200, None) => 0,
        (429, _) => 1,
        _ => 2,
    }
}

/// Draws until the sender of `ended` is dropped.
pub fn draw(server: &Server, outage: &Outage, ended: &Receiver<()>) {
    let is_over = |within: f64| {
        ended.recv_timeout(Duration::from_secs_f64(within.max(0.0)))
            != Err(RecvTimeoutError::Timeout)
    };
    while server.stats().requests == 0 {
        if is_over(0.005) {
            return;
        }
    }
    let started = std::time::Instant::now();
    let legend = MARKS.map(|(mark, name, colour)| format!("{} {name}", colour.apply_to(mark)));
    show(format_args!(
        "  what the server sees:  {}  (a mark is up to {REQUESTS_PER_MARK})",
        legend.join("  ")
    ));
    let (mut throttled_before, mut down_before) = (false, false);
    let mut last_caption = "";
    for row in 0.. {
        let (from, to) = (f64::from(row) * ROW_SECONDS, f64::from(row + 1) * ROW_SECONDS);
        if is_over(to - started.elapsed().as_secs_f64()) {
            return;
        }
        let mut counts = [0_usize; 3];
        for seen in server.log().iter().filter(|seen| (from..to).contains(&seen.at)) {
            counts[mark(seen)] += 1;
        }
        let down = (outage.at..outage.at + outage.lasts).contains(&from);
        let caption = match (down_before, down) {
            (false, true) => "it goes down",
            (true, true) if counts[2] <= REQUESTS_PER_MARK => "jobs wait; only probes go",
            (true, false) => "it is back",
            _ if counts[1] > 0 && !throttled_before => "the limit shows itself",
            _ => "",
        };
        let caption =
            if std::mem::replace(&mut last_caption, caption) == caption { "" } else { caption };
        (throttled_before, down_before) = (throttled_before || counts[1] > 0, down);

        let lengths = counts.map(|count| count.div_ceil(REQUESTS_PER_MARK));
        let bar: String = MARKS
            .iter()
            .zip(lengths)
            .map(|((mark, _, colour), length)| colour.apply_to(mark.repeat(length)).to_string())
            .collect();
        let gap = " ".repeat(WIDTH.saturating_sub(lengths.iter().sum()));
        let line = format!(
            "  {} {bar}{gap} {}",
            style(format!("{from:>4.1}s")).dim(),
            style(caption).italic()
        );
        show(line.trim_end());
    }
}
