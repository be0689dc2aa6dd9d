//! `--save`: a file for each body, which appears under its name only when it is whole.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use http::HeaderValue;
use mime2ext::mime2ext;
use url::Url;
use xxhash_rust::xxh3::xxh3_64;

/// Leaves room for a hash and an extension in the 255 bytes that file systems allow.
const LONGEST_STEM: usize = 200;

/// The directory that bodies are saved in. A file's name is its job's id and an extension.
pub struct SaveDir {
    path: PathBuf,
}

impl SaveDir {
    /// Creates the directory if need be, and checks that it can be written.
    pub fn create(path: &Path) -> io::Result<Self> {
        let check = fs::create_dir_all(path).and_then(|()| tempfile::tempfile_in(path));
        check.map_err(|error| explain(path, &error))?;
        Ok(Self { path: path.to_owned() })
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
    pub(super) fn begin(&self, id: &str) -> io::Result<Partial<'_>> {
        let stem = stem(id);
        let path = self.path.join(format!(".{stem}.part"));
        let file = File::create(&path);
        Ok(Partial {
            file: file.map_err(|error| explain(&path, &error))?,
            directory: self,
            stem,
            path: Some(path),
        })
    }
}

/// A body that is being saved. It is removed unless it is kept.
pub(super) struct Partial<'a> {
    directory: &'a SaveDir,
    stem: String,
    file: File,
    path: Option<PathBuf>,
}

impl Partial<'_> {
    pub fn write(&mut self, piece: &[u8]) -> io::Result<()> {
        self.file.write_all(piece).map_err(|error| explain(&self.directory.path, &error))
    }

    /// Gives the file its name, and returns its path.
    pub fn keep(mut self, url: &Url, content_type: Option<&HeaderValue>) -> io::Result<String> {
        let whole =
            self.directory.path.join(format!("{}.{}", self.stem, extension(url, content_type)));
        if let Some(path) = &self.path {
            fs::rename(path, &whole).map_err(|error| explain(&whole, &error))?;
        }
        self.path = None;
        Ok(whole.to_string_lossy().into_owned())
    }
}

impl Drop for Partial<'_> {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            let _ = fs::remove_file(path);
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
