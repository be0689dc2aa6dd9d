//! Errors of the standard library and the runtime.

use std::fs::TryLockError;
use std::io::{self, ErrorKind};
use std::ops::RangeInclusive;

use super::DynError;
use crate::{Failure, Kind, Sent};

/// From `WSAHOST_NOT_FOUND` to `WSANO_DATA`. No other system has errors of these numbers.
const WINDOWS_LOOKUP: RangeInclusive<i32> = 11001..=11004;

pub(super) fn recognise(error: &DynError) -> Option<Failure> {
    #[cfg(feature = "tokio")]
    if error.is::<tokio::time::error::Elapsed>() {
        return Some(Failure::of(Kind::ReadTimeout));
    }
    #[cfg(feature = "tower")]
    if error.is::<::tower::timeout::error::Elapsed>() {
        return Some(Failure::of(Kind::ReadTimeout));
    }
    match error.downcast_ref() {
        Some(TryLockError::WouldBlock) => Some(Failure::of(Kind::Conflict)),
        Some(TryLockError::Error(error)) => input_output(error),
        None => input_output(error.downcast_ref()?),
    }
}

fn input_output(error: &io::Error) -> Option<Failure> {
    use ErrorKind::*;
    let unsent = Failure::of(Kind::Connection).with_sent(Sent::No);
    Some(match error.kind() {
        ConnectionRefused | AddrNotAvailable => unsent,
        ConnectionReset
        | ConnectionAborted
        | NotConnected
        | BrokenPipe
        | UnexpectedEof
        | HostUnreachable
        | NetworkUnreachable
        | NetworkDown
        | StaleNetworkFileHandle
        | Interrupted => Failure::of(Kind::Connection),
        // On Unix, a socket's read timeout is `WouldBlock`.
        TimedOut | WouldBlock => Failure::of(Kind::ReadTimeout),
        ResourceBusy | ExecutableFileBusy | Deadlock => Failure::of(Kind::Conflict),
        // A failed name lookup has no kind of its own.
        _ if error.to_string().starts_with("failed to lookup address") => unsent,
        _ if error.raw_os_error().is_some_and(|it| WINDOWS_LOOKUP.contains(&it)) => unsent,
        _ => return None,
    })
}
