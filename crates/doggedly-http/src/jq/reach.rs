//! How much of its input an expression can look at, worked out backwards from what is wanted of it.
//!
//! On an input that has at least so much, it gives the same values and the same errors.

use std::collections::{BTreeMap, BTreeSet};

use jaq_core::load::parse::{BinaryOp, Pattern};
use jaq_core::path::{Opt, Part};

use super::syntax::{Term, children, plain};

/// Each `(.a, .b) |` doubles the parts. With more than so many, the whole value is taken.
const MOST_PARTS: usize = 256;

/// What matters of a value.
#[derive(Clone, Default)]
pub(super) enum Reach {
    /// Only that it is there.
    #[default]
    Nothing,
    /// Its type, all of it if it is a scalar, and else these parts.
    Parts(Parts),
    Whole,
}

#[derive(Clone, Default)]
pub(super) struct Parts {
    /// Each includes `rest`.
    pub members: BTreeMap<&'static str, Reach>,
    /// So does each of these. Negative indices count from the end.
    pub items: BTreeMap<isize, Reach>,
    /// What matters of all others. Without it, not even how many there are.
    pub rest: Option<Box<Reach>>,
    /// A list is an error here, and the message quotes it.
    pub quotes_list: bool,
}

impl Reach {
    /// Enough to tell its type, and whether it is true.
    pub fn kind() -> Self {
        Self::Parts(Parts::default())
    }

    /// What matters of a term's input, if `self` matters of each of its outputs.
    pub fn before(self, term: &Term) -> Self {
        let operands = |of: Self| Self::before_all(&of, children(term));
        match term {
            Term::Id => self,
            // A variable holds a whole value.
            Term::Num(_) | Term::Var(_) | Term::Arr(None) => Self::Nothing,
            Term::Str(..) | Term::Neg(_) => operands(Self::Whole),
            Term::Arr(Some(items)) => self.of_any_item().before(items),
            Term::Obj(members) => members.iter().fold(Self::Nothing, |all, (key, value)| {
                all.and(match (key, value) {
                    (_, Some(value)) => Self::before_all(&Self::Whole, [key, value]),
                    (Term::Var(_), None) => Self::Nothing,
                    (_, None) => Self::Whole.at(key, Opt::Essential),
                })
            }),
            Term::BinOp(left, operator, right) => match operator {
                BinaryOp::Pipe(None) => self.before(right).before(left),
                BinaryOp::Pipe(Some(Pattern::Var(_))) => {
                    Self::Whole.before(left).and(self.before(right))
                }
                BinaryOp::Comma => operands(self),
                BinaryOp::Alt => operands(self.and(Self::kind())),
                BinaryOp::And | BinaryOp::Or => operands(Self::kind()),
                BinaryOp::Cmp(_) => Self::compared_with(right)
                    .before(left)
                    .and(Self::compared_with(left).before(right)),
                BinaryOp::Math(_) => operands(Self::Whole),
                _ => Self::Whole,
            },
            // Neither what follows `catch` nor a fold's update sees the input.
            Term::TryCatch(tried, _) => self.before(tried),
            Term::Fold(_, source, Pattern::Var(_), terms) => {
                Self::before_all(&Self::Whole, terms.first().into_iter().chain([&**source]))
            }
            Term::IfThenElse(arms, last) => {
                let results =
                    arms.iter().map(|arm| &arm.1).chain([last.as_deref().unwrap_or(&Term::Id)]);
                let tests = Self::before_all(&Self::kind(), arms.iter().map(|arm| &arm.0));
                tests.and(Self::before_all(&self, results))
            }
            Term::Path(start, path) => {
                let of_start = path.0.iter().rev().fold(self, |reach, (part, opt)| match part {
                    Part::Index(index) => reach.at(index, *opt),
                    Part::Range(None, None) => reach.in_each(),
                    Part::Range(..) => Self::Whole,
                });
                let indices = children(term).into_iter().skip(1);
                of_start.before(start).and(Self::before_all(&Self::Whole, indices))
            }
            Term::Call(name, arguments) => self.before_call(name, arguments),
            // That includes all that follows a definition, which may hide a built-in.
            _ => Self::Whole,
        }
    }

    fn before_call(self, name: &str, arguments: &[Term]) -> Self {
        match (name, arguments) {
            ("true" | "false" | "null" | "empty", []) => Self::Nothing,
            ("not" | "type", []) => Self::kind(),
            ("length" | "keys" | "keys_unsorted", []) => Self::Nothing.in_each(),
            ("objects", []) => match self.and(Self::kind()) {
                Self::Parts(parts) => Self::Parts(Parts { quotes_list: false, ..parts }),
                whole => whole,
            },
            ("values" | "nulls" | "arrays" | "strings" | "numbers" | "booleans", []) => {
                self.and(Self::kind())
            }
            ("first", []) => self.in_item(0),
            ("last", []) => self.in_item(-1),
            ("has", [name]) if plain(name).is_some() => Self::Nothing.at(name, Opt::Essential),
            ("select", [test]) => self.and(Self::kind().before(test)),
            ("map", [each]) => self.of_any_item().before(each).in_each(),
            ("any" | "all", [test]) => Self::kind().before(test).in_each(),
            ("any" | "all", [source, test]) => Self::kind().before(test).before(source),
            ("first" | "last", [source]) => self.before(source),
            ("isempty", [source]) => Self::Nothing.before(source),
            ("add" | "error", [source]) => Self::Whole.before(source),
            _ => Self::Whole,
        }
    }

    fn before_all<'t>(&self, terms: impl IntoIterator<Item = &'t Term>) -> Self {
        terms.into_iter().fold(Self::Nothing, |all, term| all.and(self.clone().before(term)))
    }

    /// Values of different types are ordered by their types alone.
    fn compared_with(other: &Term) -> Self {
        match other {
            Term::Num(_) | Term::Str(None, _) | Term::Call("null" | "true" | "false", _) => {
                Self::kind()
            }
            Term::Arr(None) => Self::Nothing.in_each(),
            _ => Self::Whole,
        }
    }

    /// Of a value that has this one at `index`.
    fn at(self, index: &Term, opt: Opt) -> Self {
        if let Some(name) = plain(index) {
            let (members, quotes_list) = ([(name, self)].into(), matches!(opt, Opt::Essential));
            return Self::of(Parts { members, quotes_list, ..Parts::default() });
        }
        integer(index).map_or(Self::Whole, |index| self.in_item(index))
    }

    fn in_item(self, index: isize) -> Self {
        Self::of(Parts { items: [(index, self)].into(), ..Parts::default() })
    }

    fn in_each(self) -> Self {
        Self::of(Parts { rest: Some(self.into()), ..Parts::default() })
    }

    /// Of an item of this list, wherever that will stand.
    fn of_any_item(self) -> Self {
        match self {
            Self::Parts(Parts { items, rest, quotes_list: false, .. }) => {
                items.into_values().fold(*rest.unwrap_or_default(), Self::and)
            }
            Self::Nothing => Self::Nothing,
            _ => Self::Whole,
        }
    }

    /// Of the member of this name, unless it may be left out.
    pub fn of_member(&self, name: &str) -> Option<&Self> {
        match self {
            Self::Nothing => None,
            Self::Parts(parts) => parts.members.get(name).or(parts.rest.as_deref()),
            Self::Whole => Some(self),
        }
    }

    /// What matters for either.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Nothing, only) | (only, Self::Nothing) => only,
            (Self::Parts(one), Self::Parts(other)) => Self::of(Parts {
                members: united([(&one.members, &one.rest), (&other.members, &other.rest)]),
                items: united([(&one.items, &one.rest), (&other.items, &other.rest)]),
                quotes_list: one.quotes_list || other.quotes_list,
                rest: one.rest.into_iter().chain(other.rest).reduce(|a, b| a.and(*b).into()),
            }),
            _ => Self::Whole,
        }
    }

    fn of(parts: Parts) -> Self {
        Some(Self::Parts(parts)).filter(|it| it.count() <= MOST_PARTS).unwrap_or(Self::Whole)
    }

    fn count(&self) -> usize {
        let Self::Parts(Parts { members, items, rest, .. }) = self else { return 1 };
        let parts = members.values().chain(items.values()).chain(rest.as_deref());
        1 + parts.map(Self::count).sum::<usize>()
    }
}

/// Some parts by their keys, and what matters of the others.
type Keyed<'a, K> = (&'a BTreeMap<K, Reach>, &'a Option<Box<Reach>>);

fn united<K: Ord + Copy>(both: [Keyed<K>; 2]) -> BTreeMap<K, Reach> {
    let keys = BTreeSet::from_iter(both.iter().flat_map(|(parts, _)| parts.keys()));
    let of_key = |key: &K| {
        let reaches = both.iter().filter_map(|(parts, rest)| parts.get(key).or(rest.as_deref()));
        (*key, reaches.cloned().fold(Reach::Nothing, Reach::and))
    };
    keys.into_iter().map(of_key).collect()
}

fn integer(term: &Term) -> Option<isize> {
    match term {
        Term::Num(digits) => digits.parse().ok(),
        Term::Neg(term) => integer(term)?.checked_neg(),
        _ => None,
    }
}
