//! A thread that moves a try's input or output, and stops when the try is over.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::AsFd;
use std::thread::JoinHandle;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// The size that our pipes are given, and so of a read. At the usual 64 KiB, much of the time goes
/// into waking the other end.
pub const CHUNK: usize = 256 << 10;

pub struct Pump<T> {
    thread: JoinHandle<T>,
    running: PipeWriter,
}

impl<T: Send + 'static> Pump<T> {
    pub fn start(work: impl FnOnce(&Until) -> T + Send + 'static) -> io::Result<Self> {
        let (over, running) = io::pipe()?;
        let thread = std::thread::Builder::new().spawn(move || work(&Until(over)))?;
        Ok(Self { thread, running })
    }

    pub fn finish(self) -> T {
        drop(self.running);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

/// Waits that give up, returning false, once the try is over.
pub struct Until(PipeReader);

impl Until {
    pub fn readable(&self, file: impl AsFd) -> io::Result<bool> {
        self.wait(PollFd::new(file.as_fd(), PollFlags::POLLIN))
    }

    pub fn writable(&self, file: impl AsFd) -> io::Result<bool> {
        self.wait(PollFd::new(file.as_fd(), PollFlags::POLLOUT))
    }

    fn wait(&self, file: PollFd) -> io::Result<bool> {
        let mut both = [PollFd::new(self.0.as_fd(), PollFlags::POLLIN), file];
        loop {
            match poll(&mut both, PollTimeout::NONE) {
                Err(Errno::EINTR) => {}
                result => return Ok(result.map(|_| both[0].any() == Some(false))?),
            }
        }
    }
}

/// What can be done with a file this instant.
pub fn readiness(file: impl AsFd, wanted: PollFlags) -> PollFlags {
    let mut one = [PollFd::new(file.as_fd(), wanted)];
    while poll(&mut one, PollTimeout::ZERO) == Err(Errno::EINTR) {}
    one[0].revents().unwrap_or(PollFlags::empty())
}

/// Waits for room in a stream that another program, as Node.js does, has made non-blocking.
pub struct Patient<'a>(pub &'a File);

impl Write for Patient<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match self.0.write(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let mut room = [PollFd::new(self.0.as_fd(), PollFlags::POLLOUT)];
                    poll(&mut room, PollTimeout::NONE)?;
                }
                result => return result,
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
