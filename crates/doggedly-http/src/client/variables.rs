//! `${VARIABLE}` in flags and configuration, and the secrets that it brings in.

use std::collections::BTreeMap;
use std::env;

/// Why a `${VARIABLE}` could not be expanded.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum VariableError {
    /// The environment has no such variable.
    #[error("the variable {0} is not set; export it and run the command again")]
    Unset(String),
    /// An empty value is how a missing secret usually shows in CI.
    #[error("the variable {0} is empty; give it a value and run the command again")]
    Empty(String),
    /// The value is not Unicode.
    #[error("the variable {0} is not UTF-8 text; set it again")]
    NotText(String),
    /// `${` is not followed by a name and `}`.
    #[error(
        "`${{` must be followed by a variable's name and `}}`; write `$${{` for the characters themselves"
    )]
    Malformed,
}

/// Reads variables from the environment and remembers their values, each of which is a secret.
#[derive(Clone, Default)]
pub struct Variables {
    values: BTreeMap<String, String>,
}

impl Variables {
    /// The value of one variable.
    pub fn get(&mut self, name: &str) -> Result<String, VariableError> {
        let value = env::var(name).map_err(|error| match error {
            env::VarError::NotPresent => VariableError::Unset(name.to_owned()),
            env::VarError::NotUnicode(_) => VariableError::NotText(name.to_owned()),
        })?;
        // A value read from a file or a Windows `.env` often keeps its line ending.
        let value = value.trim_end_matches(['\r', '\n']);
        if value.is_empty() {
            return Err(VariableError::Empty(name.to_owned()));
        }
        self.values.insert(name.to_owned(), value.to_owned());
        Ok(value.to_owned())
    }

    /// `text` with each `${NAME}` replaced by its value, and each `$${` by `${`.
    pub fn expand(&mut self, text: &str) -> Result<String, VariableError> {
        let mut expanded = String::with_capacity(text.len());
        self.walk(text, |piece, _| expanded.push_str(piece))?;
        Ok(expanded)
    }

    /// Shows `visit` the pieces of the expanded text in order, each with the name of the variable
    /// whose value it is, for callers that escape or must not interpret those.
    pub fn walk(
        &mut self,
        mut text: &str,
        mut visit: impl FnMut(&str, Option<&str>),
    ) -> Result<(), VariableError> {
        while let Some((before, after)) = text.split_once("${") {
            visit(before, None);
            if before.ends_with('$') {
                visit("{", None);
                text = after;
                continue;
            }
            let (name, rest) = after.split_once('}').ok_or(VariableError::Malformed)?;
            if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
                return Err(VariableError::Malformed);
            }
            visit(&self.get(name)?, Some(name));
            text = rest;
        }
        visit(text, None);
        Ok(())
    }

    /// Every value read so far. Give them all to the redactor.
    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        self.values.values().map(String::as_str)
    }

    /// Every variable read so far, by name and value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.values.iter().map(|(name, value)| (&**name, &**value))
    }
}
