//! `doggedly export`: a batch's results in the order of its input.

mod parquet;
mod table;

use std::collections::HashMap;
use std::io::{self, BufWriter, IsTerminal, Write};

use anyhow::bail;
use doggedly_http::batch::{
    Altered, CurrentRows, FailedLines, SavedBodies, column_types, has_input, runs_commands,
};
use doggedly_http::input::Members;
use doggedly_http::jq::{Expression, Subject};
use doggedly_queue::{Batch, Filter, StoreError};

use self::table::Table;
use crate::common::progress::say;
use crate::common::state::{BareStateArgs, printed};
use crate::common::{exit, words};

const EXAMPLES: &str = "\
Examples:
  doggedly export urls.results.jsonl > ordered.jsonl
  doggedly export users.results.jsonl --format csv > users-done.csv
  doggedly export reviews.results.jsonl --failed --format parquet \\
      --select '.row + {label: .json.choices[0].message.content}' > labelled.parquet
  doggedly export 'postgres://db.example.com/jobs' --name orders";

/// Print a batch's results in the order of its input
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    state: BareStateArgs,

    /// Print what this jq expression makes of each result; an object's members become columns
    #[arg(long, value_name = "EXPR")]
    select: Option<Expression>,

    /// Include the jobs that failed, each with its `row` and its `error`
    #[arg(long, alias = "include-failed")]
    failed: bool,

    /// Include the results of rows that the input no longer has
    #[arg(long)]
    removed: bool,

    /// In CSV, put no ' before text that a spreadsheet would run as a formula
    #[arg(long)]
    verbatim: bool,

    /// How to print them
    #[arg(long, default_value = "jsonl", ignore_case = true)]
    format: Format,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// The lines of the results file
    Jsonl,
    /// A column for each field, and for each column of the input
    Csv,
    /// The same columns, with types
    Parquet,
}

/// What the export lacks, or has in another form than it came.
#[derive(Default)]
struct Remarks {
    altered: Altered,
    /// Results whose rows have left the input.
    removed: u64,
    /// Results on which `--select` failed, and what it said of the first.
    unselected: u64,
    first_error: Option<String>,
    /// Some results could not be read.
    damage: Option<StoreError>,
}

pub fn run(args: Args) -> anyhow::Result<u8> {
    if args.format == Format::Parquet && io::stdout().is_terminal() {
        bail!("Parquet is no text; send it to a file with `> NAME.parquet`");
    }
    let batch = args.state.inspect()?;
    let mut out = BufWriter::with_capacity(256 << 10, io::stdout());
    let (mut remarks, mut quoted) = (Remarks::default(), 0);
    let listing = match args.format {
        Format::Jsonl => visit(&batch, &args, &mut remarks, &mut |line| {
            out.write_all(line).and_then(|()| out.write_all(b"\n"))
        }),
        Format::Csv | Format::Parquet => {
            let mut table = Table::new(args.select.is_none(), runs_commands(&batch)?)?;
            let added = visit(&batch, &args, &mut remarks, &mut |line| table.add(line));
            added.and_then(|()| match args.format {
                Format::Parquet => Ok(parquet::write(table, &column_types(&batch)?, &mut out)?),
                _ => (table.write_csv(&mut out, args.verbatim))
                    .map(|cells| quoted = cells)
                    .map_err(StoreError::Output),
            })
        }
    };
    printed(listing, out)?;
    words::altered(remarks.altered).for_each(|line| say(&line));
    if quoted > 0 {
        say(&format!(
            "put a ' before {} that a spreadsheet would run as a formula; for a program to read, add --verbatim",
            words::count(quoted, "cell")
        ));
    }
    if remarks.removed > 0 {
        let removed = words::count(remarks.removed, "result");
        say(&format!(
            "left out {removed} of rows that the input no longer has; --removed adds them"
        ));
    }
    let counts = batch.counts()?;
    let failed = if args.failed { 0 } else { counts.failed };
    if failed + counts.pending > 0 {
        let (failed, pending) =
            (words::count(failed, "failed job"), words::count(counts.pending, "pending job"));
        say(&format!("not in the export: {failed} and {pending}"));
    }
    if let Some(damage) = remarks.damage {
        return Err(damage.into());
    }
    let Some(error) = remarks.first_error else { return Ok(exit::DONE) };
    let fate = if args.failed { "only the row is printed" } else { "nothing is printed" };
    say(&format!("{error}\n  {fate} for {}", words::count(remarks.unselected, "such result")));
    Ok(exit::FAILED)
}

/// Shows `take` each line of the export, without its line feed.
fn visit(
    batch: &Batch,
    args: &Args,
    remarks: &mut Remarks,
    take: &mut dyn FnMut(&[u8]) -> io::Result<()>,
) -> Result<(), StoreError> {
    let (lines, mut failures) = (FailedLines::default(), HashMap::new());
    if args.failed {
        batch.failures(&Filter::default(), |mut job| {
            (job.payload, job.details.response) = Default::default();
            failures.insert(job.id.clone(), job);
            Ok(())
        })?;
    }
    let (has_input, mut rows) = (has_input(batch)?, CurrentRows::new(batch)?);
    let bodies = SavedBodies::new(batch, args.select.as_ref())?;
    let visited = batch.settled(|job| {
        let (line, row) = match (rows.result(&job), failures.get(job.id)) {
            (Some(_), _) if has_input && !job.is_in_input && !args.removed => {
                remarks.removed += 1;
                return Ok(());
            }
            (Some(line), _) => (line, None),
            (None, Some(failure)) => {
                let (line, row) = lines.of(&job, failure);
                (line.into_bytes().into(), Some(row))
            }
            (None, None) => return Ok(()),
        };
        remarks.altered = remarks.altered.with(&line);
        let Some(select) = &args.select else {
            // A queue's results are whatever its handler returned.
            return take(line.strip_suffix(b"\n").unwrap_or(&line));
        };
        let values = bodies.add_to(&line).and_then(|line| {
            select.values(&Subject::new(&line, None)).map_err(|error| error.to_string())
        });
        match (values, row) {
            (Ok(values), _) => values.iter().try_for_each(|value| take(value.as_bytes())),
            // An expression that needs a response must not cost a failed job its row.
            (Err(_), Some(row)) => take(row.as_bytes()),
            (Err(error), None) => {
                remarks.unselected += 1;
                let said = || format!("--select failed on {:?}: {error}", job.id);
                remarks.first_error.get_or_insert_with(said);
                if args.failed { take(row_of(job.id, &line).as_bytes()) } else { Ok(()) }
            }
        }
    });
    if let Err(StoreError::Damaged { .. }) = visited {
        remarks.damage = visited.err();
        return Ok(());
    }
    visited
}

/// A result's row as an object, or else its id.
fn row_of(id: &str, line: &[u8]) -> String {
    let members = serde_json::from_slice::<Members>(line).map(|it| it.0).unwrap_or_default();
    match members.iter().find(|(name, _)| name == "row").map(|(_, row)| row.get()) {
        Some(row) if row.starts_with('{') => row.to_owned(),
        Some(row) => format!(r#"{{"row":{row}}}"#),
        None => serde_json::json!({ "id": id }).to_string(),
    }
}
