//! Where jobs are kept.

use std::convert::Infallible;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// Where jobs are kept. Printing it never shows a password.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// A SQLite file, worked by one process at a time.
    File(PathBuf),
    /// A `postgres://` URL, worked by any number of processes. It needs the `postgres` feature.
    Postgres(String),
    /// A file that vanishes with the process and keeps no results.
    #[doc(hidden)]
    Temporary,
    /// The same, but never on disk, however large it gets.
    #[doc(hidden)]
    Memory,
}

impl Location {
    /// Reads a `postgres://` or `postgresql://` URL, or else a file's name.
    pub fn parse(text: &str) -> Self {
        match text.split_once("://") {
            Some((scheme, rest))
                if ["postgres", "postgresql"].contains(&&*scheme.to_ascii_lowercase()) =>
            {
                Self::Postgres(format!("postgres://{rest}"))
            }
            _ => Self::File(text.into()),
        }
    }

    /// Refuses libpq's `host=db password=x`, or the same with semicolons, as a file's name.
    #[doc(hidden)]
    pub fn refuse_connection_string(&self) -> Result<(), &'static str> {
        const KEYS: [&str; 8] =
            ["host", "hostaddr", "server", "service", "dbname", "database", "user", "password"];
        let Self::File(name) = self else { return Ok(()) };
        let has_setting = name.to_string_lossy().rsplit('=').skip(1).any(|before| {
            let key = before.trim_end().rsplit([' ', ';', ':']).next().unwrap_or_default();
            KEYS.iter().any(|known| key.eq_ignore_ascii_case(known))
        });
        let advice = "this looks like a database's settings, not a file's name; write them as \
                      postgres://USER:PASSWORD@HOST:PORT/DATABASE";
        if has_setting { Err(advice) } else { Ok(()) }
    }
}

impl FromStr for Location {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self::parse(text))
    }
}

impl From<&str> for Location {
    fn from(text: &str) -> Self {
        Self::parse(text)
    }
}

impl From<String> for Location {
    fn from(text: String) -> Self {
        Self::parse(&text)
    }
}

impl From<&String> for Location {
    fn from(text: &String) -> Self {
        Self::parse(text)
    }
}

impl From<&PathBuf> for Location {
    fn from(path: &PathBuf) -> Self {
        Self::File(path.clone())
    }
}

impl From<&Path> for Location {
    fn from(path: &Path) -> Self {
        Self::File(path.into())
    }
}

impl From<PathBuf> for Location {
    fn from(path: PathBuf) -> Self {
        Self::File(path)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            // A mistyped scheme makes a file's name of a URL, password and all.
            Self::File(path) => f.write_str(&without_login(&path.to_string_lossy())),
            Self::Postgres(url) => f.write_str(&without_login(url)),
            Self::Temporary | Self::Memory => f.write_str("the temporary state"),
        }
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Location({self})")
    }
}

/// Works on the text, since it is the URLs that do not parse which end up in messages.
fn without_login(text: &str) -> String {
    let Some((scheme, rest)) = text.split_once("://") else {
        return text.into();
    };
    let (before_query, query) = rest.split_once('?').unwrap_or((rest, ""));
    if query.contains('@') {
        // The password holds a `?` or the query an `@`: either side may be the secret.
        return format!("{scheme}://…");
    }
    let server = before_query.rsplit('@').next().unwrap_or_default();
    format!("{scheme}://{server}")
}
