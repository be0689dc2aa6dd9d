//! CSV and its relatives: finding the header and the separator, then reading rows.

use std::cmp::Reverse;
use std::io::{self, Chain, Read, Take};

use csv::ByteRecord;

use super::lines::{self, MAX_LINE_BYTES};
use super::quotes::Quotes;
use super::{InputError, Invalid, json, refuse, row};

const SEPARATORS: [u8; 4] = *b",;\t|";

/// How many rows may stand above the header.
const MAX_TITLE_ROWS: usize = 30;

/// A row put after the input. A quote that is never closed swallows it, as it would every row
/// after the quote, which the CSV library does not count as an error.
const END_ROW: &[u8] = b"\n\0\n";

fn csv_reader<R: Read>(source: R, separator: u8) -> csv::Reader<Quotes<R>> {
    csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(separator)
        .from_reader(Quotes::new(source, separator))
}

/// Where a table's header is.
pub(super) struct Header {
    separator: u8,
    carriage_returns: bool,
    rows_above: usize,
    names: Vec<String>,
}

impl Header {
    /// The first of the widest rows in `head` that has all these columns. With no column to go by,
    /// it is the first row.
    pub fn find(head: &[u8], columns: &[&str]) -> Result<Self, Invalid> {
        let carriage_returns =
            memchr::memchr2(b'\r', b'\n', head).is_some_and(|end| head[end] == b'\r');
        let candidates = SEPARATORS.into_iter().flat_map(|separator| {
            let rows = csv_reader(head, separator).into_byte_records();
            let rows = rows.map_while(Result::ok).take(MAX_TITLE_ROWS + 1);
            rows.enumerate().map(move |(rows_above, row)| Self {
                separator,
                carriage_returns,
                rows_above,
                names: row
                    .iter()
                    .map(|name| lines::trim(&String::from_utf8_lossy(name)).to_owned())
                    .collect(),
            })
        });
        let candidates = candidates.filter(|header| !is_filler(&header.names));
        let Some(mut best) = candidates.min_by_key(|header| {
            let missing = columns.iter().filter(|column| !header.has(column)).count();
            // Without the columns, a wider row further down is only a row with commas in it.
            let width = match columns.len() {
                0 => 0,
                all if missing == all => header.width().min(2),
                _ => header.width(),
            };
            (missing, Reverse(width), header.rows_above, Reverse(header.width()))
        }) else {
            refuse!("there is no header line");
        };
        if columns.is_empty() {
            // If this is a title padded with separators, the rows below must not fit under it.
            best.names.truncate(best.width());
        }
        match columns.iter().find(|column| !best.has(column)) {
            Some(column) => Err(row::no_such_column(column, best.names.iter().map(String::as_str))),
            None => Ok(best),
        }
    }

    fn has(&self, column: &str) -> bool {
        self.names.iter().any(|name| row::same_name(name, column))
    }

    /// How many columns there are up to the last with a name. An index before it often has none.
    pub fn width(&self) -> usize {
        self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1)
    }
}

/// Whether a row is empty, whatever its separator, or only tells Excel what that is.
fn is_filler(cells: &[impl AsRef<[u8]>]) -> bool {
    let is_blank = |cell: &[u8]| cell.iter().all(|byte| SEPARATORS.contains(byte) || *byte == b' ');
    cells.iter().all(|cell| is_blank(cell.as_ref().strip_prefix(b"sep=").unwrap_or(cell.as_ref())))
}

/// The input and then [`END_ROW`], handed out up to one row's limit at a time.
type Bounded<R> = Take<Chain<R, &'static [u8]>>;

pub(super) struct Table<R> {
    reader: csv::Reader<Quotes<Bounded<R>>>,
    record: ByteRecord,
    transcoded: bool,
    carriage_returns: bool,
    names: Vec<String>,
    /// Each column's name as the start of a JSON member.
    keys: Vec<String>,
    /// The fewest cells that a row may have. Some programs leave out empty cells at the end.
    fewest_cells: usize,
    line: u64,
    /// The line of the latest row, if that looks like a spreadsheet's totals.
    totals: Option<u64>,
    /// The header's line, if there is text above it.
    pub header_below_title: Option<u64>,
}

impl<R: Read> Table<R> {
    /// Reads `source` up to its first row. `columns` are those that every row needs.
    pub fn open(
        source: R,
        header: Header,
        columns: &[&str],
        transcoded: bool,
    ) -> Result<Self, InputError> {
        let mut fewest_cells = header.width().min(2);
        for column in columns {
            let index = row::position(header.names.iter().map(String::as_str), column)?;
            fewest_cells = fewest_cells.max(index.map_or(0, |index| index + 1));
        }
        let mut table = Self {
            reader: csv_reader(source.chain(END_ROW).take(0), header.separator),
            record: ByteRecord::new(),
            transcoded,
            carriage_returns: header.carriage_returns,
            keys: header.names.iter().map(|name| json::quoted(name) + ":").collect(),
            names: header.names,
            fewest_cells,
            line: 0,
            totals: None,
            header_below_title: None,
        };
        let mut titled = false;
        for _ in 0..header.rows_above {
            table.advance()?;
            table.has_stray_quote();
            titled |= !is_filler(&table.record.iter().collect::<Vec<_>>());
        }
        table.advance()?;
        table.refuse_stray_quote()?;
        table.header_below_title = titled.then_some(table.line);
        for name in &table.record {
            lines::as_text(name, transcoded).map_err(|cause| cause.at(table.line))?;
        }
        Ok(table)
    }

    /// Reads the next record, and says whether there was one.
    fn advance(&mut self) -> Result<bool, InputError> {
        // Beyond the longest row, the library needs room to fill its buffer.
        self.reader.get_mut().source.set_limit(MAX_LINE_BYTES as u64 + (64 << 10));
        let more = self.reader.read_byte_record(&mut self.record).map_err(io::Error::from)?;
        let cells = self.record.as_slice();
        if !more || cells == b"\0" {
            return Ok(false);
        }
        self.line = self.first_line();
        if cells.len() > MAX_LINE_BYTES || self.reader.get_ref().source.limit() == 0 {
            return Err(lines::too_long().at(self.line));
        }
        if cells.ends_with(END_ROW) {
            return Err(Invalid::new(
                "a quote is never closed; close it, or double it if it is part of the text",
            )
            .at(self.line));
        }
        Ok(true)
    }

    /// Whether text follows a closing quote in the record just read. It answers once.
    fn has_stray_quote(&mut self) -> bool {
        let end = self.reader.position().byte();
        self.reader.get_mut().stray_before(end)
    }

    fn refuse_stray_quote(&mut self) -> Result<(), InputError> {
        if self.has_stray_quote() {
            return Err(Invalid::new(
                "a cell starts with a quote but goes on after the closing one; put the whole cell in quotes and double those inside it, or export the file as CSV with quoting",
            )
            .at(self.line));
        }
        Ok(())
    }

    /// The line on which the record just read begins.
    ///
    /// The library's own answer is where it began to look: before blank lines, and before the
    /// second half of a CRLF. So count back from the record's end, which is past its line feed
    /// unless a carriage return ended it.
    fn first_line(&self) -> u64 {
        let inside = memchr::memchr_iter(b'\n', self.record.as_slice()).count() as u64;
        let past_end =
            u64::from(!self.carriage_returns && !self.record.as_slice().ends_with(END_ROW));
        (self.reader.position().line().saturating_sub(inside + past_end)).max(self.line + 1)
    }

    /// Appends the next row to `stored` as a JSON object, and returns its line.
    pub fn next(&mut self, stored: &mut Vec<u8>) -> Result<Option<u64>, InputError> {
        while self.advance()? {
            self.refuse_stray_quote()?;
            if self.write(stored).map_err(|cause| cause.at(self.line))? {
                let label = String::from_utf8_lossy(&self.record[0]);
                let is_totals = ["total", "totals", "sum", "grand total"]
                    .iter()
                    .any(|word| row::same_name(&label, word));
                self.totals = (is_totals && self.names.len() > 1).then_some(self.line);
                return Ok(Some(self.line));
            }
        }
        match self.totals {
            Some(line) => Err(Invalid::new(
                "the last row looks like totals; remove it, or move it up if it is a job",
            )
            .at(line)),
            None => Ok(None),
        }
    }

    /// Appends the record, unless it is empty or the header again, as in files joined together.
    fn write(&self, stored: &mut Vec<u8>) -> Result<bool, Invalid> {
        let cells =
            self.record.iter().map(|cell| lines::as_text(cell, self.transcoded).map(lines::trim));
        let cells = cells.collect::<Result<Vec<_>, _>>()?;
        let Some(last_filled) = cells.iter().rposition(|cell| !cell.is_empty()) else {
            return Ok(false);
        };
        if last_filled > 0
            && cells
                .get(..last_filled.max(self.names.len() - 1) + 1)
                .is_some_and(|cells| cells == self.names)
        {
            return Ok(false);
        }
        let (found, expected) = (cells.len(), self.names.len());
        if last_filled >= expected {
            refuse!(
                "{found} cells, but the header has {expected}; put quotes around a value that holds the separator, or remove any title above the header"
            );
        }
        if found < self.fewest_cells {
            refuse!("only {found} of the header's {expected} cells; complete the row or remove it");
        }
        let mut lead = b'{';
        for (index, key) in self.keys.iter().enumerate() {
            if !self.names[index].is_empty() {
                stored.push(std::mem::replace(&mut lead, b','));
                stored.extend_from_slice(key.as_bytes());
                serde_json::to_writer(&mut *stored, cells.get(index).unwrap_or(&""))
                    .map_err(Invalid::new)?;
            }
        }
        stored.push(b'}');
        Ok(true)
    }
}
