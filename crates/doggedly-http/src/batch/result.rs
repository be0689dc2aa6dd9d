//! A done job's line in the results.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::LazyLock;

use doggedly_queue::Cost;
use fearless_simd::{Level, dispatch};
use http::{HeaderMap, HeaderValue};
use memchr::memmem::Finder;
use serde::Serialize;

use super::charset;
use super::embedding::{self, Form, capacity_for, embed};
use super::masks::Masking;
use crate::input::{Members, is_json, quoted};
use crate::jq::{Body, Subject};

/// How every line begins.
pub(super) const LINE_START: &[u8] = b"{\"id\":";

/// So much of a body shows whether it may be text.
pub(super) const TELLING_BYTES: u64 = 256 << 10;

/// A body, in the most useful form that loses nothing of it.
pub(super) enum Content<'a> {
    Json(Cow<'a, str>),
    Text(Cow<'a, str>),
    Binary(Cow<'a, [u8]>),
    /// Its path and its length.
    File(String, u64),
    /// The length of one that is being saved, and is too large or no text.
    Unread(u64),
}

impl<'a> Content<'a> {
    /// A bare number or string is taken for JSON only if the server or the user says that it is.
    pub fn of(body: &'a [u8], content_type: Option<&HeaderValue>, expects_json: bool) -> Self {
        let content_type = content_type.and_then(|value| value.to_str().ok()).unwrap_or_default();
        let content_type = match content_type.bytes().any(|byte| byte.is_ascii_uppercase()) {
            true => &content_type.to_ascii_lowercase(),
            false => content_type,
        };
        let Some(text) = charset::decode(body, content_type) else {
            return Self::Binary(body.into());
        };
        let json = bare(&text);
        let meant = expects_json || json.starts_with(['{', '[']) || content_type.contains("json");
        if meant && is_json(json) {
            Self::Json(text)
        } else if is_riddled_with_controls(&text) {
            Self::Binary(body.into())
        } else {
            Self::Text(text)
        }
    }

    /// The body without the credentials that it echoes, if it has any.
    fn without(&self, masking: &Masking) -> Option<Content<'static>> {
        match self {
            // A mask in the place of a number is no JSON.
            Self::Json(text) => masking.text(text).map(|text| match is_json(bare(&text)) {
                true => Content::Json(text.into()),
                false => Content::Text(text.into()),
            }),
            Self::Text(text) => masking.text(text).map(|text| Content::Text(text.into())),
            Self::Binary(bytes) => masking.bytes(bytes).map(|bytes| Content::Binary(bytes.into())),
            Self::File(..) | Self::Unread(_) => None,
        }
    }

    /// Whether a body that starts with these bytes is no text, however it goes on.
    pub fn starts_as_binary(start: &[u8], content_type: Option<&HeaderValue>) -> bool {
        // They may end within a character.
        let mut cuts = (0..4).map(|cut| &start[..start.len().saturating_sub(cut)]);
        cuts.all(|start| matches!(Content::of(start, content_type, false), Content::Binary(_)))
    }

    /// Its JSON or its text.
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Json(text) | Self::Text(text) => Some(bare(text)),
            _ => None,
        }
    }

    /// As expressions see it, if it is JSON or text.
    pub fn readable(&self) -> Option<Body<'_>> {
        match self {
            Self::Json(text) => Some(Body::Json(bare(text))),
            Self::Text(text) => Some(Body::Text(text)),
            _ => None,
        }
    }

    /// The same as a line's member, with a comma in front.
    pub fn member(&self) -> String {
        self.readable()
            .map_or_else(String::new, |it| [",\"", it.name(), "\":", &it.json()].concat())
    }

    pub fn json(&self) -> Option<&str> {
        match self {
            Self::Json(text) => Some(bare(text)),
            _ => None,
        }
    }
}

/// The line for expressions to look at, of a response that is no job's. A body may be `None`.
pub fn response_line(
    url: &str,
    status: u16,
    content_type: Option<&HeaderValue>,
    body: Option<&[u8]>,
) -> Vec<u8> {
    let body = body.map(|body| Content::of(body, content_type, false).member()).unwrap_or_default();
    format!("{{\"url\":{},\"status\":{status}{body}}}", quoted(url)).into_bytes()
}

fn bare(json: &str) -> &str {
    json.trim_start_matches('\u{feff}').trim_ascii()
}

/// Such a body is no text, and JSON would spell each of them in six bytes.
pub fn is_riddled_with_controls(text: &str) -> bool {
    let is_control = |byte: u8| (byte < b' ') & (byte != b'\t') & (byte != b'\n') & (byte != b'\r');
    // Sums of single bytes, with no branch, are made many at a time.
    let count = |chunk: &[u8]| chunk.iter().map(|byte| u8::from(is_control(*byte))).sum::<u8>();
    let (chunks, rest) = text.as_bytes().as_chunks::<128>();
    let controls: usize = dispatch!(Level::new(), _simd => {
        let mut sum = usize::from(count(rest));
        for chunk in chunks {
            sum += usize::from(count(chunk));
        }
        sum
    });
    controls > text.len() / 4
}

/// What a line says before the row and the body.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Facts<'a> {
    pub id: &'a str,
    pub line: u64,
    pub url: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub final_url: Option<&'a str>,
    pub status: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upload: Option<&'a str>,
    pub attempts: u32,
    pub elapsed_ms: u64,
    /// Sending it again would repeat its effect.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub write: bool,
}

/// How many results differ from what came, in each way.
#[derive(Clone, Copy, Debug, Default)]
pub struct Altered {
    /// A credential became `***`.
    pub masked: u64,
    /// A command's output was cut.
    pub truncated: u64,
}

impl Altered {
    /// With one more result, of a request or of a command. Both say it right after their time.
    #[must_use]
    pub fn with(self, line: &[u8]) -> Self {
        static TIME: LazyLock<Finder> = LazyLock::new(|| Finder::new(b",\"elapsed_ms\":"));
        let after = TIME.find(line).map_or(&[][..], |at| &line[at + 1..]);
        // A body may have no comma to end the search.
        let members = after[..after.len().min(100)].split(|byte| *byte == b',').skip(1);
        let flags = members.map_while(|member| match member {
            b"\"write\":true" => Some((0, 0)),
            b"\"masked\":true" => Some((1, 0)),
            b"\"truncated\":true" => Some((0, 1)),
            _ => None,
        });
        flags.fold(self, |sum, (masked, truncated)| Self {
            masked: sum.masked + masked,
            truncated: sum.truncated + truncated,
        })
    }
}

/// A line before its body is put in, without known credentials. Each method takes the content that
/// it was made for.
pub(super) struct Draft {
    /// An object of all else.
    head: Vec<u8>,
    /// What takes the content's place, if that has a credential.
    masked: Option<Content<'static>>,
}

impl Draft {
    pub fn new(
        facts: Facts,
        headers: Vec<(&str, String)>,
        content: &Content,
        masking: &Masking,
    ) -> Self {
        let headers: BTreeMap<_, _> =
            headers.into_iter().map(|(name, value)| (name, masking.header(value))).collect();
        let (url, final_url) =
            (masking.url(facts.url), facts.final_url.map(|it| masking.final_url(it)));
        let facts = &Facts { url: &url, final_url: final_url.as_deref(), ..facts };
        let (row, masked) = (masking.row(), content.without(masking));
        let body_length = content.text().map_or(0, |text| embedding::room_in_head(text.len()));
        let row_length = row.as_deref().map_or(0, str::len);
        let mut head = Vec::with_capacity(256 + facts.url.len() + row_length + body_length);
        write(&mut head, facts);
        head.pop();
        if masking.masked.get() {
            head.extend_from_slice(b",\"masked\":true");
        }
        if !headers.is_empty() {
            head.extend_from_slice(b",\"headers\":");
            write(&mut head, &headers);
        }
        if let Some(row) = row {
            head.extend_from_slice(b",\"row\":");
            head.extend_from_slice(row.as_bytes());
        }
        if let Content::File(_, bytes) | Content::Unread(bytes) = content {
            head.extend_from_slice(b",\"bytes\":");
            write(&mut head, bytes);
        }
        if let Content::File(path, _) = content {
            head.extend_from_slice(b",\"file\":");
            write(&mut head, path);
        }
        head.push(b'}');
        Self { head, masked }
    }

    /// The line to be, for expressions.
    pub fn subject<'s>(&'s self, content: &'s Content, headers: &'s HeaderMap) -> Subject<'s> {
        let body = match self.masked.as_ref().unwrap_or(content) {
            Content::Binary(bytes) => Some(Body::Binary(bytes)),
            content => content.readable(),
        };
        Subject::new(&self.head, Some(headers)).with_body(body)
    }

    /// The line, with a copy of the body.
    pub fn line(&self, content: &Content, cost: Option<Cost>) -> Vec<u8> {
        let content = self.masked.as_ref().unwrap_or(content);
        let bytes = match content {
            Content::Json(text) | Content::Text(text) => text.as_bytes(),
            Content::Binary(bytes) => bytes,
            Content::File(..) | Content::Unread(_) => &[],
        };
        let mut copy = Vec::with_capacity(capacity_for(bytes.len()));
        copy.extend_from_slice(bytes);
        finish(self.head.clone(), content.layout(), copy, cost)
    }

    /// What makes the line in the memory of the body, once it is given that.
    pub fn into_line(
        self,
        content: Content,
        cost: Option<Cost>,
    ) -> impl FnOnce(Vec<u8>) -> Vec<u8> + use<> {
        let content = self.masked.unwrap_or(content);
        let (head, layout) = (self.head, content.layout());
        let own = match content {
            Content::Json(Cow::Owned(text)) | Content::Text(Cow::Owned(text)) => Some(text.into()),
            Content::Binary(Cow::Owned(bytes)) => Some(bytes),
            _ => None,
        };
        move |borrowed| finish(head, layout, own.unwrap_or(borrowed), cost)
    }
}

/// A body's name in its line, its form there, and the part of it that counts.
type Layout = (&'static str, Form, Range<usize>);

impl Content<'_> {
    fn layout(&self) -> Option<Layout> {
        Some(match self {
            Self::Json(text) => {
                let (json, end) = (bare(text), text.trim_ascii_end().len());
                (Body::Json(json).name(), Form::Json, end - json.len()..end)
            }
            Self::Text(text) => (Body::Text(text).name(), Form::Text, 0..text.len()),
            Self::Binary(bytes) => (Body::Binary(bytes).name(), Form::Base64, 0..bytes.len()),
            Self::File(..) | Self::Unread(_) => return None,
        })
    }
}

fn finish(mut line: Vec<u8>, layout: Option<Layout>, body: Vec<u8>, cost: Option<Cost>) -> Vec<u8> {
    if let Some((name, form, range)) = layout {
        line.pop();
        [",\"", name, "\":"].iter().for_each(|it| line.extend_from_slice(it.as_bytes()));
        line = embed(line, body, range, form);
    } else {
        line.push(b'\n');
    }
    cost.inspect(|cost| add_cost(&mut line, *cost));
    line
}

fn write(line: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(line, value).expect("strings and numbers are always JSON");
}

/// Adds `cost` at the end of a line.
pub(super) fn add_cost(line: &mut Vec<u8>, cost: Cost) {
    line.truncate(line.len() - b"}\n".len());
    line.extend_from_slice(format!(",\"cost\":{cost}}}\n").as_bytes());
}

/// The line of a saved file, with the [member](Content::member) that shows its body.
pub(super) fn with_member(line: &[u8], member: &str) -> Vec<u8> {
    let start = line.trim_ascii_end().strip_suffix(b"}").unwrap_or(line);
    [start, member.as_bytes(), b"}"].concat()
}

/// The line with a saved file in the place of its body.
pub(super) fn with_file(line: &[u8], path: &str, bytes: usize) -> Vec<u8> {
    let members = serde_json::from_slice::<Members>(line).map(|it| it.0).unwrap_or_default();
    let rest = members.iter().filter(|it| !["json", "text", "base64", "bytes"].contains(&&*it.0));
    let rest: String = rest.map(|(name, json)| format!("{}:{json},", quoted(name))).collect();
    format!("{{{rest}\"bytes\":{bytes},\"file\":{}}}\n", quoted(path)).into()
}
