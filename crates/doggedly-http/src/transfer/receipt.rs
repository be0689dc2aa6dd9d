//! What a finished download remembers, so that it need not be fetched again while it is unchanged.
//!
//! It is an extended attribute of the file, or a hidden file beside it where there are none.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use doggedly_os::fs::{Stamp, get_attribute, set_attribute};
use http::HeaderMap;
use serde::{Deserialize, Serialize};

use super::range::{Version, tag};

const ATTRIBUTE: &str = "user.doggedly";
const MAX_BYTES: usize = 2048;

/// Where a file came from.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Origin {
    /// The fingerprints of the URL that was asked for, and of the path that served it.
    pub url: String,
    pub served_by: String,
    /// The `ETag`, even a weak one, or else the date, if the next change would alter it.
    pub validator: Option<String>,
}

impl Origin {
    pub fn validator(headers: &HeaderMap) -> Option<String> {
        let tag = tag(headers).map(String::from);
        tag.or_else(|| Some(Version::of(headers)?.if_range().to_owned()))
    }

    /// The value for `If-None-Match`. A date is only compared: `If-Modified-Since` would take a
    /// file that was replaced by an older one for unchanged.
    pub fn tag(&self) -> Option<&str> {
        self.validator.as_deref().filter(|it| httpdate::parse_http_date(it).is_err())
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Receipt {
    pub origin: Origin,
    pub length: u64,
    modified: (i64, i64),
}

impl Receipt {
    pub fn read(path: &Path) -> Option<Self> {
        let mut buffer = [0; MAX_BYTES];
        match get_attribute(path, ATTRIBUTE, &mut buffer) {
            Ok(length) => serde_json::from_slice(&buffer[..length]).ok(),
            Err(_) => serde_json::from_slice(&fs::read(beside(path)).ok()?).ok(),
        }
    }

    /// Whether nobody has written to the file since.
    pub fn describes(&self, about: &Stamp) -> bool {
        (self.length, self.modified) == (about.length, about.modified)
    }

    /// Marks a whole file that is about to be named `path`. A failure only costs a download.
    pub fn write(origin: Origin, file: &File, path: &Path) {
        let Ok(Stamp { length, modified, .. }) = Stamp::of(file) else { return };
        let receipt = Self { origin, length, modified };
        let text = serde_json::to_vec(&receipt).expect("it is plain data");
        if text.len() > MAX_BYTES || set_attribute(file, ATTRIBUTE, &text).is_err() {
            let _ = fs::write(beside(path), text);
        }
    }
}

fn beside(path: &Path) -> PathBuf {
    let mut name = std::ffi::OsString::from(".");
    name.extend([path.file_name().unwrap_or_default(), ".doggedly".as_ref()]);
    path.with_file_name(name)
}
