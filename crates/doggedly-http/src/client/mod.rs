//! What all HTTP work shares: the client, the redirect rule, headers, variables, text files and the log.

mod body;
pub(crate) mod direct;
pub mod headers;
mod log;
mod options;
pub mod redirect;
pub mod text;
mod tls;
mod variables;

pub use body::{BodyError, read_body, read_prefix};
pub use log::Log;
pub(crate) use options::IDLE_TIMEOUT;
pub use options::{ClientError, ClientOptions, Via};
pub use tls::Tls;
pub use variables::{VariableError, Variables};

/// What went wrong, in the innermost error's words. The outer ones name the library's layers.
pub(crate) fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
