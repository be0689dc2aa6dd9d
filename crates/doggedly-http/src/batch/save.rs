//! `--save`: a file for each body, which appears under its name only when it is whole.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc;
use std::{mem, thread};

use doggedly_os::fs::{FileExt, get_attribute, make_owner_only, set_attribute};
use doggedly_queue::{Batch, Order, StoreError};
use http::HeaderMap;
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use mime2ext::mime2ext;
use serde::Deserialize;
use tokio::sync::oneshot;
use url::Url;
use xxhash_rust::xxh3::xxh3_64;

/// Leaves room for a hash and an extension in the 255 bytes that file systems allow.
const LONGEST_STEM: usize = 200;

/// So much of a body is gathered for one write.
const WRITE_BYTES: usize = 128 << 10;

/// The extended attribute that says which job of which batch a file of `--save-as` belongs to. Its
/// result cannot, as that is gone once the job or a page before it is redone.
const OWNER: &str = "user.doggedly.job";

type Task = Box<dyn FnOnce() + Send>;

/// The directory that bodies are saved in. A file's name is its job's id and an extension.
pub struct SaveDir {
    path: PathBuf,
    /// To the thread that writes, so that the disk holds up no request. There is only one, as
    /// more would queue for the directory's lock.
    tasks: mpsc::Sender<Task>,
    /// The bytes that have come in for its files, for the progress bar.
    pub(super) received: AtomicU64,
    /// How many files were left with a credential in them.
    pub(super) private: AtomicU64,
}

impl SaveDir {
    /// Creates the directory if need be, and checks that it can be written.
    pub fn create(path: &Path) -> io::Result<Self> {
        let check = fs::create_dir_all(path).and_then(|()| tempfile::tempfile_in(path));
        check.map_err(|error| explain(path, &error))?;
        let (tasks, incoming) = mpsc::channel::<Task>();
        thread::Builder::new().spawn(|| incoming.into_iter().for_each(|task| task()))?;
        Ok(Self {
            path: path.to_owned(),
            tasks,
            received: AtomicU64::new(0),
            private: AtomicU64::new(0),
        })
    }

    /// A check that refuses an id whose file is in the directory now.
    pub fn guard(&self) -> io::Result<impl Fn(&str) -> io::Result<()>> {
        let mut taken = HashSet::new();
        for entry in fs::read_dir(&self.path)? {
            let name = entry?.file_name();
            let stem = Path::new(&name).file_stem().unwrap_or_default().as_encoded_bytes();
            taken.insert(xxh3_64(stem.strip_suffix(b".tar").unwrap_or(stem)));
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

    /// Whether any file in it may be unfinished.
    pub(super) fn has_hidden_files(&self) -> bool {
        let mut entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        entries.any(|entry| entry.file_name().as_encoded_bytes().starts_with(b"."))
    }

    /// Where a job's body is until it has its name.
    pub(super) fn unfinished(&self, id: &str) -> PathBuf {
        unfinished(&self.path, &stem(id))
    }

    /// Counts bytes that have come in.
    pub(super) fn count(&self, bytes: usize) {
        self.received.fetch_add(bytes as u64, Relaxed);
    }

    /// Starts a job's file. What a killed run left of it is replaced.
    pub(super) fn begin(&self, id: &str) -> Saving<'_> {
        Saving {
            directory: self,
            stem: stem(id),
            names: Vec::new(),
            owner: String::new(),
            is_private: false,
            gathered: Vec::new(),
            begun: None,
        }
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (reply, outcome) = oneshot::channel();
        // A task that is lost shows as a missing reply.
        let _ = self.tasks.send(Box::new(|| drop(reply.send(work()))));
        outcome.await.map_err(io::Error::other)?.map_err(|error| explain(&self.path, &error))
    }
}

/// A body that is being saved.
pub(super) struct Saving<'a> {
    directory: &'a SaveDir,
    stem: String,
    /// The folders and the name that the user wants for it, if any.
    names: Vec<String>,
    /// Its [`OWNER`].
    owner: String,
    /// It holds a credential.
    pub is_private: bool,
    gathered: Vec<u8>,
    begun: Option<Partial>,
}

impl Saving<'_> {
    pub async fn write(&mut self, piece: &[u8]) -> io::Result<()> {
        self.gathered.extend_from_slice(piece);
        self.directory.count(piece.len());
        if self.gathered.len() >= WRITE_BYTES {
            self.begun = Some(self.directory.on_disk(self.next_write()).await?);
        }
        Ok(())
    }

    /// Asks for these folders and this name. `salt` is the batch's.
    pub fn name(&mut self, names: Vec<String>, salt: &[u8]) {
        self.names = names;
        self.owner = format!("{:016x}", xxh3_64(&[salt, self.stem.as_bytes()].concat()));
    }

    /// Up to `length` bytes of the body, which may be in a download's `part` instead.
    pub async fn read(
        &mut self,
        part: Option<&Path>,
        offset: u64,
        length: u64,
    ) -> io::Result<Vec<u8>> {
        if !self.gathered.is_empty() {
            self.begun = Some(self.directory.on_disk(self.next_write()).await?);
        }
        let path =
            part.map_or_else(|| unfinished(&self.directory.path, &self.stem), Path::to_owned);
        let read = move || {
            let (mut file, mut bytes) = (File::open(path)?, Vec::with_capacity(length as usize));
            file.seek(SeekFrom::Start(offset))?;
            file.take(length).read_to_end(&mut bytes).map(|_| bytes)
        };
        self.directory.on_disk(read).await
    }

    /// Replaces bytes that have been [read](Self::read).
    pub async fn overwrite(&self, offset: u64, bytes: Vec<u8>) -> io::Result<()> {
        let path = unfinished(&self.directory.path, &self.stem);
        let write = move || File::options().write(true).open(path)?.write_all_at(&bytes, offset);
        self.directory.on_disk(write).await
    }

    /// Takes the [unfinished](SaveDir::unfinished) file that is there for the body.
    pub fn adopt(&mut self) -> io::Result<()> {
        let path = unfinished(&self.directory.path, &self.stem);
        let file = File::options().append(true).open(&path).map_err(|it| explain(&path, &it))?;
        self.begun = Some(Partial { file, path, kept: false });
        Ok(())
    }

    /// Gives the file its name, and returns its path.
    pub async fn keep(mut self, url: &Url, headers: &HeaderMap) -> io::Result<String> {
        let (extension, directory) = (extension(url, headers), &self.directory.path);
        let by_id = directory.join(format!("{}.{extension}", self.stem));
        let mut wanted = (!self.names.is_empty()).then(|| directory.join(self.names.join("/")));
        // Else the page `/docs` would take the name of the folder for `/docs/intro`.
        if let Some(path) = wanted.as_mut().filter(|path| path.extension().is_none()) {
            path.set_extension(extension);
        }
        let (digest, last_write) = (xxh3_64(self.stem.as_bytes()), self.next_write());
        let (owner, is_private) = (self.owner, self.is_private);
        self.directory.private.fetch_add(is_private.into(), Relaxed);
        let keep = move || {
            let mut partial = last_write()?;
            if is_private {
                // Some file systems have no permissions, and the user is told in any case.
                let _ = make_owner_only(&partial.path);
            }
            let free = wanted.and_then(|wanted| claim_name(wanted, &partial, &owner, digest));
            let whole = free.unwrap_or(by_id);
            fs::rename(&partial.path, &whole)?;
            partial.kept = true;
            Ok(whole.to_string_lossy().into_owned())
        };
        self.directory.on_disk(keep).await
    }

    fn next_write(&mut self) -> impl FnOnce() -> io::Result<Partial> + use<> {
        let path = unfinished(&self.directory.path, &self.stem);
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

fn unfinished(directory: &Path, stem: &str) -> PathBuf {
    directory.join(format!(".{stem}.part"))
}

/// Where a body can go without replacing another's: under the wanted name, or else with its job's
/// digest in that. None if the folders cannot be made, as when a file has the name of one.
fn claim_name(wanted: PathBuf, body: &Partial, owner: &str, digest: u64) -> Option<PathBuf> {
    fs::create_dir_all(wanted.parent()?).ok()?;
    let is_free = wanted.symlink_metadata().is_err_and(|it| it.kind() == io::ErrorKind::NotFound);
    if is_free || is_owned_by(&wanted, owner) {
        // Without attributes, the job's next body gets the other name.
        let _ = set_attribute(&body.file, OWNER, owner.as_bytes());
        return Some(wanted);
    }
    // Two results may then name the file, so it is left without an owner.
    if have_same_bytes(&wanted, &body.path).unwrap_or(false) {
        return Some(wanted);
    }
    let (stem, extension) = (wanted.file_stem()?.display(), wanted.extension()?.display());
    Some(wanted.with_file_name(format!("{stem}+{digest:016x}.{extension}")))
}

fn is_owned_by(path: &Path, owner: &str) -> bool {
    let mut found = vec![0; owner.len()];
    get_attribute(path, OWNER, &mut found).is_ok() && found == owner.as_bytes()
}

fn have_same_bytes(one: &Path, other: &Path) -> io::Result<bool> {
    let mut left = one.metadata()?.len();
    if left != other.metadata()?.len() {
        return Ok(false);
    }
    let mut files = [(File::open(one)?, Vec::new()), (File::open(other)?, Vec::new())];
    while left > 0 && files[0].1 == files[1].1 {
        let length = left.min(WRITE_BYTES as u64);
        for (file, piece) in &mut files {
            piece.resize(length as usize, 0);
            file.read_exact(piece)?;
        }
        left -= length;
    }
    Ok(files[0].1 == files[1].1)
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
pub(crate) fn stem(id: &str) -> String {
    let plain = |c: char| c.is_alphanumeric() || "-_.".contains(c);
    let kept = &id[..id.floor_char_boundary(LONGEST_STEM)];
    let stem = kept.trim_start_matches(['.', '-']).replace(|c| !plain(c), "_");
    let stem = doggedly_os::fs::legal_name(stem);
    let folds_case = doggedly_os::fs::FOLDS_CASE && id.contains(char::is_uppercase);
    let may_clash = folds_case || id.ends_with(".tar");
    if stem == id && !may_clash { stem } else { format!("{stem}+{:016x}", xxh3_64(id.as_bytes())) }
}

/// The extension of the name that the server or the URL gives, unless the body's type rules it out.
fn extension(url: &Url, headers: &HeaderMap) -> String {
    let header = |name| headers.get(name).map(|it| String::from_utf8_lossy(it.as_bytes()));
    let (offered, media_type) = (header(CONTENT_DISPOSITION), header(CONTENT_TYPE));
    let offered = offered.as_deref().and_then(|it| it.rsplit_once("filename"));
    let offered = offered.and_then(|(_, name)| name.split(';').next());
    let named = offered.into_iter().chain([url.path()]).find_map(extension_of);
    let media_type = media_type.unwrap_or_default().to_ascii_lowercase();
    let essence = media_type.split(';').next().unwrap_or_default().trim();
    // Servers give these types to files of many sorts.
    let is_vague = ["octet-stream", "plain", "zip", "tar", "/xml", "ms-excel"];
    let is_vague = is_vague.iter().any(|ending| essence.ends_with(ending));
    // An API's own type, such as `application/vnd.api+json`, names its syntax last.
    let syntax = || ["json", "xml"].into_iter().find(|syntax| essence.ends_with(syntax));
    let typed = mime2ext(essence).or_else(syntax);
    let fits = |named: &&str| {
        is_vague
            || typed.is_none()
            || mime_guess::from_ext(named).iter_raw().any(|it| it == essence)
    };
    named.filter(fits).or(typed).unwrap_or("bin").to_owned()
}

/// What ends a file's name, unless it is a version or says how the server made the body.
pub(crate) fn extension_of(name: &str) -> Option<&str> {
    let name = name.trim_end_matches(['"', ' ']);
    let (stem, last) = name.rsplit_once('.')?;
    let is_script = ["php", "asp", "aspx", "ashx", "jsp", "cgi", "cfm", "do", "action"];
    let is_extension = last.len() <= 12
        && last.chars().all(|c| c.is_ascii_alphanumeric())
        && last.chars().take(2).any(|c| c.is_ascii_alphabetic())
        && !is_script.iter().any(|it| last.eq_ignore_ascii_case(it));
    is_extension.then(|| &name[stem.strip_suffix(".tar").map_or(stem.len(), str::len) + 1..])
}

/// The files that the batch's results name, and that are gone or have another length, each after
/// its job's id. Their folder may now be called `directory`.
pub fn damaged_files(
    batch: &Batch,
    directory: &Path,
) -> Result<Vec<(String, PathBuf)>, StoreError> {
    #[derive(Deserialize)]
    struct Saved {
        file: PathBuf,
        bytes: Option<u64>,
    }
    let mut damaged = Vec::new();
    batch.results(Order::Finished { skip: 0 }, |id, line| {
        if let Ok(Saved { file, bytes }) = serde_json::from_slice(line) {
            let is_whole = |path: &Path| {
                path.metadata().is_ok_and(|found| bytes.is_none_or(|bytes| bytes == found.len()))
            };
            let mut ends =
                file.ancestors().skip(1).filter_map(|folder| file.strip_prefix(folder).ok());
            if !is_whole(&file) && !ends.any(|end| is_whole(&directory.join(end))) {
                damaged.push((id.to_owned(), file));
            }
        }
        Ok(())
    })?;
    Ok(damaged)
}

fn explain(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot save to {}: {error}", path.display()))
}
