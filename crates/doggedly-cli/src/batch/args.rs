//! The flags of `doggedly batch`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use doggedly_core::{Rate, parse_duration, parse_share};
use doggedly_http::batch::{Changes, Expect, Judging};
use doggedly_http::client::text::{self, Encoding};
use doggedly_http::input::{Dialect, Flags, Plan};
use doggedly_http::jq::Expression;
use doggedly_queue::Cost;
use http::HeaderName;

use super::credentials::CredentialArgs;
use super::following::FollowArgs;
use crate::common::metrics::MetricsArgs;
use crate::common::shared::SharedArgs;
use crate::common::{HeaderArgs, LogArgs, PolicyArgs, SummaryArgs, TlsArgs};

pub const MAX_CONCURRENCY: i64 = 10_000;

const EXAMPLES: &str = r#"Examples:
  doggedly batch urls.txt
  doggedly batch users.csv --url 'https://api.example.com/users/{id}' -H 'Authorization: Bearer ${TOKEN}'
  doggedly batch orders.csv --url https://api.example.com/orders --id order \
      --body '{"sku": "{sku}", "count": {count}}' --idempotency-header Idempotency-Key
  doggedly batch images.txt --save images --rate 20/s
  grep example.com urls.txt | doggedly batch - | jq .status

Run the same command again to resume.
Exit status: 0 all done, 1 some failed for good, 2 bad usage or input, 3 halted with work pending."#;

/// Send a file of requests, and store one response for each
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES, mut_args = arrange)]
pub struct Args {
    /// Requests in flight at once, over all hosts
    #[arg(short, long, value_name = "N", default_value_t = 64)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_CONCURRENCY))]
    pub concurrency: u32,

    /// Take any flag from this TOML file, and one host's settings from [host."NAME"]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    #[command(flatten, next_help_heading = "Requests")]
    pub requests: RequestArgs,

    #[command(flatten, next_help_heading = "Credentials")]
    pub credentials: CredentialArgs,

    #[command(flatten, next_help_heading = "Responses")]
    pub answers: AnswerArgs,

    #[command(flatten, next_help_heading = "Pages and polls")]
    pub follow: FollowArgs,

    #[command(flatten, next_help_heading = "Input")]
    pub jobs: JobArgs,

    #[command(flatten)]
    pub policy: PolicyArgs,
}

impl Args {
    /// The flags that shape results but not ids, by name. Credentials are not among them.
    pub(super) fn settings(&self, plan: &Plan) -> BTreeMap<String, String> {
        let headers = plan.plain_headers().map(|(name, value)| {
            (format!("the header {name}"), String::from_utf8_lossy(value.as_bytes()).into_owned())
        });
        let rules = self.answers.fail_if.iter().map(|word| ("--fail-if", word.clone()));
        let expected = self.answers.expect.iter().map(|it| ("--expect", format!("{it:?}")));
        let kept = self.answers.keep_header.iter().map(|it| ("--keep-header", it.to_string()));
        let no_mask = self.jobs.no_mask.then(|| ("--no-mask", String::new()));
        let save = self.answers.save.is_some().then(|| ("--save", String::new()));
        let flags = rules
            .chain(expected)
            .chain(kept)
            .chain(no_mask)
            .chain(save)
            .chain(self.follow.settings());
        let mut settings = BTreeMap::<String, String>::new();
        for (name, value) in headers.chain(flags.map(|(flag, value)| (flag.to_owned(), value))) {
            settings.entry(name).or_default().extend([&*value, "\n"]);
        }
        settings
    }
}

/// The flags that most batches need, which the help lists first.
const COMMON: [&str; 10] = [
    "output",
    "url",
    "body",
    "header",
    "save",
    "concurrency",
    "rate",
    "attempts",
    "dry-run",
    "quiet",
];

fn arrange(flag: clap::Arg) -> clap::Arg {
    let name = flag.get_long().unwrap_or_default();
    match (COMMON.iter().position(|it| *it == name), name) {
        (Some(place), _) => flag.help_heading(None).display_order(place),
        (None, "config") => flag.display_order(COMMON.len()),
        (None, _) if flag.is_positional() => flag.help_heading(None),
        (None, "shared" | "shared-name") => flag.help_heading("Limits across processes"),
        _ => flag,
    }
}

/// The flags that `each` has too.
#[derive(Debug, clap::Args)]
pub struct JobArgs {
    /// A URL a line, JSON Lines of requests, or CSV, JSON Lines or Parquet rows for --url; - for stdin
    pub input: PathBuf,

    /// Where results go; - for stdout [default: INPUT's stem + .results.jsonl]
    #[arg(short, long, value_name = "RESULTS")]
    pub output: Option<PathBuf>,

    /// Where progress is kept: a file, or a postgres:// URL for several workers [default: RESULTS + .state]
    #[arg(long, value_name = "FILE|URL", help_heading = "Resuming")]
    pub state: Option<String>,

    /// The batch's name in its state [default in PostgreSQL: INPUT's stem]
    #[arg(long, help_heading = "Resuming")]
    pub name: Option<String>,

    /// The most requests to one host, such as 50/s or 600/m; may be repeated [default: learned]
    #[arg(long)]
    pub rate: Vec<Rate>,

    #[command(flatten)]
    pub shared: SharedArgs,

    /// The column that identifies a job [default: an id made from the request]
    #[arg(long, value_name = "COLUMN")]
    pub id: Option<String>,

    /// The input's encoding, if it is not UTF-8 and has no byte order mark
    #[arg(long, value_name = "NAME", value_parser = text::encoding)]
    encoding: Option<&'static Encoding>,

    /// What separates a table's cells: one character, or `tab` [default: as in its header]
    #[arg(long, value_name = "CHARACTER", value_parser = delimiter)]
    delimiter: Option<u8>,

    /// Leave known credentials in the results and saved files, where they would become ***
    #[arg(long)]
    pub no_mask: bool,

    /// Check the input and print its requests; send nothing and write nothing
    #[arg(long)]
    pub dry_run: bool,

    /// Work on only N jobs in this run, and leave the rest pending
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub limit: Option<u64>,

    /// Discard the batch's results and state, and start again
    #[arg(long, help_heading = "Resuming")]
    pub fresh: bool,

    /// For a known id with another request: keep its result, or redo it [default: refuse]
    #[arg(long, value_name = "keep|redo", conflicts_with = "fresh", value_parser = changes)]
    #[arg(help_heading = "Resuming")]
    pub on_change: Option<Changes>,

    /// Send writes that have changed, although they may have been sent as they were
    #[arg(long = "unsafe", conflicts_with = "fresh", help_heading = "Resuming")]
    pub repeats_writes: bool,

    /// Count the jobs in the results file as done, if the state is older or gone
    #[arg(long, conflicts_with = "fresh", help_heading = "Resuming")]
    pub trust_results: bool,

    /// Show no progress, and no summary when all goes well
    #[arg(short, long)]
    pub quiet: bool,

    #[command(flatten, next_help_heading = "Halts and records")]
    pub halts: HaltArgs,
}

impl JobArgs {
    pub fn dialect(&self) -> Dialect {
        Dialect { encoding: self.encoding, delimiter: self.delimiter }
    }
}

#[derive(Debug, clap::Args)]
pub struct RequestArgs {
    /// Make each row's URL from this, with {column} and ${VARIABLE} filled in
    #[arg(long, value_name = "TEMPLATE")]
    url: Option<String>,

    /// What a row's `url` is added to if it is a path, as in OpenAI's batch files
    #[arg(long, value_name = "URL", conflicts_with = "url")]
    base_url: Option<String>,

    /// The method [default: GET, or POST with a body]
    #[arg(short = 'X', long, alias = "request")]
    method: Option<String>,

    /// Make each row's body from this; {row} is the whole row as JSON
    #[arg(long, value_name = "TEMPLATE|@FILE")]
    body: Option<String>,

    /// Add a field to each row's multipart body, as in 'title={title}' or 'file=@photos/{photo}'
    #[arg(short = 'F', long, value_name = "NAME=TEXT|@FILE", conflicts_with = "body")]
    form: Vec<String>,

    /// PUT a file as each row's body, as in 'photos/{photo}'
    #[arg(short = 'T', long, value_name = "FILE", conflicts_with_all = ["body", "form"])]
    upload_file: Option<String>,

    #[command(flatten)]
    pub headers: HeaderArgs,

    #[command(flatten)]
    pub tls: TlsArgs,

    /// Send everything through these proxies: a list, or a .toml source to extract them from
    #[arg(long, value_name = "FILE")]
    pub proxies: Option<PathBuf>,
}

fn changes(text: &str) -> Result<Changes, &'static str> {
    match text {
        "keep" => Ok(Changes::Keep),
        "redo" => Ok(Changes::Redo),
        _ => Err("give keep or redo"),
    }
}

fn delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        &[byte] if !byte.is_ascii_alphanumeric() && !b"\"\r\n".contains(&byte) => Ok(byte),
        _ => Err("give one ASCII character such as ';' or '|', or the word tab"),
    }
}

impl RequestArgs {
    pub fn flags(&self) -> anyhow::Result<Flags> {
        let body = match self.body.as_deref().and_then(|body| body.strip_prefix('@')) {
            Some(path) => {
                let body = text::read_to_string(Path::new(path), None);
                Some(body.with_context(|| format!("--body: cannot read {path}"))?)
            }
            None => self.body.clone(),
        };
        Ok(Flags {
            url: self.url.clone(),
            base_url: self.base_url.clone(),
            method: self.method.clone(),
            body,
            form: self.form.clone(),
            upload: self.upload_file.clone(),
            headers: self.headers.headers.clone(),
            ..Flags::default()
        })
    }
}

#[derive(Debug, clap::Args)]
pub struct AnswerArgs {
    /// A response for which this jq expression holds is a failure of this kind; the first match wins
    #[arg(long, num_args = 2, value_names = ["KIND", "EXPR"])]
    fail_if: Vec<String>,

    /// Fail a job unless its body is JSON, or has something at this JSON pointer
    #[arg(long, value_name = "json|/POINTER")]
    pub expect: Vec<Expect>,

    /// Accept a 200 that is a login page, or GraphQL's errors with no data
    #[arg(long)]
    trust_status: bool,

    /// Add this header to each result's `headers`, beside Location and Link
    #[arg(long, value_name = "NAME")]
    keep_header: Vec<HeaderName>,

    /// What a response costs, as a jq expression; results and the summary add it up
    #[arg(long, value_name = "EXPR")]
    pub cost: Option<Expression>,

    /// Halt before the cost of all runs together passes this; a higher one resumes
    #[arg(long, value_name = "N", requires = "cost")]
    pub max_cost: Option<Cost>,

    /// Save each body in this directory, under its job's id, and not in the results
    #[arg(long, value_name = "DIR")]
    pub save: Option<PathBuf>,

    /// Name the files there from {host}, {path}, {name}, {id} and any {column}
    #[arg(long, value_name = "TEMPLATE", requires = "save")]
    pub save_as: Option<String>,

    /// Fail a job whose body is larger, once unpacked [default: 64MB; none with --save]
    #[arg(long, value_name = "SIZE")]
    pub max_body: Option<ByteSize>,
}

impl AnswerArgs {
    pub fn judging(&self) -> anyhow::Result<Judging> {
        Ok(Judging {
            expect: self.expect.clone(),
            rules: crate::common::rules(&self.fail_if)?,
            cost: self.cost.clone(),
            keep_headers: self.keep_header.clone(),
            trusts_status: self.trust_status,
        })
    }
}

#[derive(Debug, clap::Args)]
pub struct HaltArgs {
    /// Halt a host once more than this share of its attempts has failed for --halt-after
    #[arg(long, value_name = "SHARE", default_value = "50%", value_parser = parse_share)]
    pub halt_rate: f64,

    /// How long a host may keep failing before it halts
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = parse_duration)]
    pub halt_after: Duration,

    /// Never halt a host: fail its jobs one by one
    #[arg(long)]
    pub keep_going: bool,

    #[command(flatten)]
    pub summary: SummaryArgs,

    #[command(flatten)]
    pub log: LogArgs,

    #[command(flatten)]
    pub metrics: MetricsArgs,
}
