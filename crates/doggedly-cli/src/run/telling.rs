//! What stderr and the log are told of a try.

use std::io;
use std::time::SystemTime;

use doggedly_core::{FinalState, Kind, Next, Reason, Record};
use nix::sys::signal::Signal;

use super::processes::Ending;
use super::{Run, Tried};
use crate::common::progress::say;
use crate::common::words;
use crate::limits::to_allow_more;

impl Run<'_> {
    /// Puts a try on record. It has a verdict if it failed.
    pub(super) fn tell(&self, tried: &Tried, verdict: Option<(Kind, Next)>) -> io::Result<()> {
        let (error_type, next) = verdict.unzip();
        if let Some(message) = self.message(tried, next).filter(|_| !self.args.quiet) {
            say(&message);
        }
        let Some((log, id)) = &self.log else {
            return Ok(());
        };
        log.write(&Record {
            time: SystemTime::now(),
            request_id: id.into(),
            endpoint: (&self.name).into(),
            error_type,
            attempt: tried.number,
            wait_ms: next.map_or(0, |next| next.wait().as_millis() as u64),
            elapsed_ms: tried.elapsed.as_millis() as u64,
            final_state: next.map_or(FinalState::Done, Next::final_state),
            ..Record::default()
        });
        log.flush()
    }

    fn message(&self, tried: &Tried, next: Option<Next>) -> Option<String> {
        let Tried { number, obstacle, .. } = tried;
        let Some(next) = next else {
            return (*number > 1).then(|| format!("{} succeeded on try {number}", self.name));
        };
        let happened = match tried.ending {
            Ending::Exited(status) => format!("exited with {status}"),
            Ending::Killed(number) => match Signal::try_from(number) {
                Ok(signal) => format!("was killed by {signal}"),
                Err(_) => format!("was killed by signal {number}"),
            },
            Ending::TimedOut => format!("timed out after {}", words::duration(tried.elapsed)),
        };
        let follows = match (next, obstacle) {
            (Next::Stop(Reason::Cancelled), _) => return None,
            _ if tried.unread => return None,
            (Next::Retry { wait }, _) => format!("trying again in {}", words::duration(wait)),
            (Next::Stop(Reason::Unsafe), Some(obstacle)) => {
                format!("no retry (unsafe): {obstacle}")
            }
            (Next::Stop(Reason::Permanent), _) if !tried.ending.is_unrunnable() => {
                "no retry (permanent): neither --if-exit nor --if-output matches".to_owned()
            }
            (Next::Stop(reason @ (Reason::Permanent | Reason::Unsafe)), _) => {
                format!("no retry ({reason})")
            }
            (Next::Stop(reason), _) => format!("giving up ({reason}){}", to_allow_more(reason)),
        };
        Some(format!("{} {happened} on try {number}; {follows}", self.name))
    }
}
