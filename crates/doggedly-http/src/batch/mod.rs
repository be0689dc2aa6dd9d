//! A batch of HTTP requests: loading it, sending each try, and keeping the results file whole.
//!
//! What is sent when is decided in `doggedly-queue`, which calls the [`Sender`] for each try.

mod accepted;
mod arriving;
mod carried;
mod charset;
mod command_masks;
mod credentials;
mod disguised;
mod embedding;
mod expect;
mod failed_lines;
mod following;
mod history;
mod hosts;
mod judging;
mod kept;
mod link;
mod load;
mod masks;
mod not_json;
mod outdated;
mod page;
mod planner;
mod record;
mod redo;
mod result;
mod results_file;
mod resume;
mod rewritten;
mod route;
pub(crate) mod save;
mod saved_bodies;
mod saved_echoes;
mod send_error;
mod sender;
mod sieve;
mod step;
mod token;
mod twins;

pub use carried::CurrentRows;
pub use command_masks::CommandMasks;
pub use credentials::Credentials;
pub use expect::Expect;
pub use failed_lines::{FailedLines, command_row};
pub use following::{DEFAULT_MAX_PAGES, Following, Source};
pub use hosts::{Host, Hosts};
pub use judging::Judging;
pub use kept::Kept;
pub use load::{
    Changes, Input, LoadError, Loading, Origin, column_types, digest, has_input, load, polls,
    runs_commands,
};
pub use masks::Masks;
pub use outdated::redo_outdated;
pub use planner::Planner;
pub use redo::{Choice, Redone, redo};
pub use result::{Altered, is_riddled_with_controls, response_line};
pub use results_file::{
    Repair, ResultsError, ResultsFile, check_results_file, reconcile, replace_results_file,
    results_in,
};
pub use save::{SaveDir, damaged_files};
pub use saved_bodies::SavedBodies;
pub use sender::{DEFAULT_MAX_BODY, Sender, SenderSettings};
pub use token::{Token, TokenError};
