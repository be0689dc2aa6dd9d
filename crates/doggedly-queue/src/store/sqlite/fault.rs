//! SQLite's errors, in words for the user.

use std::io;
use std::path::PathBuf;

use rusqlite::{ErrorCode, ffi};

use crate::error::StoreError;

/// An error that has yet to be told where it happened.
pub(super) enum Fault {
    Sqlite(rusqlite::Error),
    Other(String),
    Known(StoreError),
    /// The log cannot take the outcomes of any more attempts.
    NoRoom(io::Error),
    /// Results in this bulk file are not as they were written. With their jobs' ids, where known.
    Damaged(PathBuf, Vec<String>),
}

pub(super) type Outcome<T> = Result<T, Fault>;

impl From<rusqlite::Error> for Fault {
    fn from(error: rusqlite::Error) -> Self {
        Self::Sqlite(error)
    }
}

impl From<rusqlite::types::FromSqlError> for Fault {
    fn from(error: rusqlite::types::FromSqlError) -> Self {
        damaged(error)
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Other(error.to_string())
    }
}

impl From<StoreError> for Fault {
    fn from(error: StoreError) -> Self {
        Self::Known(error)
    }
}

pub(super) fn damaged(error: impl std::fmt::Display) -> Fault {
    Fault::Other(format!("the file is damaged ({error}); restore it, or remove it to start again"))
}

/// The damaged results that a walk has passed over, so that they cost no others.
#[derive(Default)]
pub(super) struct Skipped(Option<PathBuf>, Vec<String>);

impl Skipped {
    /// Takes what came of reading a job's result and showing it to a visitor.
    pub fn visited(&mut self, id: &str, visited: Outcome<io::Result<()>>) -> Outcome<()> {
        let Err(Fault::Damaged(file, _)) = visited else {
            return Ok(visited?.map_err(StoreError::Output)?);
        };
        self.0 = Some(file);
        self.1.push(id.to_owned());
        Ok(())
    }

    pub fn finish(self) -> Outcome<()> {
        self.0.map_or(Ok(()), |file| Err(Fault::Damaged(file, self.1)))
    }
}

impl Fault {
    pub fn is_failed_sync(&self) -> bool {
        let Self::Sqlite(error) = self else { return false };
        error.sqlite_error().is_some_and(|it| it.extended_code.get() == ffi::SQLITE_IOERR_FSYNC)
    }

    pub fn failed_sync(cause: impl std::fmt::Display) -> Self {
        Self::Other(format!(
            "cannot sync it ({cause}); check the disk and its free space, then run the same command again"
        ))
    }

    pub fn at(self, place: &str) -> StoreError {
        let cause = match self {
            Self::Known(error) => return error,
            Self::Damaged(file, ids) => return StoreError::Damaged { file, ids },
            Self::Other(cause) => cause,
            Self::NoRoom(error) => format!(
                "no room for more outcomes ({error}); make room on the disk, then run the same command again"
            ),
            Self::Sqlite(ref error) if self.is_failed_sync() => {
                return Self::failed_sync(error).at(place);
            }
            Self::Sqlite(error) => match error.sqlite_error_code() {
                Some(ErrorCode::DatabaseCorrupt) => return damaged(error).at(place),
                Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure) => {
                    format!("{error}; make room on the disk, then run the same command again")
                }
                Some(ErrorCode::CannotOpen | ErrorCode::ReadOnly) => {
                    format!("{error}; check that you may write to the file and to its folder")
                }
                _ => error.to_string(),
            },
        };
        StoreError::Storage { place: place.into(), cause }
    }
}
