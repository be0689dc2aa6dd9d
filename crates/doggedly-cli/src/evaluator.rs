//! The program as the process in which its own jq expressions are evaluated.

use std::ffi::OsString;

use doggedly_http::jq;
use doggedly_os::process;

use crate::helper;

const ARGUMENT: &str = "--evaluate-jq";

/// Serves as an evaluator if this process is one, and says so. Otherwise tells jq how to start one.
pub fn serve_or_offer(arguments: &[OsString]) -> bool {
    if arguments.get(1..).unwrap_or_default() != [ARGUMENT] {
        jq::isolate_in(|| helper::command(ARGUMENT));
        return false;
    }
    // A crash is the ordinary end of an expression that recurses for ever.
    process::forgo_core_dumps();
    // Its pipes close when the run ends.
    let _ = jq::serve();
    true
}
