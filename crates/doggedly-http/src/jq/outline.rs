//! What an expression spells out, wherever in it that stands.

use jaq_core::path::Part;

use super::syntax::{Term, children, first_member, plain};

/// It tells what the user had in mind, and not what the expression can reach.
#[derive(Default)]
pub(crate) struct Outline {
    /// The names that its paths start with, as `json` in `.json.next`.
    starts: Vec<&'static str>,
    /// The members that its objects give a literal, as `size` in `{size: 100}`.
    constants: Vec<&'static str>,
    /// It goes through a list, with `[]`.
    pub iterates: bool,
}

impl Outline {
    pub(super) fn of(term: &Term) -> Self {
        let mut outline = Self::default();
        outline.add(term);
        outline
    }

    /// Whether a path starts with one of these.
    pub fn names_any(&self, members: &[&str]) -> bool {
        self.starts.iter().any(|name| members.contains(name))
    }

    /// Whether it gives a literal to an object's member of this name.
    pub fn fixes(&self, member: &str) -> bool {
        self.constants.contains(&member)
    }

    fn add(&mut self, term: &Term) {
        self.starts.extend(first_member(term));
        if let Term::Path(_, path) = term {
            self.iterates |= path.0.iter().any(|(part, _)| matches!(part, Part::Range(None, None)));
        } else if let Term::Obj(members) = term {
            for (key, value) in members {
                match value {
                    None => self.starts.extend(plain(key)),
                    Some(value) if is_literal(value) => self.constants.extend(plain(key)),
                    Some(_) => {}
                }
            }
        }
        children(term).into_iter().for_each(|term| self.add(term));
    }
}

fn is_literal(term: &Term) -> bool {
    match term {
        Term::Num(_) | Term::Neg(_) | Term::Arr(_) | Term::BinOp(..) | Term::Str(..) => {
            children(term).into_iter().all(is_literal)
        }
        Term::Obj(members) => members.iter().all(|it| it.1.as_ref().is_some_and(is_literal)),
        Term::Call(name, _) => matches!(*name, "true" | "false" | "null"),
        _ => false,
    }
}
