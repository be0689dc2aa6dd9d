//! `--save`: a file for each body, which appears under its name only when it is whole.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::{mem, thread};

use http::HeaderValue;
use mime2ext::mime2ext;
use tokio::sync::oneshot;
use url::Url;
use xxhash_rust::xxh3::xxh3_64;

/// Leaves room for a hash and an extension in the 255 bytes that file systems allow.
const LONGEST_STEM: usize = 200;

/// So much of a body is gathered for one write.
const WRITE_BYTES: usize = 128 << 10;

type Errand = Box<dyn FnOnce() + Send>;

/// The directory that bodies are saved in. A file's name is its job's id and an extension.
pub struct SaveDir {
    path: PathBuf,
    /// To the thread that writes, so that the disk holds up no request. There is only one, as
    /// more would queue for the directory's lock.
    errands: mpsc::Sender<Errand>,
}

impl SaveDir {
    /// Creates the directory if need be, and checks that it can be written.
    pub fn create(path: &Path) -> io::Result<Self> {
        let check = fs::create_dir_all(path).and_then(|()| tempfile::tempfile_in(path));
        check.map_err(|error| explain(path, &error))?;
        let (errands, incoming) = mpsc::channel::<Errand>();
        thread::Builder::new().spawn(|| incoming.into_iter().for_each(|errand| errand()))?;
        Ok(Self { path: path.to_owned(), errands })
    }

    /// How many files the directory holds.
    pub fn files(&self) -> io::Result<u64> {
        Ok(fs::read_dir(&self.path)?.count() as u64)
    }

    /// A check that refuses an id whose file is in the directory now.
    pub fn guard(&self) -> io::Result<impl Fn(&str) -> io::Result<()>> {
        let mut taken = HashSet::new();
        for entry in fs::read_dir(&self.path)? {
            let name = entry?.file_name();
            taken.extend(Path::new(&name).file_stem().map(|stem| xxh3_64(stem.as_encoded_bytes())));
        }
        Ok(move |id: &str| {
            if taken.is_empty() || !taken.contains(&xxh3_64(stem(id).as_bytes())) {
                return Ok(());
            }
            Err(io::Error::other(format!(
                "{} already has a file for the id {id:?}; give --save another directory, or add --fresh to overwrite it",
                self.path.display()
            )))
        })
    }

    /// Starts a job's file. What a killed run left of it is replaced.
    pub(super) fn begin(&self, id: &str) -> Saving<'_> {
        Saving { directory: self, stem: stem(id), gathered: Vec::new(), begun: None }
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (reply, outcome) = oneshot::channel();
        // An errand that is lost shows as a missing reply.
        let _ = self.errands.send(Box::new(|| drop(reply.send(work()))));
        outcome.await.map_err(io::Error::other)?.map_err(|error| explain(&self.path, &error))
    }
}

/// A body that is being saved.
pub(super) struct Saving<'a> {
    directory: &'a SaveDir,
    stem: String,
    gathered: Vec<u8>,
    begun: Option<Partial>,
}

impl Saving<'_> {
    pub async fn write(&mut self, piece: &[u8]) -> io::Result<()> {
        self.gathered.extend_from_slice(piece);
        if self.gathered.len() >= WRITE_BYTES {
            self.begun = Some(self.directory.on_disk(self.next_write()).await?);
        }
        Ok(())
    }

    /// Gives the file its name, and returns its path.
    pub async fn keep(
        mut self,
        url: &Url,
        content_type: Option<&HeaderValue>,
    ) -> io::Result<String> {
        let name = format!("{}.{}", self.stem, extension(url, content_type));
        let (whole, last_write) = (self.directory.path.join(name), self.next_write());
        let keep = move || {
            let mut partial = last_write()?;
            fs::rename(&partial.path, &whole)?;
            partial.kept = true;
            Ok(whole.to_string_lossy().into_owned())
        };
        self.directory.on_disk(keep).await
    }

    fn next_write(&mut self) -> impl FnOnce() -> io::Result<Partial> + use<> {
        let path = self.directory.path.join(format!(".{}.part", self.stem));
        let (begun, bytes) = (self.begun.take(), mem::take(&mut self.gathered));
        move || {
            let mut partial = match begun {
                Some(partial) => partial,
                None => Partial { file: File::create(&path)?, path, kept: false },
            };
            partial.file.write_all(&bytes).map(|()| partial)
        }
    }
}

/// A file that is removed unless it is kept.
struct Partial {
    file: File,
    path: PathBuf,
    kept: bool,
}

impl Drop for Partial {
    fn drop(&mut self) {
        if !self.kept {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// A name that stays inside the directory, and that no other id has.
fn stem(id: &str) -> String {
    let plain = |c: char| c.is_alphanumeric() || "-_.".contains(c);
    let kept = &id[..id.floor_char_boundary(LONGEST_STEM)];
    let stem = kept.trim_start_matches(['.', '-']).replace(|c| !plain(c), "_");
    let folds_case = cfg!(target_os = "macos") && id.contains(char::is_uppercase);
    if stem == id && !folds_case { stem } else { format!("{stem}+{:016x}", xxh3_64(id.as_bytes())) }
}

fn extension<'a>(url: &'a Url, content_type: Option<&HeaderValue>) -> &'a str {
    let content_type = content_type.and_then(|value| value.to_str().ok()).unwrap_or_default();
    let in_url = url.path().rsplit_once('.').map(|(_, extension)| extension).filter(|extension| {
        extension.len() <= 7
            && extension.chars().all(|c| c.is_ascii_alphanumeric())
            && extension.contains(|c: char| c.is_ascii_alphabetic())
    });
    // An API's own type, such as `application/vnd.api+json`, names its syntax last.
    let essence = content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
    let syntax = || ["json", "xml"].into_iter().find(|syntax| essence.ends_with(syntax));
    in_url.or_else(|| mime2ext(&essence)).or_else(syntax).unwrap_or("bin")
}

fn explain(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot save to {}: {error}", path.display()))
}
