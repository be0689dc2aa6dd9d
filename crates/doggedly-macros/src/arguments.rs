//! Reads the attribute's arguments, and has the engine check the policy among them.

use doggedly_core::Settings;
use quote::ToTokens;
use syn::parse::{Parse, ParseStream};
use syn::punctuated::Punctuated;
use syn::{Error, Expr, Ident, Lit, Result, Token};

/// The arguments that become the method of the same name.
const RULES: [&str; 7] =
    ["when", "until", "classify", "classify_ok", "fallback", "on_retry", "on_give_up"];

#[derive(Default)]
pub struct Arguments {
    pub settings: Settings,
    pub policy: Option<Expr>,
    pub upstream: Option<Expr>,
    pub rules: Vec<(Ident, Expr)>,
}

struct Argument {
    key: Punctuated<Ident, Token![.]>,
    value: Expr,
}

impl Argument {
    fn name(&self) -> String {
        self.key.iter().map(Ident::to_string).collect::<Vec<_>>().join(".")
    }

    fn set(&self, settings: &mut Settings) -> Result<()> {
        let text = text(&self.value);
        match (settings.set(&self.name(), text.as_deref().unwrap_or("")), text) {
            (Err(error), _) if error.is_unknown_key() => Err(Error::new_spanned(&self.key, error)),
            (_, None) => Err(Error::new_spanned(
                &self.value,
                "give a literal such as 5 or \"250ms\"; for other values, use `policy = ...`",
            )),
            (outcome, _) => outcome.map_err(|error| Error::new_spanned(&self.value, error)),
        }
    }
}

impl Parse for Argument {
    fn parse(input: ParseStream<'_>) -> Result<Argument> {
        let key = Punctuated::parse_separated_nonempty(input)?;
        input.parse::<Token![=]>()?;
        Ok(Argument { key, value: input.parse()? })
    }
}

impl Parse for Arguments {
    fn parse(input: ParseStream<'_>) -> Result<Arguments> {
        let given = Punctuated::<Argument, Token![,]>::parse_terminated(input)?;
        let mut arguments = Arguments::default();
        let (mut names, mut keys) = (Vec::new(), Vec::new());
        for argument in given {
            let name = argument.name();
            if names.contains(&name) {
                return Err(Error::new_spanned(&argument.key, format!("`{name}` is given twice")));
            }
            match name.as_str() {
                "policy" => arguments.policy = Some(argument.value),
                "upstream" => arguments.upstream = Some(argument.value),
                rule if RULES.contains(&rule) => {
                    arguments.rules.push((argument.key[0].clone(), argument.value))
                }
                _ => {
                    argument.set(&mut arguments.settings)?;
                    keys.push(argument);
                }
            }
            names.push(name);
        }
        let Some(first) = keys.first() else { return Ok(arguments) };
        if arguments.policy.is_some() {
            let problem = "`policy` is given too; set this key on that policy instead";
            return Err(Error::new_spanned(&first.key, problem));
        }
        if let Err(error) = arguments.settings.build() {
            // The engine's message starts with the key at fault.
            let blamed =
                keys.iter().find(|key| error.to_string().starts_with(&format!("{}:", key.name())));
            return Err(Error::new_spanned(&blamed.unwrap_or(first).value, error));
        }
        Ok(arguments)
    }
}

/// A literal as a flag would spell it. `250ms` is a number with a suffix, and needs no quotes.
fn text(value: &Expr) -> Option<String> {
    match value {
        Expr::Lit(literal) => match &literal.lit {
            Lit::Str(text) => Some(text.value()),
            Lit::Int(_) | Lit::Float(_) | Lit::Bool(_) => {
                Some(literal.to_token_stream().to_string().replace('_', ""))
            }
            _ => None,
        },
        Expr::Array(list) => {
            Some(list.elems.iter().map(text).collect::<Option<Vec<_>>>()?.join(","))
        }
        Expr::Group(group) => text(&group.expr),
        Expr::Unary(negative) if matches!(negative.op, syn::UnOp::Neg(_)) => {
            Some(format!("-{}", text(&negative.expr)?))
        }
        _ => None,
    }
}
