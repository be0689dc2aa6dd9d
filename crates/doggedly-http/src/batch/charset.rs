//! Reading a body as text in the encoding that it is declared to have.

use std::borrow::Cow;

use encoding_rs::{DecoderResult, Encoding, UTF_8, WINDOWS_1252};

/// How far into a page its own declaration is looked for.
const HEAD_BYTES: usize = 16 << 10;
/// So much text is made at a time.
const PART_BYTES: usize = 64 << 10;

/// The body in the first encoding that it fits: that of its byte order mark, of its type, of its
/// own markup, or UTF-8. None if it is no text.
pub(super) fn decode<'a>(body: &'a [u8], content_type: &str) -> Option<Cow<'a, str>> {
    let marked = Encoding::for_bom(body).map(|(encoding, _)| encoding);
    let declared = marked.or_else(|| label_after(content_type, "charset"));
    // Servers say Latin-1 of whatever they were told nothing about, and every body fits it.
    let (first, fallback) = match declared {
        Some(encoding) if encoding == WINDOWS_1252 => (None, declared),
        _ => (declared, None),
    };
    let own = std::iter::once_with(|| in_markup(body, content_type)).flatten();
    let mut encodings = first.into_iter().chain(own).chain(fallback).chain([UTF_8]);
    let text = encodings.find_map(|encoding| decode_as(body, encoding));
    text.filter(|text| memchr::memchr(0, text.as_bytes()).is_none())
}

fn decode_as<'a>(mut body: &'a [u8], encoding: &'static Encoding) -> Option<Cow<'a, str>> {
    let stays = encoding == UTF_8 || (encoding.is_ascii_compatible() && body.is_ascii());
    if stays || body.len() <= PART_BYTES {
        return encoding.decode_without_bom_handling_and_without_replacement(body);
    }
    // The library touches every page of the room that it has, and would take thrice the body.
    let mut decoder = encoding.new_decoder_without_bom_handling();
    let (mut text, mut part) =
        (String::with_capacity(2 * body.len()), String::with_capacity(PART_BYTES));
    loop {
        part.clear();
        let (result, read) = decoder.decode_to_string_without_replacement(body, &mut part, true);
        text += &part;
        match result {
            DecoderResult::InputEmpty => return Some(text.into()),
            DecoderResult::OutputFull => body = &body[read..],
            DecoderResult::Malformed(..) => return None,
        }
    }
}

/// The encoding of an XML declaration, or of HTML's `<meta>`.
fn in_markup(body: &[u8], content_type: &str) -> Option<&'static Encoding> {
    let is_xml = body.starts_with(b"<?xml");
    let is_html = content_type.contains("html")
        || (content_type.is_empty() && body.trim_ascii_start().starts_with(b"<"));
    if !is_xml && !is_html {
        return None;
    }
    let head = &body[..body.len().min(HEAD_BYTES)];
    let mut comment_end = 0;
    let found = memchr::memchr_iter(b'<', head).find_map(|start| {
        let rest = head.get(start..).filter(|_| start >= comment_end)?;
        if rest.starts_with(b"<!--") {
            comment_end = start + memchr::memmem::find(rest, b"-->").unwrap_or(rest.len());
        }
        let is = |name: &[u8]| rest.get(..5).is_some_and(|it| it.eq_ignore_ascii_case(name));
        let attribute =
            [(b"<?xml", "encoding"), (b"<meta", "charset")].iter().find(|it| is(it.0))?.1;
        let tag =
            String::from_utf8_lossy(&rest[..memchr::memchr(b'>', rest)?]).to_ascii_lowercase();
        // A description may speak of charsets too.
        label_after(&tag, attribute)
            .filter(|_| !tag.contains("content=") || tag.contains("http-equiv"))
    });
    // Markup that could be read this way is not in UTF-16, whatever it says.
    found.map(Encoding::output_encoding)
}

/// The encoding after `name=`. ASCII says nothing of the bytes that are not.
fn label_after(text: &str, name: &str) -> Option<&'static Encoding> {
    let value = text.split_once(name)?.1.trim_start().strip_prefix('=')?;
    let label = value.split(['"', '\'', ' ', ';', ',', '/']).find(|label| !label.is_empty())?;
    Encoding::for_label_no_replacement(label.as_bytes()).filter(|_| !label.ends_with("ascii"))
}
