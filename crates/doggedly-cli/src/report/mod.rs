//! `doggedly report`: what a log of tries adds up to.

mod endpoints;
mod read;
mod summary;
mod tally;
mod timeline;
mod views;

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::Context;
use doggedly_http::client::text;

use crate::common::files::refuse_overlap;
use crate::common::progress::say;
use crate::common::{exit, quiet_if_closed};
use crate::figures;
use summary::Summary;

const EXAMPLES: &str = "\
Examples:
  doggedly batch urls.txt --log tries.jsonl
  doggedly report tries.jsonl
  doggedly report tries.jsonl --html report.html
  zcat tries.jsonl.gz | doggedly report - --json";

/// Sum up a log: what was recovered, what failed and why, and how long tries took
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A file written by --log, or - for stdin
    log: PathBuf,
    /// Print one JSON object a line: each chain's total, then its endpoints
    #[arg(long)]
    json: bool,
    /// Also write a self-contained page with charts
    #[arg(long, value_name = "FILE", value_parser = figures::file)]
    html: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<u8> {
    refuse_overlap(&[("the log", Some(&args.log)), ("--html", args.html.as_deref())])?;
    let (name, source): (_, Box<dyn Read>) = if args.log == Path::new("-") {
        ("stdin".to_owned(), Box::new(io::stdin().lock()))
    } else {
        let name = args.log.display().to_string();
        let file = std::fs::File::open(&args.log).with_context(|| format!("cannot read {name}"))?;
        (name, Box::new(file))
    };
    let mut summary = Summary::default();
    let torn = read::each_try(text::decode(source, None), |record| summary.add(record))
        .context(name.clone())?;
    if let Some(read::Torn { lines, first }) = torn {
        let others = if lines > 1 { format!(" and {} more", lines - 1) } else { String::new() };
        say(&format!("{name}: left out line {first}{others}: cut short"));
    }

    if let Some(path) = &args.html {
        let log_name =
            args.log.file_name().filter(|_| name != "stdin").map(|name| name.to_string_lossy());
        let page = views::html(&summary, log_name.as_deref().unwrap_or(&name))?;
        figures::save(path, &page)?;
    }
    let view = if args.json { views::json } else { views::text };
    quiet_if_closed(view(&summary, &mut io::stdout().lock())).context("cannot write the report")?;
    Ok(exit::DONE)
}
