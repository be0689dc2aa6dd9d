//! A file of proxies: one a line, or a table as spreadsheets save it.

use std::collections::HashSet;
use std::path::Path;

use super::address::{self, AddressError, Exit, Proxy, Scheme};
use super::fields::{Field, Parts};
use super::file_error::FileError;
use crate::client::text;

const DELIMITERS: [u8; 4] = [b'\t', b';', b',', b'|'];

/// How many lines of titles and notes may stand above a table's header.
const MAX_TITLE_LINES: usize = 20;

/// Reads a list of proxies, without its duplicates. An empty list is no error here.
pub fn read_list(path: &Path) -> Result<Vec<Exit>, FileError> {
    let text = text::read_to_string(path, None).map_err(|error| FileError::io(path, &error))?;
    parse_list(&text).map_err(|(line, cause)| FileError::new(path, Some(line), cause))
}

/// Reads the text of a list of proxies. An error comes with its line, counted from 1.
pub fn parse_list(text: &str) -> Result<Vec<Exit>, (usize, AddressError)> {
    let lines = (1..)
        .zip(text.lines().flat_map(|line| line.split('\r')))
        .filter(|(_, line)| !is_blank(line));
    let header = lines
        .clone()
        .take(MAX_TITLE_LINES)
        .take_while(|(_, line)| !is_entry(line))
        .filter_map(|(number, line)| Some((number, Table::with_header(line)?)))
        .last();
    let (skipped, table) = header.map_or((0, None), |(number, table)| (number, Some(table)));
    let mut seen = HashSet::new();
    let mut exits = Vec::new();
    for (number, line) in lines.filter(|(number, _)| *number > skipped) {
        let exit = table
            .as_ref()
            .map_or_else(|| read_line(line), |table| table.read(line))
            .map_err(|cause| (number, cause))?;
        if seen.insert(exit.proxy.clone()) {
            exits.push(exit);
        }
    }
    Ok(exits)
}

/// Whether a line with a proxy's URL can be added to this list, which a table's columns may forbid.
pub(super) fn takes_urls(text: &str) -> bool {
    parse_list(&format!("{text}\nhttp://proxy.example:80")).is_ok()
}

fn is_blank(line: &str) -> bool {
    let padding = |c: char| c.is_whitespace() || matches!(c, ',' | ';' | '"' | '\u{1a}');
    matches!(line.trim_start_matches(padding).chars().next(), None | Some('#'))
}

/// Whether the line is a proxy, as opposed to a title that merely holds a colon and a number.
fn is_entry(line: &str) -> bool {
    read_line(line).is_ok_and(|exit| exit.proxy.host.contains(['.', ':']))
}

/// A line of a list that has no header.
fn read_line(line: &str) -> Result<Exit, AddressError> {
    let line = line.split(" #").next().unwrap_or(line).trim();
    let whole = line.parse::<Proxy>().map(Exit::from);
    match whole {
        // A spreadsheet's empty cell, or the end of a password?
        Ok(_) if line.ends_with([',', ';']) => Err(AddressError::Ambiguous),
        Ok(exit) if !line.starts_with('"') => Ok(exit),
        _ => DELIMITERS
            .into_iter()
            .chain([b' '])
            .filter(|delimiter| line.as_bytes().contains(delimiter))
            .chain([b'\t'])
            .find_map(|delimiter| read_cells(line, delimiter))
            .ok_or_else(|| whole.err().unwrap_or(AddressError::Layout)),
    }
}

/// Cells without a header: a whole proxy, or host and port, or those and user and password.
fn read_cells(line: &str, delimiter: u8) -> Option<Exit> {
    let mut cells = cells(line, delimiter);
    cells.retain(|cell| !cell.is_empty());
    if !matches!(cells.len(), 1 | 2 | 4) {
        return None;
    }
    let mut parts = Parts::default();
    for (field, cell) in Field::ALL.into_iter().zip(&cells) {
        parts.set(field, cell);
    }
    let exit = parts.exit(Scheme::Http).ok()?;
    // In "host:port,extra" the second cell is no port, and must not vanish unread.
    let all_read = cells.len() == 1 || address::port(&cells[1]) == Ok(exit.proxy.port);
    all_read.then_some(exit)
}

fn cells(line: &str, delimiter: u8) -> Vec<String> {
    // Setting up a CSV reader costs far more than a line does, and only quotes need one.
    if !line.contains('"') {
        return line.split(char::from(delimiter)).map(|cell| cell.trim().to_owned()).collect();
    }
    csv::ReaderBuilder::new()
        .has_headers(false)
        .delimiter(delimiter)
        .from_reader(line.as_bytes())
        .records()
        .flatten()
        .flat_map(|record| record.iter().map(|cell| cell.trim().to_owned()).collect::<Vec<_>>())
        .collect()
}

struct Table {
    delimiter: u8,
    width: usize,
    columns: Vec<(Field, usize)>,
}

impl Table {
    fn with_header(line: &str) -> Option<Self> {
        let with = |delimiter| {
            let names = cells(line, delimiter);
            let column = |field| {
                Some((field, names.iter().position(|name| Field::named(name) == Some(field))?))
            };
            let columns = Field::ALL.into_iter().filter_map(column).collect();
            Self { delimiter, width: names.len(), columns }
        };
        DELIMITERS
            .into_iter()
            .map(with)
            .filter(|table| table.columns.iter().any(|(field, _)| *field == Field::Host))
            // Of equals the first wins, so a single column is split at tabs, which no password has.
            .min_by_key(|table| std::cmp::Reverse(table.columns.len()))
    }

    fn read(&self, line: &str) -> Result<Exit, AddressError> {
        let cells = cells(line, self.delimiter);
        if cells.iter().skip(self.width).any(|cell| !cell.is_empty()) {
            return Err(AddressError::Cells);
        }
        let mut parts = Parts::default();
        for &(field, column) in &self.columns {
            parts.set(field, cells.get(column).map_or("", String::as_str));
        }
        parts.exit(Scheme::Http)
    }
}
