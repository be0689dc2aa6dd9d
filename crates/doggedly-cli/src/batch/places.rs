//! Where a batch reads, writes its results and keeps its state.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use doggedly_queue::Location;

use super::Args;
use crate::common::state::{locate, state_beside};
use crate::common::words::quoted;

const DEFAULT_NAME: &str = "batch";

/// Where the results go.
pub enum Results {
    File(PathBuf),
    Stdout,
    /// A pipe or a device, which cannot be read back.
    Stream(PathBuf),
}

pub struct Places {
    pub results: Results,
    pub state: Location,
    pub name: String,
}

impl Places {
    pub fn of(args: &Args) -> anyhow::Result<Self> {
        if args.input.is_dir() {
            bail!("{} is a directory; name a file of jobs", args.input.display());
        }
        let named_input = is_named_file(&args.input);
        let results = match &args.output {
            Some(path) if path == "-" || path == "/dev/stdout" => Results::Stdout,
            Some(path) if path.is_dir() => {
                bail!("-o: {} is a directory; name a file, or use --save", path.display())
            }
            Some(path) if is_stream(path) => Results::Stream(path.clone()),
            Some(path) => Results::File(path.clone()),
            None if named_input => Results::File(args.input.with_extension("results.jsonl")),
            None => Results::Stdout,
        };
        let state = match (&args.state, &results) {
            (Some(state), _) => locate(state)?,
            (None, Results::File(path)) => Location::File(state_beside(path)),
            (None, _) => Location::Temporary,
        };
        // A database serves many inputs, which must not be taken for versions of one.
        let stem = args
            .input
            .file_stem()
            .filter(|_| named_input && matches!(state, Location::Postgres(_)));
        let name = args.name.clone().or(stem.map(|stem| stem.to_string_lossy().into_owned()));
        let places = Self { results, state, name: name.unwrap_or_else(|| DEFAULT_NAME.to_owned()) };
        places.refuse_overlap(args)?;
        Ok(places)
    }

    pub fn state_file(&self) -> Option<&PathBuf> {
        if let Location::File(path) = &self.state { Some(path) } else { None }
    }

    /// One file in two roles would be overwritten by one of them.
    fn refuse_overlap(&self, args: &Args) -> anyhow::Result<()> {
        let roles = [
            ("the input", Some(&args.input)),
            (
                "the results",
                if let Results::File(path) = &self.results { Some(path) } else { None },
            ),
            ("the state", self.state_file()),
            ("--proxies", args.requests.proxies.as_ref()),
            ("--log", args.halts.log.log.as_ref()),
            ("--summary", args.halts.summary.summary.as_ref()),
        ];
        let files = roles.into_iter().filter_map(|(role, path)| Some((role, path?)));
        let files: Vec<_> = files.filter(|(_, path)| is_named_file(path)).collect();
        for (index, (role, path)) in files.iter().enumerate() {
            if let Some((earlier, _)) =
                files[..index].iter().find(|(_, other)| same_file(path, other))
            {
                bail!("{} is both {earlier} and {role}; give each its own file", path.display());
            }
        }
        Ok(())
    }

    /// The flags with which `failed` and `export` find this batch, if it is kept.
    pub fn flags(&self) -> Option<String> {
        let state = match &self.state {
            Location::File(path) => quoted(&path.to_string_lossy()),
            Location::Postgres(_) => "URL".to_owned(),
            Location::Temporary => return None,
        };
        Some(match self.name.as_str() {
            DEFAULT_NAME => format!("--state {state}"),
            name => format!("--state {state} --name {}", quoted(name)),
        })
    }
}

/// The input's name in messages.
pub fn input_name(input: &Path) -> String {
    if input == "-" { "stdin".to_owned() } else { input.display().to_string() }
}

pub fn open_input(input: &Path) -> anyhow::Result<Box<dyn Read>> {
    if input == "-" {
        if io::stdin().is_terminal() {
            crate::common::progress::say("reading jobs from the terminal; end them with Ctrl-D");
        }
        return Ok(Box::new(io::stdin()));
    }
    if input.to_string_lossy().contains("://") && !input.exists() {
        bail!(
            "INPUT is a file of URLs, not a URL; for one URL use `doggedly get`, or pipe it into `doggedly batch -`"
        );
    }
    Ok(Box::new(File::open(input).with_context(|| format!("cannot read {}", input.display()))?))
}

pub fn is_named_file(path: &Path) -> bool {
    path != "-" && !is_stream(path)
}

fn is_stream(path: &Path) -> bool {
    let descriptor = path.starts_with("/dev/fd")
        || ["/dev/stdin", "/dev/stdout", "/dev/stderr"].iter().any(|name| path == *name);
    descriptor || fs::metadata(path).is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

fn same_file(left: &Path, right: &Path) -> bool {
    match (fs::metadata(left), fs::metadata(right)) {
        (Ok(left), Ok(right)) => (left.dev(), left.ino()) == (right.dev(), right.ino()),
        _ => std::path::absolute(left).ok() == std::path::absolute(right).ok(),
    }
}
