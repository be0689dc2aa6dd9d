//! jq expressions over a result. They see no file and no variable, and are bounded in time and memory.

mod growth;
mod isolation;
mod library;
mod outline;
mod pruning;
mod reach;
mod rule;
mod subject;
mod syntax;

use std::fmt::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::str::FromStr;
use std::sync::Arc;

use jaq_core::data::JustLut;
use jaq_core::load::parse::Def;
use jaq_core::load::{Arena, File, Loader};
use jaq_core::{Compiler, Ctx, Filter, ValT, Vars};
use jaq_json::Val;
use serde::de::IgnoredAny;

use self::growth::Growth;
pub use self::isolation::{isolate_in, serve};
use self::outline::Outline;
use self::reach::Reach;
pub use self::rule::Rule;
pub use self::subject::Subject;
pub(crate) use self::subject::{Body, joined, joined_values};

type Data = JustLut<Val>;

/// The most that an expression may give, as JSON.
const OUTPUT_BYTES: usize = 256 << 20;
/// An error may quote a whole response.
const MESSAGE_BYTES: usize = 1000;

/// Why an expression is refused, or why it failed. It may quote the response.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

/// A compiled expression. Cheap to clone.
#[derive(Clone)]
pub struct Expression {
    source: &'static str,
    filter: Arc<Filter<Data>>,
    /// What it can look at, for its values and for its truth. The rest is not parsed.
    reaches: Arc<[Reach; 2]>,
    growth: Option<Growth>,
    pub(crate) outline: Arc<Outline>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wanted {
    Values,
    /// One empty string if any value is true.
    Truth,
}

impl FromStr for Expression {
    type Err = Error;

    fn from_str(source: &str) -> Result<Self, Error> {
        // The library's definitions borrow their text for good, and ours joins them.
        let source: &'static str = source.to_owned().leak();
        let body = syntax::parse(source).map_err(Error)?;
        let reaches = [Reach::Whole, Reach::kind()].map(|wanted| wanted.before(&body)).into();
        let (growth, outline) = (Growth::of(&body), Outline::of(&body).into());
        let main = Def { name: "_main", args: Vec::new(), body };
        let arena = Arena::default();
        let modules = Loader::new(library::definitions().chain([main]))
            .load(&arena, File { code: "_main", path: () })
            .expect("a name alone is a program");
        let filter = Compiler::default().with_funs(library::natives()).compile(modules);
        let filter = filter.map_err(|errors| {
            let mut undefined = errors.iter().flat_map(|(_, undefined)| undefined);
            Error(undefined.next().map_or_else(String::new, |(name, what)| {
                format!("not valid jq: the {} `{name}` is not defined", what.as_str())
            }))
        })?;
        Ok(Self { source, filter: Arc::new(filter), reaches, growth, outline })
    }
}

impl Expression {
    /// As it was written.
    pub fn source(&self) -> &str {
        self.source
    }

    /// Whether it may look at the body.
    pub fn reads_body(&self) -> bool {
        let reach = self.reach(Wanted::Values);
        ["json", "text", "base64"].iter().any(|name| reach.of_member(name).is_some())
    }

    /// Whether it gives any value other than `false` and `null`.
    pub fn holds(&self, subject: &Subject) -> Result<bool, Error> {
        Ok(!self.evaluate(subject, Wanted::Truth)?.is_empty())
    }

    /// Each value that it gives, as compact JSON. Numbers that it only passes on keep every digit.
    pub fn values(&self, subject: &Subject) -> Result<Vec<String>, Error> {
        self.evaluate(subject, Wanted::Values)
    }

    fn reach(&self, wanted: Wanted) -> &Reach {
        &self.reaches[wanted as usize]
    }

    fn evaluate(&self, subject: &Subject, wanted: Wanted) -> Result<Vec<String>, Error> {
        let view = subject.view(self.reach(wanted))?;
        match self.growth {
            Some(growth) if growth.is_harmless(view.bytes()) => self.run(view.value()?, wanted),
            _ => isolation::evaluate(self.source, wanted, view.json().as_bytes()),
        }
    }

    /// In this process, and with no limit but that on its output.
    fn run(&self, input: Val, wanted: Wanted) -> Result<Vec<String>, Error> {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let context = Ctx::<Data>::new(&self.filter.lut, Vars::new([]));
            let (mut values, mut room) = (Vec::new(), OUTPUT_BYTES);
            for value in self.filter.id.run((context, input)) {
                let value = value.map_err(|exception| {
                    let mut message = Clipped(String::new(), MESSAGE_BYTES);
                    let _ = match exception.get_err() {
                        Ok(error) => write!(message, "{error}"),
                        Err(_) => write!(message, "it halted"),
                    };
                    Error(message.0)
                })?;
                match wanted {
                    Wanted::Values => values.push(as_json(&value, &mut room)?),
                    Wanted::Truth if value.as_bool() => return Ok(vec![String::new()]),
                    Wanted::Truth => {}
                }
            }
            Ok(values)
        }));
        outcome.unwrap_or_else(|_| Err(Error("jq broke down".into())))
    }
}

fn as_json(value: &Val, room: &mut usize) -> Result<String, Error> {
    let mut json = Clipped(String::new(), *room);
    write!(json, "{value}").map_err(|_| Error("it gives too much".into()))?;
    *room = json.1.saturating_sub(size_of::<String>());
    match serde_json::from_str::<IgnoredAny>(&json.0) {
        Ok(_) => Ok(json.0),
        Err(_) => Err(Error(format!("it gives {:.80}, which is not JSON", json.0))),
    }
}

impl fmt::Debug for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source.fmt(f)
    }
}

/// Text, and how many more bytes it takes.
struct Clipped(String, usize);

impl Write for Clipped {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let fits = text.floor_char_boundary(self.1);
        self.0.push_str(&text[..fits]);
        self.1 -= fits;
        if fits == text.len() { Ok(()) } else { Err(fmt::Error) }
    }
}
