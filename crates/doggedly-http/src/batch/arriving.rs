//! Bodies on their way in, and the memory that they and their lines share.
//!
//! A large body that finds no room goes to a temporary file. But while others arrive as fast as they
//! can be dealt with, it is quicker to leave it unread until its turn comes.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::mem;
use std::ops::Deref;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{Mutex, Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout_at};

use super::embedding::capacity_for;

/// A body of this size needs no room.
const OWN_BYTES: u64 = 256 << 10;
/// The room for bodies, and that for lines. A larger one takes it all.
const ROOM_BYTES: u64 = 24 << 20;
const LINES_BYTES: u64 = 16 << 20;
/// The memory of a longer line is used again. The allocator would give it back to the system, and
/// getting each page anew takes as long as making the line.
const REUSED_BYTES: usize = 16 << 20;
/// A body that comes slowly stays in memory up to this size.
const SLOW_BYTES: u64 = 8 << 20;
/// Bodies are fast while a byte comes at least this often, in nanoseconds: 100 MB a second.
const FAST_NANOS: u64 = 10;
/// They may pause for this long.
const PAUSE: Duration = Duration::from_millis(200);
/// The longest that a body is left unread. Servers hang up on a reader that takes a minute.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

pub(super) struct Room {
    /// The bytes that bodies hold or expect.
    taken: Cell<u64>,
    freed: Notify,
    /// Held by the first of those that wait.
    turn: Mutex<()>,
    /// When the bodies in memory will have paused for too long.
    fast_until: Cell<Instant>,
    /// How many large bodies are whole, and so wait only for us.
    whole: Cell<u32>,
    /// The last body's size, which one that announces none is expected to have.
    last_bytes: Cell<u64>,
    /// A permit for each byte. They are given back on the thread that stores the lines.
    lines: Arc<Semaphore>,
    spare: Spare,
}

/// The memory of the last long line, from when that is stored until another body needs room.
#[derive(Clone, Default)]
struct Spare(Arc<std::sync::Mutex<Vec<u8>>>);

impl Spare {
    fn replace(&self, bytes: Vec<u8>) -> Vec<u8> {
        mem::replace(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner), bytes)
    }

    /// Room for a body of this length and its line. The spare is used for it, or else freed.
    fn memory_for(&self, length: u64) -> Vec<u8> {
        let (wanted, mut bytes) = (capacity_for(length as usize), self.replace(Vec::new()));
        bytes.clear();
        if !(wanted..=wanted.saturating_add(wanted / 4)).contains(&bytes.capacity()) {
            bytes = Vec::new();
            // Only the server may have said so, and it may be more than there is.
            let _ = bytes.try_reserve_exact(wanted);
        }
        bytes
    }
}

impl Room {
    pub fn new() -> Self {
        Self {
            taken: Cell::new(0),
            freed: Notify::new(),
            turn: Mutex::new(()),
            fast_until: Cell::new(Instant::now()),
            whole: Cell::new(0),
            last_bytes: Cell::new(0),
            lines: Arc::new(Semaphore::new(LINES_BYTES as usize)),
            spare: Spare::default(),
        }
    }

    /// Starts a body that is said to be this long, and must have come by the `deadline`.
    pub fn begin(&self, announced: Option<u64>, deadline: Option<Instant>) -> Arriving<'_> {
        let bytes = announced.filter(|length| *length <= OWN_BYTES).unwrap_or(0);
        let bytes = Vec::with_capacity(capacity_for(bytes as usize));
        let share = Share { room: self, bytes: 0, is_whole: false };
        let body = Body { share, bytes };
        Arriving { body, announced, deadline, earlier: None, had_turn: None, may_spill: true }
    }

    fn is_fast(&self) -> bool {
        self.whole.get() > 0 || Instant::now() < self.fast_until.get()
    }

    fn count_progress(&self, bytes: u64) {
        let (now, earned) =
            (Instant::now(), Duration::from_nanos(bytes.saturating_mul(FAST_NANOS)));
        self.fast_until.update(|until| (until.max(now) + earned).min(now + PAUSE));
    }

    /// Waits for room for as long as those that have it are fast, and says whether there is any.
    async fn wait_for(&self, bytes: u64) -> bool {
        let _turn = self.turn.lock().await;
        if self.taken.get() == 0 {
            // Nothing says yet that they are slow.
            self.count_progress(bytes);
        }
        while self.taken.get() > 0 && self.taken.get().saturating_add(bytes) > ROOM_BYTES {
            if !self.is_fast() {
                return false;
            }
            tokio::select! {
                () = self.freed.notified() => {}
                () = sleep(PAUSE / 4) => {}
            }
        }
        true
    }
}

/// What one body has taken of the room.
struct Share<'a> {
    room: &'a Room,
    bytes: u64,
    is_whole: bool,
}

impl Share<'_> {
    fn set(&mut self, bytes: u64) {
        let before = mem::replace(&mut self.bytes, bytes);
        self.room.taken.update(|taken| taken - before + bytes);
        if bytes < before {
            self.room.freed.notify_one();
        }
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        if self.is_whole {
            self.room.whole.update(|whole| whole - 1);
            self.room.count_progress(self.bytes);
        }
        self.set(0);
    }
}

/// A body so far.
pub(super) struct Arriving<'a> {
    /// Its latest bytes.
    body: Body<'a>,
    announced: Option<u64>,
    deadline: Option<Instant>,
    /// A file, and how many bytes of it are the start of the body.
    earlier: Option<(File, u64)>,
    /// Whether it was given room, once it has asked.
    had_turn: Option<bool>,
    may_spill: bool,
}

impl<'a> Arriving<'a> {
    pub async fn push(&mut self, piece: &[u8]) {
        let (room, length) = (self.body.share.room, (self.body.len() + piece.len()) as u64);
        if self.had_turn.is_none() && length.max(self.announced.unwrap_or(0)) > OWN_BYTES {
            self.had_turn = Some(Box::pin(self.take_turn(length)).await);
        }
        if let Some(had_turn) = self.had_turn {
            let share = &mut self.body.share;
            share.set(share.bytes.max(length));
            let must_spill = match had_turn && room.is_fast() {
                true => room.taken.get() > share.bytes.max(2 * ROOM_BYTES),
                false => {
                    length.max(self.announced.unwrap_or(0)) > SLOW_BYTES
                        || (room.taken.get() > ROOM_BYTES && length >= share.bytes)
                }
            };
            if self.may_spill && (self.earlier.is_some() || (must_spill && length > OWN_BYTES)) {
                // An answer must not be lost for want of a temporary file. Its own limit still holds.
                self.may_spill = self.spill(piece).is_ok();
                if self.may_spill {
                    return;
                }
            } else if had_turn {
                room.count_progress(piece.len() as u64);
            }
        }
        self.body.bytes.extend_from_slice(piece);
    }

    async fn take_turn(&mut self, length: u64) -> bool {
        let (room, now) = (self.body.share.room, Instant::now());
        let expected = self.announced.unwrap_or(room.last_bytes.get()).max(length);
        let patience = self.deadline.map_or(LONGEST_WAIT, |end| LONGEST_WAIT.min((end - now) / 2));
        let has_room = timeout_at(now + patience, room.wait_for(expected)).await == Ok(true);
        if has_room {
            self.body.share.set(expected);
            let start = mem::replace(&mut self.body.bytes, room.spare.memory_for(expected));
            self.body.bytes.extend(start);
        }
        has_room
    }

    fn spill(&mut self, piece: &[u8]) -> io::Result<()> {
        let (file, length) = match &mut self.earlier {
            Some(earlier) => earlier,
            none => none.insert((tempfile::tempfile()?, 0)),
        };
        file.write_all(&self.body).and_then(|()| file.write_all(piece))?;
        *length += (mem::take(&mut self.body.bytes).len() + piece.len()) as u64;
        self.body.share.set(0);
        Ok(())
    }

    pub async fn whole(self) -> io::Result<Body<'a>> {
        let Self { mut body, earlier, had_turn, .. } = self;
        let room = body.share.room;
        if let Some((mut file, length)) = earlier {
            body.share.set(0);
            // Slow bodies hold little, and one that is whole need not wait for them.
            Box::pin(room.wait_for(length)).await;
            let memory = room.spare.memory_for(length + body.len() as u64);
            let latest = mem::replace(&mut body.bytes, memory);
            let read = file.rewind().and_then(|()| file.take(length).read_to_end(&mut body.bytes));
            read.map_err(explain)?;
            body.bytes.extend(latest);
        }
        if had_turn.is_some() {
            room.last_bytes.set(body.len() as u64);
            room.whole.update(|whole| whole + 1);
            body.share.is_whole = true;
            body.share.set(body.len() as u64);
        }
        Ok(body)
    }
}

/// A body in memory.
pub(super) struct Body<'a> {
    bytes: Vec<u8>,
    share: Share<'a>,
}

impl Deref for Body<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Body<'_> {
    pub fn into_vec(self) -> Vec<u8> {
        self.bytes
    }

    /// Gives its bytes to `make`, and waits until enough earlier lines have been stored for there to
    /// be room for this one. The line keeps its room for as long as it is in memory.
    pub async fn into_line(self, make: impl FnOnce(Vec<u8>) -> Vec<u8>) -> Bytes {
        let (line, Share { room, bytes, is_whole }) = (make(self.bytes), &self.share);
        if !is_whole {
            return line.into();
        }
        let taken = room.lines.clone().acquire_many_owned(LINES_BYTES.min(*bytes) as u32);
        let _room = Box::pin(taken).await.expect("it is never closed");
        Bytes::from_owner(Line { line, spare: room.spare.clone(), _room })
    }
}

struct Line {
    line: Vec<u8>,
    spare: Spare,
    _room: OwnedSemaphorePermit,
}

impl Drop for Line {
    fn drop(&mut self) {
        if self.line.capacity() > REUSED_BYTES {
            self.spare.replace(mem::take(&mut self.line));
        }
    }
}

impl AsRef<[u8]> for Line {
    fn as_ref(&self) -> &[u8] {
        &self.line
    }
}

fn explain(error: io::Error) -> io::Error {
    let place = std::env::temp_dir().display().to_string();
    let advice = "set TMPDIR, lower -c or use --save";
    io::Error::new(
        error.kind(),
        format!("cannot read a large body back from {place}: {error}; {advice}"),
    )
}
