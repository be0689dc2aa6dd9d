//! Undoes URL, JSON and HTML escapes while remembering where each byte came from.
//!
//! Encoders disagree on which characters to escape, so a secret has too many spellings to list.
//! Searching the unescaped text covers them all, provided a find can be traced back.

use super::Span;

/// Encoders break base64 into lines of 60, 64 or 76 characters.
pub(super) const SHORTEST_BASE64_LINE: usize = 60;

/// A text with one kind of escape undone.
pub(super) struct Layer {
    pub text: Vec<u8>,
    /// For each byte of `text`, and for its end, the offset in the escaped text.
    offsets: Vec<usize>,
}

impl Layer {
    pub fn source_of(&self, span: Span) -> Span {
        self.offsets[span.start]..self.offsets[span.end]
    }
}

/// Reads the escape that `rest` starts with: its meaning and its length.
type Reader = fn(rest: &[u8]) -> Option<(Unescaped, usize)>;

enum Unescaped {
    Byte(u8),
    Char(char),
}

/// One layer for each kind of escape in `text`. They are undone apart, because a secret may
/// itself contain what looks like another kind.
pub(super) fn layers(text: &[u8]) -> impl Iterator<Item = Layer> {
    const KINDS: [(u8, Reader); 3] = [(b'%', percent), (b'\\', backslash), (b'&', entity)];
    let any = memchr::memchr3(b'%', b'\\', b'&', text).is_some();
    let kinds = if any { &KINDS[..] } else { &[] };
    kinds.iter().filter_map(|&(mark, read)| undo(text, mark, read))
}

fn undo(text: &[u8], mark: u8, read: Reader) -> Option<Layer> {
    memchr::memchr_iter(mark, text).find(|&at| read(&text[at..]).is_some())?;
    let mut plain = Vec::with_capacity(text.len());
    let mut offsets = Vec::with_capacity(text.len() + 1);
    let mut at = 0;
    while let Some(&byte) = text.get(at) {
        let escape = if byte == mark { read(&text[at..]) } else { None };
        let (meaning, length) = escape.unwrap_or((Unescaped::Byte(byte), 1));
        match meaning {
            Unescaped::Byte(byte) => plain.push(byte),
            Unescaped::Char(c) => plain.extend(c.encode_utf8(&mut [0; 4]).bytes()),
        }
        offsets.resize(plain.len(), at);
        at += length;
    }
    offsets.push(text.len());
    Some(Layer { text: plain, offsets })
}

/// `text` without the line breaks that an encoder put into base64, if it has any.
pub(super) fn join_base64_lines(text: &[u8]) -> Option<Layer> {
    memchr::memchr_iter(b'\n', text).find_map(|at| before_wrap(&text[..=at]))?;
    let (mut joined, mut offsets, mut at) = (Vec::new(), Vec::new(), 0);
    for line in text.split_inclusive(|&byte| byte == b'\n') {
        let kept = before_wrap(line).unwrap_or(line);
        joined.extend_from_slice(kept);
        offsets.extend((at..).take(kept.len()));
        at += line.len();
    }
    offsets.push(text.len());
    Some(Layer { text: joined, offsets })
}

/// If `text` ends in a full line of base64 and a line break, what stands before the break.
fn before_wrap(text: &[u8]) -> Option<&[u8]> {
    let text = text.strip_suffix(b"\r\n").or(text.strip_suffix(b"\n"))?;
    let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/-_".contains(byte);
    text.last_chunk::<SHORTEST_BASE64_LINE>()?.iter().all(is_base64).then_some(text)
}

fn number(digits: &[u8], radix: u32) -> Option<u32> {
    digits.first().filter(|digit| digit.is_ascii_hexdigit())?;
    u32::from_str_radix(str::from_utf8(digits).ok()?, radix).ok()
}

fn percent(rest: &[u8]) -> Option<(Unescaped, usize)> {
    Some((Unescaped::Byte(number(rest.get(1..3)?, 16)? as u8), 3))
}

fn backslash(rest: &[u8]) -> Option<(Unescaped, usize)> {
    let byte = match *rest.get(1)? {
        b'u' => {
            let unit = |at: usize| {
                let digits = rest.get(at..at + 6)?.strip_prefix(b"\\u")?;
                Some(number(digits, 16)? as u16)
            };
            let units = [unit(0)?, unit(6).unwrap_or(0)];
            let c = char::decode_utf16(units).next()?.ok()?;
            return Some((Unescaped::Char(c), 6 * c.len_utf16()));
        }
        b'b' => 8,
        b'f' => 12,
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        byte @ (b'"' | b'\'' | b'/' | b'\\') => byte,
        _ => return None,
    };
    Some((Unescaped::Byte(byte), 2))
}

fn entity(rest: &[u8]) -> Option<(Unescaped, usize)> {
    let end = rest.iter().take(10).position(|&byte| byte == b';')?;
    let c = match &rest[1..end] {
        b"amp" => '&',
        b"lt" => '<',
        b"gt" => '>',
        b"quot" => '"',
        b"apos" => '\'',
        [b'#', b'x' | b'X', digits @ ..] => char::from_u32(number(digits, 16)?)?,
        [b'#', digits @ ..] => char::from_u32(number(digits, 10)?)?,
        _ => return None,
    };
    Some((Unescaped::Char(c), end + 1))
}
