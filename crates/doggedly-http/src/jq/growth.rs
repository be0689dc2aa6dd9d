//! Telling from its tree that an expression cannot run wild, so that it needs no process of its own.
//!
//! Such a one has no loop, variable or definition, combines no stream of values with another value,
//! and calls only built-ins whose work is in proportion to their input.

use jaq_core::load::lex::StrPart;
use jaq_core::load::parse::BinaryOp;
use jaq_core::ops::Math;
use jaq_core::path::Part;

use super::syntax::Term;

/// Each byte may become a value of some hundred bytes.
const MOST_WORK: f64 = 2e6;
/// The time to read or print a number grows with the square of its digits.
const MOST_INPUT_BYTES: usize = 512 << 10;
/// So many bytes of a literal weigh as much as a value.
const VALUE_BYTES: f64 = 16.0;

/// Built-ins that give at most one value, no larger than their input.
const PLAIN: &str = "true false null empty not length utf8bytelength type keys keys_unsorted \
    values nulls booleans numbers strings arrays objects iterables scalars first last add any all \
    reverse floor ceil round abs tonumber fromjson ascii_downcase ascii_upcase trim";

/// What a term makes of its input.
#[derive(Clone, Copy)]
pub(super) struct Growth {
    /// Its work and all its values are at most about so many times as large.
    factor: f64,
    /// It may give several values.
    is_stream: bool,
}

impl Growth {
    const NONE: Self = Self::by(1.0);

    const fn by(factor: f64) -> Self {
        Self { factor, is_stream: false }
    }

    /// Whether it is quick and small on any input of this size.
    pub fn is_harmless(self, input_bytes: usize) -> bool {
        input_bytes <= MOST_INPUT_BYTES && self.factor * input_bytes as f64 <= MOST_WORK
    }

    /// None unless there is a plain bound.
    pub fn of(term: &Term) -> Option<Self> {
        Some(match term {
            Term::Id | Term::Arr(None) => Self::NONE,
            Term::Num(digits) => Self::by(1.0 + digits.len() as f64 / VALUE_BYTES),
            Term::Neg(term) => Self::of(term)?,
            Term::Arr(Some(items)) => Self::by(Self::of(items)?.factor + 1.0),
            Term::Str(None, parts) => parts.iter().try_fold(Self::NONE, |text, part| {
                Some(text.and(match part {
                    StrPart::Term(term) => Self::one(term)?.then(Self::by(2.0)),
                    StrPart::Str(literal) => Self::by(literal.len() as f64 / VALUE_BYTES),
                    StrPart::Char(_) => Self::by(1.0 / VALUE_BYTES),
                }))
            })?,
            Term::Obj(members) => members.iter().try_fold(Self::NONE, |object, (key, value)| {
                let value = value.as_ref().map_or(Some(Self::NONE), Self::one)?;
                literal(key).and(Some(object.and(Self::one(key)?).and(value)))
            })?,
            Term::Path(start, path) => {
                path.0.iter().try_fold(Self::of(start)?, |it, (part, _)| {
                    let is_constant =
                        |index: &Term| literal(index).is_some() || number(index).is_some();
                    match part {
                        Part::Range(None, None) => Some(it.stream()),
                        Part::Range(from, to) => {
                            from.iter().chain(to).all(is_constant).then_some(it)
                        }
                        Part::Index(index) => is_constant(index).then_some(it),
                    }
                })?
            }
            Term::BinOp(left, operator, right) => Self::of_operator(left, operator, right)?,
            Term::TryCatch(body, None) => Self::of(body)?,
            // An error quotes the values that it is about.
            Term::TryCatch(body, Some(catch)) => {
                Self::of(body)?.then(Self::by(2.0)).then(Self::of(catch)?)
            }
            Term::IfThenElse(arms, last) => {
                let last = last.as_deref().map_or(Some(Self::NONE), Self::of)?;
                let add = |all: Self, (test, then): &(Term, Term)| {
                    Some(all.and(Self::one(test)?).and(Self::of(then)?))
                };
                arms.iter().try_fold(last, add)?
            }
            Term::Call(name, arguments) => Self::of_call(name, arguments)?,
            _ => return None,
        })
    }

    fn of_operator(left: &Term, operator: &BinaryOp<&str>, right: &Term) -> Option<Self> {
        Some(match operator {
            BinaryOp::Pipe(None) => Self::of(left)?.then(Self::of(right)?),
            BinaryOp::Comma => Self::of(left)?.and(Self::of(right)?).stream(),
            BinaryOp::Alt => Self::of(left)?.and(Self::of(right)?),
            // A string times a number is repeated.
            BinaryOp::Math(Math::Mul) => {
                let times = number(right).or(number(left))?.max(1.0);
                Self::one(left)?.and(Self::one(right)?).then(Self::by(times))
            }
            // Between arrays or strings, these search one for the other.
            BinaryOp::Math(Math::Sub | Math::Div | Math::Rem) => {
                number(right).and(Self::one(left))?
            }
            BinaryOp::Or | BinaryOp::And | BinaryOp::Cmp(_) | BinaryOp::Math(Math::Add) => {
                Self::one(left)?.and(Self::one(right)?)
            }
            _ => return None,
        })
    }

    fn of_call(name: &str, arguments: &[Term]) -> Option<Self> {
        // A count such as `{1000}` makes a short pattern a large one.
        let is_short =
            |it: &Term| literal(it).is_some_and(|it| it.len() < 200 && !it.contains('{'));
        Some(match (name, arguments) {
            (_, []) if PLAIN.split(' ').any(|it| it == name) => Self::NONE,
            ("tostring" | "tojson" | "to_entries", []) => Self::by(4.0),
            ("events", []) => Self::NONE.stream(),
            ("select", [test]) => Self::one(test)?,
            ("map" | "any" | "all" | "first" | "isempty", [each]) => {
                Self::by(Self::of(each)?.factor)
            }
            ("any" | "all", [source, test]) => {
                Self::by(Self::of(source)?.then(Self::of(test)?).factor)
            }
            ("contains" | "startswith" | "endswith" | "has" | "split" | "join", [text])
            | ("ltrimstr" | "rtrimstr", [text]) => literal(text).and(Self::one(text))?,
            ("test", [_] | [_, _]) if arguments.iter().all(is_short) => Self::NONE,
            _ => return None,
        })
    }

    /// Each value of a stream would get its own copy of what it is combined with.
    fn one(term: &Term) -> Option<Self> {
        Self::of(term).filter(|growth| !growth.is_stream)
    }

    fn stream(self) -> Self {
        Self { is_stream: true, ..self }
    }

    fn and(self, other: Self) -> Self {
        Self { factor: self.factor + other.factor, is_stream: self.is_stream || other.is_stream }
    }

    fn then(self, next: Self) -> Self {
        Self { factor: self.factor * next.factor, ..self.and(next) }
    }
}

fn literal(term: &Term) -> Option<String> {
    let Term::Str(None, parts) = term else { return None };
    let pieces = parts.iter().map(|part| match part {
        StrPart::Str(text) => Some(text.to_string()),
        StrPart::Char(escaped) => Some(escaped.to_string()),
        StrPart::Term(_) => None,
    });
    pieces.collect()
}

/// The size of a literal number, without its sign.
fn number(term: &Term) -> Option<f64> {
    match term {
        Term::Num(digits) => digits.parse().ok(),
        Term::Neg(term) => number(term),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_harmless(source: &'static str, input_bytes: usize) -> bool {
        let term = crate::jq::syntax::parse(source).unwrap();
        Growth::of(&term).is_some_and(|growth| growth.is_harmless(input_bytes))
    }

    #[test]
    fn the_usual_expressions_need_no_process() {
        for source in [
            r#".text // "" | test("captcha"; "i")"#,
            r#".json.choices[0].finish_reason != "stop""#,
            ".json.choices[0].message.content | try (fromjson | false) catch true",
            ".json.usage.total_tokens * 2e-6",
            r#".json | arrays | .[] | "/issues/\(.id)""#,
            ".json.pageInfo | select(.hasNextPage) | {json: {variables: {after: .endCursor}}}",
            "select(.json.page < .json.pages) | {query: {page: (.json.page + 1)}}",
            ".row + {label: (.json.choices[0].message.content | fromjson[0])}",
        ] {
            assert!(is_harmless(source, 50_000), "{source}");
        }
    }

    #[test]
    fn what_may_outgrow_its_input_needs_one() {
        let doubling = "[., .] | ".repeat(30) + "tojson";
        for source in [
            "[.json[] + .json[]]",
            "[{all: ., one: .json[]}]",
            "[select(.json[])]",
            ".json | contains(.)",
            ".json[.json]",
            ".text * .json.n",
            ".text * 1000000",
            ".text | test(.)",
            r#".text | test("(a{1000}){100}")"#,
            "def length: length; length",
            "jn(1000000000; 1)",
            doubling.leak(),
        ] {
            assert!(!is_harmless(source, 100), "{source}");
        }
        assert!(!is_harmless(".json", 1 << 20));
    }
}
