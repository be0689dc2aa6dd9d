//! Turning a file of URLs, requests or rows into requests.
//!
//! A [`Reader`] yields each job's [`Row`] in a stored form, and a [`Plan`] makes the [`Request`]
//! from it: once to check the input, and again for each try. So neither a variable's value nor a
//! header given as a flag is ever stored.

mod audience;
mod column_types;
pub(crate) mod credentials;
mod file_name;
pub(crate) mod form;
mod json;
pub(crate) mod json_parts;
mod json_scan;
mod lines;
mod parquet;
mod plan;
pub(crate) mod pointer;
mod quotes;
mod reader;
mod request;
mod row;
mod table;
mod template;
mod urls;

pub use column_types::{ColumnType, ColumnTypes};
pub(crate) use json::quoted;
pub use json::unquoted;
pub(crate) use json_scan::Unbreaker;
pub use json_scan::{MAX_JSON_DEPTH, is_json, nests_too_deeply};
pub use lines::MAX_LINE_BYTES;
pub use parquet::is_parquet;
pub use plan::{Flags, Plan};
pub use reader::{Dialect, Reader};
pub use request::{Identity, MAX_ID_BYTES, MAX_URL_BYTES, Request};
pub use row::{Members, Row};
pub(crate) use row::{WHOLE_ROW, leads_to, same_name};
pub use template::Braced;
pub(crate) use template::{Context, RESERVED};
pub use urls::HttpUrl;

/// What is wrong with a flag or a row, and what to do about it. It never quotes a whole row or URL.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

impl Invalid {
    /// With this message.
    pub fn new(message: impl ToString) -> Self {
        Self(message.to_string())
    }

    /// Says on which line of the input this is.
    pub fn at(self, line: u64) -> InputError {
        InputError::Line { line, cause: self }
    }
}

/// Why the input cannot be used. The caller adds its name.
#[derive(Debug, thiserror::Error)]
pub enum InputError {
    /// One line is wrong.
    #[error("line {line}: {cause}")]
    Line {
        /// Counted from 1.
        line: u64,
        /// What is wrong with it.
        cause: Invalid,
    },
    /// This line is so long that there is no reading on.
    #[error("line {0}: longer than the limit of {limit} MiB; put one job on each line", limit = MAX_LINE_BYTES >> 20)]
    TooLong(u64),
    /// The input as a whole is wrong.
    #[error(transparent)]
    Whole(#[from] Invalid),
    /// The input cannot be read.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// Returns an [`Invalid`] with this formatted message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::input::Invalid(format!($($message)*)).into())
    };
}
use refuse;
