//! Keeping state files safe across `fork`.
//!
//! SQLite notes in the process's memory which locks it holds on a file. A child inherits the notes
//! but not the locks, so even a new connection of its own would go unprotected. The child must
//! first close the connections it inherited, and that is safe only if none was in use.

use std::sync::{Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak};

use super::Store;

type File = Weak<Mutex<Box<dyn Store>>>;

static IN_USE: RwLock<()> = RwLock::new(());
static FILES: Mutex<Vec<File>> = Mutex::new(Vec::new());

/// Holds every state file of the process still while it forks. The parent just drops it.
#[must_use]
pub struct Forking(#[expect(dead_code, reason = "held, never read")] RwLockWriteGuard<'static, ()>);

impl Forking {
    /// Waits for the transactions under way, and keeps new ones from starting.
    pub fn prepare() -> Self {
        Self(IN_USE.write().unwrap_or_else(PoisonError::into_inner))
    }

    /// Lets go of the parent's files. The child may then open them itself, but must neither use
    /// nor drop the batches and queues that it inherited.
    pub fn in_child(self) {
        let files = std::mem::take(&mut *FILES.lock().unwrap_or_else(PoisonError::into_inner));
        for store in files.iter().filter_map(Weak::upgrade) {
            store.lock().unwrap_or_else(PoisonError::into_inner).disown();
        }
    }
}

/// Delays a fork for as long as it is held.
pub(super) fn not_now() -> RwLockReadGuard<'static, ()> {
    IN_USE.read().unwrap_or_else(PoisonError::into_inner)
}

/// For a thread that another holder may be waiting for, and that must not queue behind a fork.
pub(super) fn not_now_unless_waiting() -> Option<RwLockReadGuard<'static, ()>> {
    IN_USE.try_read().ok()
}

pub(super) fn register(file: File) {
    let mut files = FILES.lock().unwrap_or_else(PoisonError::into_inner);
    files.retain(|file| file.strong_count() > 0);
    files.push(file);
}
