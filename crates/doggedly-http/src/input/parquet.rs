//! A Parquet file, read as JSON Lines.

use std::fs::File;
use std::io::{self, BufRead, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::SignedDuration;
use jiff::civil::{DateTime, Time, datetime};
use parquet::basic::{ConvertedType, LogicalType, TimeUnit, Type as Physical};
use parquet::file::metadata::ParquetMetaDataReader;
use parquet::file::serialized_reader::{ReadOptionsBuilder, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};
use serde::Serialize;

use super::column_types::{self, ColumnTypes};

pub(super) const EPOCH: DateTime = datetime(1970, 1, 1, 0, 0, 0, 0);
const EPOCH_JULIAN_DAY: i64 = 2_440_588;
/// The library reads rows ahead: at most so many, and of about so many bytes.
const AHEAD_ROWS: i64 = 1024;
const AHEAD_BYTES: i64 = 1 << 20;

/// Whether an input that starts so is a Parquet file.
pub fn is_parquet(head: &[u8]) -> bool {
    // A table's first column may be called PAR1, but no control character follows that.
    matches!(head, [b'P', b'A', b'R', b'1', 0..9 | 14..32, ..])
}

/// A file's rows, each as a line of JSON.
pub(super) struct JsonLines {
    rows: RowIter<'static>,
    schema: TypePtr,
    line: Vec<u8>,
    consumed: usize,
}

impl JsonLines {
    /// Parquet is read from its end, so a `source` that is no file goes into one first.
    pub fn open(mut source: impl Read, name: &Path) -> io::Result<Self> {
        let file = if name != "-" && name.is_file() {
            File::open(name)?
        } else {
            let mut copy = tempfile::tempfile()?;
            io::copy(&mut source, &mut copy)?;
            copy
        };
        let metadata = guarded(|| Ok(ParquetMetaDataReader::new().parse_and_finish(&file)?))?;
        let schema = metadata.file_metadata().schema_descr();
        let mut columns = schema.columns().iter();
        if let Some(column) = columns.find(|it| it.converted_type() == ConvertedType::INTERVAL) {
            let name = column.path().string();
            return Err(io::Error::other(format!("`{name}` is an INTERVAL; cast it to a string")));
        }
        let schema = schema.root_schema_ptr();
        let file = guarded(|| {
            let read_as = SchemaDescriptor::new(int96_as_bytes(&schema));
            let options = ReadOptionsBuilder::new().with_parquet_schema(read_as.into());
            Ok(SerializedFileReader::new_with_options(file, options.build())?)
        })?;
        let groups = metadata.row_groups().iter();
        let row_bytes = groups.map(|it| it.total_byte_size() / it.num_rows().max(1));
        let ahead = (AHEAD_BYTES / row_bytes.fold(1, i64::max)).clamp(1, AHEAD_ROWS);
        Ok(Self {
            rows: file.into_iter().with_batch_size(ahead as usize),
            schema,
            line: Vec::new(),
            consumed: 0,
        })
    }

    pub fn column_types(&self) -> ColumnTypes {
        column_types::of_schema(&self.schema)
    }
}

/// The library would cut Spark's timestamps to milliseconds. They are stored as twelve plain bytes.
fn int96_as_bytes(field: &TypePtr) -> TypePtr {
    let mut field = Type::clone(field);
    match &mut field {
        Type::GroupType { fields, .. } => *fields = fields.iter().map(int96_as_bytes).collect(),
        Type::PrimitiveType { physical_type: of @ Physical::INT96, type_length, .. } => {
            (*of, *type_length) = (Physical::FIXED_LEN_BYTE_ARRAY, 12);
        }
        Type::PrimitiveType { .. } => {}
    }
    field.into()
}

/// The library panics on some damage.
fn guarded<T>(read: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let cause = match catch_unwind(AssertUnwindSafe(read)) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error.to_string(),
        Err(_) => "its parts do not fit together".into(),
    };
    Err(io::Error::other(format!("this Parquet file is cut short or damaged ({cause:.200})")))
}

impl BufRead for JsonLines {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.consumed == self.line.len() {
            self.line.clear();
            self.consumed = 0;
            guarded(|| {
                let Some(row) = self.rows.next().transpose()? else { return Ok(()) };
                write_row(&mut self.line, &row, &self.schema)?;
                self.line.write_all(b"\n")
            })?;
        }
        Ok(&self.line[self.consumed..])
    }

    fn consume(&mut self, bytes: usize) {
        self.consumed += bytes;
    }
}

impl Read for JsonLines {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(buffer).inspect(|bytes| self.consume(*bytes))
    }
}

fn write_row(out: &mut Vec<u8>, row: &Row, of: &Type) -> io::Result<()> {
    write_all(out, *b"{}", row.get_column_iter().zip(of.get_fields()), |out, ((name, it), of)| {
        write_json(out, name)?;
        out.push(b':');
        write_field(out, it, of)
    })
}

/// The library's own JSON widens floats, and takes no notice of time zones, nanoseconds or UUIDs.
fn write_field(out: &mut Vec<u8>, field: &Field, of: &Type) -> io::Result<()> {
    match (field, of.get_basic_info().logical_type_ref()) {
        (Field::Group(row), _) => write_row(out, row, of),
        (Field::ListInternal(list), _) => {
            let is_list =
                of.is_group() && of.get_basic_info().converted_type() == ConvertedType::LIST;
            let repeated = if is_list { &of.get_fields()[0] } else { of };
            match list.elements() {
                // The library reads a list in the older, two-level form as a list within a list.
                [inner] if is_list && is_element(repeated) => write_field(out, inner, repeated),
                items => write_all(out, *b"[]", items, |out, item| {
                    write_field(out, item, if is_list { &repeated.get_fields()[0] } else { of })
                }),
            }
        }
        (Field::MapInternal(map), _) => write_all(out, *b"{}", map.entries(), |out, (key, it)| {
            let (pair, mut name) = (of.get_fields()[0].get_fields(), Vec::new());
            write_field(&mut name, key, &pair[0])?;
            match name.starts_with(b"\"") {
                true => out.append(&mut name),
                false => write_json(out, String::from_utf8_lossy(&name))?,
            }
            out.push(b':');
            write_field(out, it, &pair[1])
        }),
        (Field::Str(text), _) => write_json(out, text),
        (Field::Bytes(bytes), Some(LogicalType::Uuid)) => {
            let parts = [0..4, 4..6, 6..8, 8..10, 10..16].map(|it| hex::encode(&bytes.data()[it]));
            write_json(out, parts.join("-"))
        }
        (Field::Bytes(bytes), _) if of.get_physical_type() == Physical::INT96 => {
            let (nanos, day) = bytes.data().split_at(8);
            let nanos = i64::from_le_bytes(nanos.try_into().map_err(io::Error::other)?);
            let day = i32::from_le_bytes(day.try_into().map_err(io::Error::other)?);
            let days = SignedDuration::from_hours(24 * (i64::from(day) - EPOCH_JULIAN_DAY));
            write_timestamp(out, days + SignedDuration::from_nanos(nanos), true)
        }
        (Field::Bytes(bytes), _) => write_json(out, BASE64_STANDARD.encode(bytes.data())),
        (Field::Float16(number), _) => write_json(out, number.to_f32()),
        (Field::Float(number), _) => write_json(out, number),
        (Field::Double(number), _) => write_json(out, number),
        (Field::Decimal(_), _) => out.write_all(field.to_string().trim_end_matches('.').as_bytes()),
        (Field::Date(_), _) => write!(out, "\"{field}\""),
        (&Field::TimeMillis(count), _) => {
            write_time(out, SignedDuration::from_millis(count.into()))
        }
        (&Field::TimeMicros(count), _) => write_time(out, SignedDuration::from_micros(count)),
        (&Field::Long(count), Some(LogicalType::Time(time))) => {
            write_time(out, duration(count, &time.unit))
        }
        (
            &(Field::Long(count) | Field::TimestampMillis(count) | Field::TimestampMicros(count)),
            Some(LogicalType::Timestamp(it)),
        ) => write_timestamp(out, duration(count, &it.unit), it.is_adjusted_to_u_t_c),
        (&Field::TimestampMillis(count), _) => {
            write_timestamp(out, SignedDuration::from_millis(count), true)
        }
        (&Field::TimestampMicros(count), _) => {
            write_timestamp(out, SignedDuration::from_micros(count), true)
        }
        // Null, a boolean or an integer.
        _ => write!(out, "{field}"),
    }
}

/// Whether a list's repeated field is its element, by the format's rules of backward compatibility.
fn is_element(repeated: &Type) -> bool {
    repeated.is_primitive()
        || repeated.get_fields().len() > 1
        || repeated.name() == "array"
        || repeated.name().ends_with("_tuple")
}

fn duration(count: i64, unit: &TimeUnit) -> SignedDuration {
    match unit {
        TimeUnit::MILLIS => SignedDuration::from_millis(count),
        TimeUnit::MICROS => SignedDuration::from_micros(count),
        TimeUnit::NANOS => SignedDuration::from_nanos(count),
    }
}

fn write_time(out: &mut Vec<u8>, since_midnight: SignedDuration) -> io::Result<()> {
    write!(out, "\"{}\"", Time::midnight().wrapping_add(since_midnight))
}

fn write_timestamp(out: &mut Vec<u8>, since_epoch: SignedDuration, is_utc: bool) -> io::Result<()> {
    match EPOCH.checked_add(since_epoch) {
        Ok(time) => write!(out, "\"{time}{}\"", if is_utc { "Z" } else { "" }),
        // Databases write their infinities as the largest numbers.
        Err(_) => write_json(out, if since_epoch.is_negative() { "-infinity" } else { "infinity" }),
    }
}

fn write_json(out: &mut Vec<u8>, value: impl Serialize) -> io::Result<()> {
    Ok(serde_json::to_writer(out, &value)?)
}

fn write_all<T>(
    out: &mut Vec<u8>,
    [open, close]: [u8; 2],
    items: impl IntoIterator<Item = T>,
    mut write: impl FnMut(&mut Vec<u8>, T) -> io::Result<()>,
) -> io::Result<()> {
    out.push(open);
    for (index, item) in items.into_iter().enumerate() {
        out.extend((index > 0).then_some(b','));
        write(out, item)?;
    }
    out.write_all(&[close])
}
