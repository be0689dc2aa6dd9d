//! The flag to reach for when a policy's limit has ended the work.

use doggedly_core::Reason;

/// The end of a message, from its semicolon on; empty if the reason is no limit.
pub fn to_allow_more(reason: Reason) -> &'static str {
    match reason {
        Reason::Attempts => "; --attempts allows more",
        Reason::Deadline => "; --deadline allows longer",
        Reason::RetryAfterTooLong => "; come back later, or raise --max-retry-after",
        _ => "",
    }
}
