//! Parsing an expression, and going through its tree.

use std::iter::once;

use jaq_core::load::lex::{Lexer, StrPart};
use jaq_core::load::parse::Parser;
use jaq_core::path::Part;

pub(super) type Term = jaq_core::load::parse::Term<&'static str>;

pub(super) fn parse(source: &'static str) -> Result<Term, String> {
    let mistake = |expected: &str, found: &str| match found {
        "" => format!("not valid jq: expected {expected} at its end"),
        _ => format!("not valid jq: expected {expected} at `{found:.30}`"),
    };
    let tokens = Lexer::new(source).lex();
    let tokens = tokens.map_err(|errors| mistake(errors[0].0.as_str(), errors[0].1))?;
    let term = Parser::new(&tokens).parse(|parser| parser.term());
    term.map_err(|errors| mistake(errors[0].0.as_str(), errors[0].1.map_or("", |it| it.as_str())))
}

/// The terms that a term is made of, in the order of the source. Patterns are left out.
pub(super) fn children(term: &Term) -> Vec<&Term> {
    match term {
        Term::Id | Term::Recurse | Term::Num(_) | Term::Break(_) | Term::Var(_) => Vec::new(),
        Term::Str(_, parts) => Vec::from_iter(parts.iter().filter_map(|part| match part {
            StrPart::Term(term) => Some(term),
            _ => None,
        })),
        Term::Arr(items) => Vec::from_iter(items.as_deref()),
        Term::Obj(members) => {
            members.iter().flat_map(|(key, value)| once(key).chain(value)).collect()
        }
        Term::Neg(term) | Term::Label(_, term) => vec![term],
        Term::BinOp(left, _, right) => vec![left, right],
        Term::Fold(_, source, _, terms) => once(&**source).chain(terms).collect(),
        Term::TryCatch(tried, caught) => once(&**tried).chain(caught.as_deref()).collect(),
        Term::IfThenElse(arms, last) => {
            arms.iter().flat_map(|(test, then)| [test, then]).chain(last.as_deref()).collect()
        }
        Term::Def(defined, term) => defined.iter().map(|it| &it.body).chain([&**term]).collect(),
        Term::Call(_, arguments) => Vec::from_iter(arguments),
        Term::Path(start, path) => {
            let indices = path.0.iter().flat_map(|(part, _)| match part {
                Part::Index(index) => [Some(index), None],
                Part::Range(from, to) => [from.as_ref(), to.as_ref()],
            });
            once(&**start).chain(indices.flatten()).collect()
        }
    }
}

/// A string that has no escape and no interpolation.
pub(super) fn plain(name: &Term) -> Option<&'static str> {
    let Term::Str(None, parts) = name else { return None };
    let [StrPart::Str(name)] = parts[..] else { return None };
    Some(name)
}

/// The member of its input that a path starts with, as `json` in `.json.next`.
pub(super) fn first_member(term: &Term) -> Option<&'static str> {
    let Term::Path(start, path) = term else { return None };
    let (Term::Id, (Part::Index(name), _)) = (&**start, path.0.first()?) else { return None };
    plain(name)
}
