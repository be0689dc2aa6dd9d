//! The part of a download that has arrived, kept beside the file it will become.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

use super::TransferError;
use super::flusher::Flusher;
use super::range::Version;
use super::state::StateFile;

/// Where a part's bytes came from. A part without one cannot be continued.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Provenance {
    /// The fingerprint of the URL that was asked for.
    pub url: String,
    /// The fingerprint of the path that served it. A validator says nothing of another path.
    pub served_by: String,
    pub version: Version,
    pub length: Option<u64>,
}

pub(super) struct Partial {
    destination: PathBuf,
    path: PathBuf,
    file: File,
    flusher: Flusher,
    state: StateFile,
    provenance: Option<Provenance>,
    written: u64,
    published: bool,
}

impl Partial {
    pub fn open(destination: &Path) -> Result<Self, TransferError> {
        let destination = behind_links(destination);
        let existing = fs::metadata(&destination).ok();
        let refuse =
            |why: &str| Err(TransferError::Refused(format!("{} {why}", destination.display())));
        if existing.as_ref().is_some_and(|about| !about.is_file())
            || destination.to_string_lossy().ends_with('/')
        {
            return refuse("is not a regular file; give -o the name of a file");
        }
        if destination.parent().is_some_and(|folder| folder != "" && !folder.is_dir()) {
            return refuse("is in a folder that does not exist; create the folder first");
        }
        let (state, provenance) =
            StateFile::open(&destination.with_added_extension("doggedly-state"))?;
        let path = destination.with_added_extension("doggedly-part");
        let open = || {
            let file = OpenOptions::new()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .open(&path)?;
            if let Some(existing) = &existing {
                // Before any byte arrives, since the file may be private.
                let mode = existing.permissions().mode();
                file.set_permissions(fs::Permissions::from_mode(mode & 0o777 | 0o600))?;
            }
            io::Result::Ok((file.metadata()?.len(), file))
        };
        let (written, file) =
            open().map_err(|error| TransferError::unusable("write", &path, &error))?;
        let flusher = Flusher::default();
        Ok(Self { destination, path, file, flusher, state, provenance, written, published: false })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn provenance(&self) -> Option<&Provenance> {
        self.provenance.as_ref()
    }

    /// Whether a file that is not empty has the name already.
    pub fn replaces_content(&self) -> bool {
        self.destination.metadata().is_ok_and(|about| about.len() > 0)
    }

    /// Empties the part for bytes from this source.
    pub fn restart(&mut self, provenance: Option<Provenance>) -> io::Result<()> {
        // In this order, no crash leaves one version's bytes under the other's name.
        if self.provenance.take().is_some() {
            self.state.erase()?;
        }
        if self.written > 0 {
            self.rewind(0)?;
            self.file.sync_data()?;
        }
        if let Some(provenance) = &provenance {
            self.state.save(provenance)?;
        }
        self.provenance = provenance;
        Ok(())
    }

    /// Drops the bytes from this offset on.
    pub fn rewind(&mut self, offset: u64) -> io::Result<()> {
        self.file.set_len(offset)?;
        self.written = offset;
        Ok(())
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        if let Err(error) = self.file.write_all_at(bytes, self.written) {
            // What did fit is as good as the rest.
            self.written = self.file.metadata()?.len();
            return Err(error);
        }
        self.written += bytes.len() as u64;
        self.flusher.wrote(&self.file, bytes.len()).inspect_err(|_| self.distrust())
    }

    /// Gives the whole file its name.
    pub fn publish(&mut self) -> io::Result<()> {
        // Otherwise a power cut could leave the name without all of the bytes.
        self.flusher.finish(&self.file).inspect_err(|_| self.distrust())?;
        if let Ok(replaced) = self.destination.metadata() {
            // The part had to stay writable until now.
            self.file.set_permissions(fs::Permissions::from_mode(
                replaced.permissions().mode() & 0o777,
            ))?;
        }
        fs::rename(&self.path, &self.destination)?;
        self.published = true;
        self.state.clear()
    }

    /// After a failed sync, any of the bytes may be missing from the disk.
    fn distrust(&mut self) {
        self.provenance = None;
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        if !self.published && (self.provenance.is_none() || self.written == 0) {
            let _ = self.state.clear();
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// A link stays a link: it is the file behind it that gets written, even if that is new.
fn behind_links(path: &Path) -> PathBuf {
    const MOST_LINKS: usize = 40;
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    std::iter::successors(Some(path.to_owned()), follow).take(MOST_LINKS).last().unwrap_or_default()
}

/// The SHA-256 of a file. It yields as it goes, so that a signal need not wait for it.
pub(super) async fn sha256(path: &Path) -> io::Result<[u8; 32]> {
    let (mut file, mut hash, mut buffer) =
        (File::open(path)?, Context::new(&SHA256), vec![0; 256 << 10]);
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hash.finish().as_ref().try_into().expect("SHA-256 has 32 bytes")),
            count => hash.update(&buffer[..count]),
        }
        tokio::task::yield_now().await;
    }
}
