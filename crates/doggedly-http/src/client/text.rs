//! The one way a text file is opened: as UTF-8, unless a byte order mark or the caller says otherwise.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

pub use encoding_rs::Encoding;
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

/// The largest file that [`read_to_string`] takes.
pub const MAX_FILE_BYTES: u64 = 64 << 20;

/// A source turned into UTF-8. Bytes that were meant to be UTF-8 and are not pass through, so
/// that whoever reads lines can name the line; in other encodings they become U+FFFD.
pub type Decoded<R> = BufReader<DecodeReaderBytes<R, Vec<u8>>>;

/// The encoding with this name, such as `gbk`, `shift_jis` or `windows-1252`.
pub fn encoding(name: &str) -> Result<&'static Encoding, String> {
    Encoding::for_label_no_replacement(name.as_bytes()).ok_or_else(|| {
        "not a known encoding; try utf-8, utf-16le, windows-1252, gbk or shift_jis".to_owned()
    })
}

/// Reads `source` as text, without its byte order mark.
pub fn decode<R: Read>(source: R, encoding: Option<&'static Encoding>) -> Decoded<R> {
    let decoder = DecodeReaderBytesBuilder::new()
        .encoding(encoding.filter(|&encoding| encoding != encoding_rs::UTF_8))
        .bom_override(true)
        .strip_bom(true)
        .utf8_passthru(true)
        .build(source);
    BufReader::with_capacity(64 << 10, decoder)
}

/// Opens a file to read it as text.
pub fn open(path: &Path, encoding: Option<&'static Encoding>) -> io::Result<Decoded<File>> {
    Ok(decode(File::open(path)?, encoding))
}

/// Reads a whole file as text. The error says what is wrong; the caller adds the file's name.
pub fn read_to_string(path: &Path, encoding: Option<&'static Encoding>) -> io::Result<String> {
    let invalid = |message: String| io::Error::new(io::ErrorKind::InvalidData, message);
    let mut bytes = Vec::new();
    open(path, encoding)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        let limit = MAX_FILE_BYTES >> 20;
        return Err(invalid(format!("larger than the limit of {limit} MiB")));
    }
    let first_bad = match str::from_utf8(&bytes) {
        Ok(text) => text.find('\0'),
        Err(error) => Some(error.valid_up_to()),
    };
    if let Some(offset) = first_bad {
        let line = bytes[..offset].split(|&byte| byte == b'\n').count();
        return Err(invalid(format!("line {line} is not UTF-8 text; save the file as UTF-8")));
    }
    String::from_utf8(bytes).map_err(io::Error::other)
}
