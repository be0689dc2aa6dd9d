//! What expressions look at.

use std::borrow::Cow;
use std::cell::{OnceCell, RefCell};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderMap;
use jaq_json::{Map, Val};

use super::Error;
use super::pruning::pruned;
use super::reach::Reach;
use crate::input::{Members, quoted};

const HEADERS: &str = "headers";

/// A body that is not in its line yet.
#[derive(Clone, Copy)]
pub(crate) enum Body<'a> {
    /// It is valid, with no white space around it.
    Json(&'a str),
    Text(&'a str),
    Binary(&'a [u8]),
}

impl<'a> Body<'a> {
    /// The name of its member.
    pub fn name(self) -> &'static str {
        match self {
            Self::Json(_) => "json",
            Self::Text(_) => "text",
            Self::Binary(_) => "base64",
        }
    }

    /// The value of its member.
    pub fn json(self) -> Cow<'a, str> {
        match self {
            Self::Json(json) => json.into(),
            Self::Text(text) => json_escape_simd::escape(text).into(),
            Self::Binary(bytes) => format!("\"{}\"", BASE64_STANDARD.encode(bytes)).into(),
        }
    }
}

/// A result's line, and all of its response's headers. Only what an expression can reach is parsed.
pub struct Subject<'a> {
    line: &'a [u8],
    headers: Option<&'a HeaderMap>,
    body: Option<Body<'a>>,
    members: OnceCell<serde_json::Result<Members<'a>>>,
    body_json: OnceCell<Cow<'a, str>>,
    /// The members that were parsed whole, by their names. The next expression may want them too.
    parsed: RefCell<Vec<(String, Val)>>,
}

impl<'a> Subject<'a> {
    /// `line` is a JSON object. `headers` take the place of its own.
    pub fn new(line: &'a [u8], headers: Option<&'a HeaderMap>) -> Self {
        let (members, body_json, parsed) = Default::default();
        Self { line, headers, body: None, members, body_json, parsed }
    }

    /// As if the line ended with this body, which is then never copied as a whole.
    pub(crate) fn with_body(self, body: Option<Body<'a>>) -> Self {
        Self { body, ..self }
    }

    pub(super) fn view(&self, reach: &Reach) -> Result<View<'_>, Error> {
        let own = self.members.get_or_init(|| serde_json::from_slice(self.line));
        let own = own.as_ref().map_err(unreadable)?.0.iter();
        let own = own.filter(|(name, _)| name != HEADERS || self.headers.is_none());
        let body = self.body.filter(|body| reach.of_member(body.name()).is_some());
        let body = body.map(|body| (body.name(), &**self.body_json.get_or_init(|| body.json())));
        let members = own.map(|(name, json)| (&**name, json.get())).chain(body);
        let members = members.filter_map(|(name, json)| {
            let kept = pruned(json, reach.of_member(name)?);
            Some(Member { name, is_whole: std::ptr::eq(&*kept, json), json: kept })
        });
        let headers = self.headers.filter(|_| reach.of_member(HEADERS).is_some());
        Ok(View { headers, members: members.collect(), parsed: &self.parsed })
    }
}

/// What one expression can reach of a subject.
pub(super) struct View<'s> {
    headers: Option<&'s HeaderMap>,
    members: Vec<Member<'s>>,
    parsed: &'s RefCell<Vec<(String, Val)>>,
}

struct Member<'s> {
    name: &'s str,
    json: Cow<'s, str>,
    is_whole: bool,
}

impl View<'_> {
    /// About the length of [`json`](Self::json).
    pub fn bytes(&self) -> usize {
        let headers = self.headers.into_iter().flatten();
        let headers = headers.map(|(name, value)| name.as_str().len() + value.len());
        let members = self.members.iter().map(|it| it.name.len() + it.json.len());
        "{}".len() + headers.chain(members).sum::<usize>()
    }

    pub fn json(&self) -> String {
        let headers = self.headers.map(|headers| {
            object(joined(headers).map(|(name, value)| (name, quoted(&value).into())))
        });
        let members = self.members.iter().map(|it| (it.name, Cow::Borrowed(&*it.json)));
        object(headers.map(|json| (HEADERS, json.into())).into_iter().chain(members))
    }

    pub fn value(&self) -> Result<Val, Error> {
        let mut object = Map::default();
        if let Some(headers) = self.headers {
            let members = joined(headers).map(|(name, it)| (text(name), text(&it)));
            object.insert(text(HEADERS), self.once(HEADERS, || Ok(Val::obj(members.collect())))?);
        }
        for Member { name, json, is_whole } in &self.members {
            let parse = || parse(json.as_bytes());
            object.insert(text(name), if *is_whole { self.once(name, parse) } else { parse() }?);
        }
        Ok(Val::obj(object))
    }

    fn once(&self, name: &str, make: impl FnOnce() -> Result<Val, Error>) -> Result<Val, Error> {
        let mut parsed = self.parsed.borrow_mut();
        if let Some((_, value)) = parsed.iter().find(|it| it.0 == name) {
            return Ok(value.clone());
        }
        make().inspect(|value| parsed.push((name.to_owned(), value.clone())))
    }
}

pub(super) fn parse(json: &[u8]) -> Result<Val, Error> {
    jaq_json::read::parse_single(json).map_err(unreadable)
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error(format!("cannot read the JSON: {cause}"))
}

fn object<'m>(members: impl Iterator<Item = (&'m str, Cow<'m, str>)>) -> String {
    let mut object = String::from("{");
    for (index, (name, json)) in members.enumerate() {
        object.extend([if index == 0 { "" } else { "," }, &quoted(name), ":", &json]);
    }
    object + "}"
}

fn text(text: &str) -> Val {
    Val::utf8_str(text.to_owned())
}

/// Each header by its name in lower case. The values of a repeated one are joined by commas.
pub(crate) fn joined(headers: &HeaderMap) -> impl Iterator<Item = (&str, String)> {
    headers.keys().map(|name| (name.as_str(), joined_values(headers, name)))
}

pub(crate) fn joined_values(headers: &HeaderMap, name: &http::HeaderName) -> String {
    let values = headers.get_all(name).iter().map(|it| String::from_utf8_lossy(it.as_bytes()));
    values.collect::<Vec<_>>().join(", ")
}
