//! Signals: during a try they are the command's to answer, and between tries they end the run.

use std::io;
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use nix::sys::signal::Signal::{self, *};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::os;

const PASSED_ON: [Signal; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];

#[derive(Clone, Copy)]
pub struct Received {
    pub signal: Signal,
    pub from_terminal: bool,
}

impl Received {
    /// Whether it asks for the work to stop.
    pub fn is_stop(self) -> bool {
        matches!(self.signal, SIGHUP | SIGINT | SIGQUIT | SIGTERM)
    }

    /// The exit status of a run that this signal ended.
    pub fn status(self) -> u8 {
        if self.signal == SIGINT && self.from_terminal {
            // A shell leaves its loop or script on Ctrl-C only if the command died of it.
            let _ = signal_hook::low_level::emulate_default_handler(SIGINT as i32);
        }
        128 + self.signal as u8
    }
}

pub struct Signals {
    received: Receiver<Received>,
    in_try: Arc<Mutex<bool>>,
}

impl Signals {
    pub fn watch() -> io::Result<Self> {
        let wanted =
            PASSED_ON.into_iter().filter(|signal| !os::is_ignored(*signal)).chain([SIGCHLD]);
        let mut signals = SignalsInfo::<WithRawSiginfo>::new(wanted.map(|signal| signal as i32))?;
        let (sender, received) = channel();
        let in_try = Arc::new(Mutex::new(false));
        let shared = in_try.clone();
        std::thread::Builder::new().spawn(move || {
            for info in signals.forever() {
                let Ok(signal) = Signal::try_from(info.si_signo) else {
                    continue;
                };
                let received = Received { signal, from_terminal: os::is_from_terminal(&info) };
                let in_try = shared.lock().unwrap_or_else(PoisonError::into_inner);
                if *in_try {
                    let _ = sender.send(received);
                } else if received.is_stop() {
                    // The main thread may be asleep, or stuck writing to a full pipe.
                    std::process::exit(received.status().into());
                }
            }
        })?;
        Ok(Self { received, in_try })
    }

    pub fn enter_try(&self) {
        *self.in_try.lock().unwrap_or_else(PoisonError::into_inner) = true;
    }

    /// Returns a request to stop that came too late for the command.
    pub fn leave_try(&self) -> Option<Received> {
        *self.in_try.lock().unwrap_or_else(PoisonError::into_inner) = false;
        self.received.try_iter().filter(|received| received.is_stop()).last()
    }

    /// The next signal of this try, `SIGCHLD` included, unless the time runs out.
    pub fn next(&self, within: Duration) -> Option<Received> {
        self.received.recv_timeout(within).ok()
    }
}
