//! Keeping known credentials out of the results, and changing nothing else in them.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};

use base64::prelude::{BASE64_STANDARD, Engine};
use doggedly_core::Redactor;
use http::HeaderMap;
use http::header::COOKIE;
use percent_encoding::percent_decode_str;
use serde_json::value::RawValue;

use super::sieve::Sieve;
use super::step::Step;
use crate::input::{Members, Plan, Row, credentials, leads_to, quoted, same_name, unquoted};

/// A shorter value may well turn up in data by chance, so it is masked only under its name.
pub(super) const SHORTEST: usize = 8;

/// The credentials of a batch.
pub struct Masks {
    /// The values that the plan has.
    planned: Vec<String>,
    /// Those, and the ones that it was last told.
    shared: RefCell<Vec<String>>,
    flags: RefCell<Redactor>,
    /// With those of the last job whose own were echoed, since the next one often has the same.
    last: RefCell<(Vec<String>, Redactor)>,
    is_off: bool,
}

impl Masks {
    /// Knows those of the flags.
    pub fn new(plan: &Plan) -> Self {
        let mut secrets = plan.secrets.clone();
        in_headers(plan.fixed_headers(), &mut secrets);
        let flags = with_secrets(&Redactor::new(), &secrets);
        Self {
            last: RefCell::new((Vec::new(), flags.clone())),
            flags: flags.into(),
            shared: secrets.clone().into(),
            planned: secrets,
            is_off: false,
        }
    }

    /// The same, but changing nothing if `is_off`.
    #[must_use]
    pub fn off_if(self, is_off: bool) -> Self {
        Self { is_off, ..self }
    }

    /// Knows these too, in place of those that it was last told.
    pub(super) fn know(&self, others: &[String]) {
        let shared = [&self.planned[..], others].concat();
        let flags = with_secrets(&Redactor::new(), &shared);
        self.shared.replace(shared);
        self.last.replace((Vec::new(), flags.clone()));
        self.flags.replace(flags);
    }

    /// For a row whose request is not known.
    pub(super) fn of_row<'a>(&'a self, plan: &'a Plan, row: &'a Row) -> Masking<'a> {
        let (filled, secrets, traces, masked) = Default::default();
        let input = row.json().unwrap_or_default().as_bytes();
        Masking { masks: self, plan, row, input, filled, secrets, traces, masked }
    }

    /// Adds those of one job.
    pub(super) fn of<'a>(&'a self, plan: &'a Plan, step: &'a Step) -> Masking<'a> {
        let Step { row, request, in_body, .. } = step;
        let filled = plan.credentials(row);
        let mut secrets: Vec<_> = filled.iter().map(|(_, value)| value.to_string()).collect();
        let url = request.url.as_str();
        for span in credentials::in_url(url) {
            let value = percent_decode_str(&url[span.clone()]).decode_utf8_lossy();
            if url[span.end..].starts_with('@') {
                secrets.extend([
                    credentials::password(&value).to_owned(),
                    BASE64_STANDARD.encode(&*value),
                ]);
            } else {
                secrets.push(value.into_owned());
            }
        }
        if plan.has_headers(row) {
            in_headers(&plan.headers(row).unwrap_or_default(), &mut secrets);
        }
        if plan.shows(row) {
            credentials::in_json(row.json().unwrap_or_default(), &mut secrets);
        }
        secrets.extend_from_slice(in_body);
        secrets.retain(|secret| secret.len() >= SHORTEST);
        let traces = secrets.iter().filter_map(|secret| {
            let runs = secret.as_bytes().split(|byte| !byte.is_ascii_alphanumeric());
            runs.max_by_key(|run| run.len()).map(Vec::from)
        });
        let traces = traces.collect();
        Masking { filled, secrets, traces, ..self.of_row(plan, row) }
    }
}

fn with_secrets(redactor: &Redactor, secrets: &[String]) -> Redactor {
    redactor.with_secrets(secrets.iter().filter(|secret| secret.trim().len() >= SHORTEST))
}

pub(super) fn in_headers(headers: &HeaderMap, secrets: &mut Vec<String>) {
    for (name, value) in headers.iter().filter(|(name, _)| credentials::is_header(name.as_str())) {
        let value = String::from_utf8_lossy(value.as_bytes());
        if name == COOKIE {
            // The others hold a language or a region.
            let cookies = value.split(';').filter_map(|pair| pair.split_once('='));
            let sessions =
                cookies.filter(|(name, _)| Redactor::new().header(name, "") == Redactor::MASK);
            secrets.extend(sessions.map(|(_, value)| value.to_owned()));
            continue;
        }
        let (scheme, credential) = value.split_once(' ').unwrap_or(("", &value));
        secrets.push(credential.to_owned());
        if scheme.eq_ignore_ascii_case("basic")
            && let Ok(login) = BASE64_STANDARD.decode(credential)
        {
            secrets.push(credentials::password(&String::from_utf8_lossy(&login)).to_owned());
        }
    }
}

/// Masks the parts of one result, and remembers whether it changed any.
pub(super) struct Masking<'a> {
    masks: &'a Masks,
    plan: &'a Plan,
    row: &'a Row<'a>,
    /// The row as the user gave it.
    pub input: &'a [u8],
    filled: Vec<(&'a str, Cow<'a, str>)>,
    /// The job's own.
    pub secrets: Vec<String>,
    /// A piece of each that no escaping changes.
    traces: Vec<Vec<u8>>,
    pub masked: Cell<bool>,
}

impl<'a> Masking<'a> {
    /// The redactor for this data, unless it shows no trace of a credential. One takes longer to
    /// build than a request to send, and every presigned URL has a credential of its own.
    fn redactor_for(&self, data: &[u8]) -> Option<Redactor> {
        if self.masks.is_off {
            return None;
        }
        let has_trace = |trace: &Vec<u8>| memchr::memmem::find(data, trace).is_some();
        let (flags, last) = (&*self.masks.flags.borrow(), &self.masks.last);
        if !self.traces.iter().any(has_trace) {
            return flags.may_hold_known(data).then(|| flags.clone());
        }
        let mut last = last.borrow_mut();
        if last.0 != self.secrets {
            *last = (self.secrets.clone(), with_secrets(flags, &self.secrets));
        }
        Some(last.1.clone())
    }

    /// A word of the user's own row is no echo, unless the row gives it as a credential.
    fn is_data(&self, word: &str) -> bool {
        let mut words = self.input.split(|byte| !byte.is_ascii_alphanumeric());
        words.any(|it| it.eq_ignore_ascii_case(word.as_bytes()))
            && !self.secrets.iter().any(|it| it.eq_ignore_ascii_case(word))
    }

    /// The text with the job's credentials masked, if it has any.
    pub fn text(&self, text: &str) -> Option<String> {
        match self.redactor_for(text.as_bytes())?.echoes(text, |word| self.is_data(word)) {
            Cow::Borrowed(_) => None,
            Cow::Owned(masked) => Some(self.noted(masked)),
        }
    }

    /// The same for a body that is text only in parts.
    pub fn bytes(&self, body: &[u8]) -> Option<Vec<u8>> {
        let chunks = self.redactor_for(body).map(|_| body.utf8_chunks())?;
        let mut masked = Vec::with_capacity(body.len());
        for chunk in chunks {
            masked.extend(self.text(chunk.valid()).as_deref().unwrap_or(chunk.valid()).bytes());
            masked.extend(chunk.invalid());
        }
        Some(masked)
    }

    /// Whether a body holds any of them.
    pub fn finds_any(&self, body: &[u8]) -> bool {
        let redactor = self.redactor_for(body);
        redactor.is_some_and(|it| !it.find_echoes(body, |word| self.is_data(word)).is_empty())
    }

    /// Something to look for their traces in a body as it arrives.
    pub fn into_sieve(self) -> Sieve {
        match self.masks.is_off {
            true => Sieve::default(),
            false => Sieve::new(self.masks.flags.borrow().clone(), self.traces),
        }
    }

    /// All that it knows.
    pub fn credentials(&self) -> Vec<String> {
        [&self.masks.shared.borrow()[..], &self.secrets].concat()
    }

    /// The URL without its login and its credentials. A variable's name is no secret.
    pub fn url<'u>(&self, url: &'u str) -> Cow<'u, str> {
        let mut shown = Cow::Borrowed(url);
        if self.masks.is_off {
            return shown;
        }
        for span in credentials::in_url(url).into_iter().rev() {
            let is_name = |part: &str| part.starts_with("${") && part.ends_with('}');
            if !url[span.clone()].split(':').all(is_name) {
                shown.to_mut().replace_range(span, self.noted(Redactor::MASK));
            }
        }
        self.text(&shown).map_or(shown, Cow::Owned)
    }

    /// Where redirects led. A variable that they carried along shows by its name, as in `url`.
    pub fn final_url(&self, url: &str) -> String {
        let ends = ['/', '?', '&', '=', '#'];
        let parts = url.split_inclusive(ends).map(|part| {
            let bare = part.trim_end_matches(ends);
            let text = percent_decode_str(bare).decode_utf8_lossy();
            let mut variables = self.plan.parameters.iter();
            match variables.find(|(_, value)| value.len() >= SHORTEST && **value == text) {
                Some((name, _)) => format!("${{{name}}}{}", &part[bare.len()..]),
                None => part.to_owned(),
            }
        });
        self.url(&parts.collect::<String>()).into_owned()
    }

    /// A response header's value. A link's own signature is the server's to give, and stays.
    pub fn header(&self, value: String) -> String {
        self.text(&value).unwrap_or(value)
    }

    /// The row, unless it only described a request.
    pub fn row(&self) -> Option<Cow<'a, str>> {
        self.plan.shows(self.row).then(|| self.whole_row())?
    }

    pub fn whole_row(&self) -> Option<Cow<'a, str>> {
        let whole = self.row.json()?;
        let masked = (!self.masks.is_off).then(|| self.members(&self.row.cells, None)).flatten();
        Some(masked.map_or(whole.into(), Cow::Owned))
    }

    /// An object with these members, if any of them changes. It lies within the row's `column`.
    fn members(&self, members: &[(Cow<str>, &RawValue)], column: Option<&str>) -> Option<String> {
        let in_headers = column.is_some_and(|column| same_name(column, "headers"));
        let shown = rewrite(members, |(name, value)| {
            let is_credential =
                if in_headers { credentials::is_header(name) } else { credentials::is_name(name) };
            self.value(value.get(), column.unwrap_or(name), is_credential)
        })?;
        let members = members.iter().zip(shown).map(|((name, value), shown)| {
            format!("{}:{}", quoted(name), shown.as_deref().unwrap_or(value.get()))
        });
        Some(format!("{{{}}}", members.collect::<Vec<_>>().join(",")))
    }

    fn value(&self, json: &str, column: &str, is_credential: bool) -> Option<String> {
        if json.starts_with('{') {
            return self.members(&serde_json::from_str::<Members>(json).ok()?.0, Some(column));
        }
        if json.starts_with('[') {
            let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
            let shown = rewrite(&items, |item| self.value(item.get(), column, is_credential))?;
            let items =
                items.iter().zip(&shown).map(|(item, it)| it.as_deref().unwrap_or(item.get()));
            return Some(format!("[{}]", items.collect::<Vec<_>>().join(",")));
        }
        let string = unquoted(json);
        let text = string.as_deref().unwrap_or(json);
        let is_sent =
            || self.filled.iter().any(|(it, value)| value == text && leads_to(column, it));
        // `has_password` is no password.
        let is_blank =
            || ["", "null", "true", "false"].iter().any(|it| text.eq_ignore_ascii_case(it));
        let shown = match &string {
            _ if (is_credential || is_sent()) && !is_blank() => self.noted(Redactor::MASK.into()),
            Some(text) if text.starts_with('{') && same_name(column, "headers") => {
                // It may only look like JSON.
                self.value(text, column, false).or_else(|| self.text(text))?
            }
            Some(text) if text.contains("://") && !text.trim().contains(char::is_whitespace) => {
                Some(self.url(text)).filter(|url| url != text)?.into_owned()
            }
            Some(text) => self.text(text)?,
            None => return None,
        };
        Some(quoted(&shown))
    }

    fn noted<T>(&self, masked: T) -> T {
        self.masked.set(true);
        masked
    }
}

/// What `change` makes of each item, unless it leaves them all.
fn rewrite<T>(items: &[T], change: impl Fn(&T) -> Option<String>) -> Option<Vec<Option<String>>> {
    let (first, changed) = items.iter().enumerate().find_map(|(at, it)| Some((at, change(it)?)))?;
    let mut all = vec![None; first];
    all.push(Some(changed));
    all.extend(items[first + 1..].iter().map(change));
    Some(all)
}
