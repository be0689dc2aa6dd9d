//! Tables, charts and pages, for `report` and `simulate`.

pub mod chart;
pub mod html;
pub mod table;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;

/// Parses the file of `--html` or `--svg`.
pub fn file(text: &str) -> Result<PathBuf, &'static str> {
    if text == "-" { Err("stdout has the text; name a file") } else { Ok(text.into()) }
}

pub fn save(path: &Path, content: &str) -> anyhow::Result<()> {
    fs::write(path, content).with_context(|| format!("cannot write {}", path.display()))
}
