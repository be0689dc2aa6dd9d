//! What all HTTP work shares: the client, the redirect rule, headers, variables and text files.

mod body;
pub mod headers;
mod options;
pub mod redirect;
pub mod text;
mod tls;
mod variables;

pub use body::{BodyError, read_body, read_prefix};
pub use options::{ClientError, ClientOptions, Via};
pub use tls::Tls;
pub use variables::{VariableError, Variables};
