//! Known credentials in a saved file: masked where that can harm nothing, or else kept private.
//!
//! A mask is as long as what it hides, so the file is changed in place and every offset holds.

use std::io;
use std::ops::Range;
use std::path::Path;

use doggedly_core::Redactor;
use http::HeaderMap;
use http::header::CONTENT_TYPE;

use super::masks::Masking;
use super::result::{Content, TELLING_BYTES};
use super::save::Saving;
use super::sieve::is_utf16;

/// A file is searched in blocks of this size, each with a margin for what lies across its edges.
const BLOCK: u64 = TELLING_BYTES;

/// What was found in a file.
pub(super) struct Echoes {
    /// It knows the credentials that may be masked.
    distinctive: Redactor,
    margin: u64,
    /// The offsets of the blocks that hold those.
    blocks: Vec<u64>,
    /// Some credential will stay in the file.
    stay: bool,
}

impl Echoes {
    /// Searches a body of this length, which is in the job's file or in a download's part.
    pub async fn find(
        (file, part): (&mut Saving<'_>, Option<&Path>),
        length: u64,
        headers: &HeaderMap,
        masking: &Masking<'_>,
    ) -> io::Result<Self> {
        let credentials = masking.credentials();
        let distinctive = credentials.iter().filter(|it| is_distinctive(it.trim()));
        let mut echoes = Self {
            distinctive: Redactor::new().with_secrets(distinctive),
            margin: 4096 + Redactor::new().with_secrets(&credentials).reach() as u64,
            blocks: Vec::new(),
            stay: false,
        };
        let (mut may_change, mut is_wide) = (!has_checksum(headers), false);
        for block in (0..length).step_by(BLOCK as usize) {
            let (_, mut bytes) = echoes.read(file, part, block).await?;
            // An archive of text files is valid text, but for its padding.
            may_change = may_change
                && memchr::memchr(0, &bytes).is_none()
                && (block > 0 || !Content::starts_as_binary(&bytes, headers.get(CONTENT_TYPE)));
            is_wide |= block == 0 && is_utf16(&bytes);
            if is_wide {
                // That leaves its ASCII as it is in other text.
                bytes.retain(|byte| *byte != 0);
            }
            if masking.finds_any(&bytes) {
                if echoes.mask_in(&mut bytes, usize::MAX).is_some() {
                    echoes.blocks.push(block);
                }
                echoes.stay |= masking.finds_any(&bytes);
            }
            if !may_change && (echoes.stay || !echoes.blocks.is_empty()) {
                return Ok(Self { blocks: Vec::new(), stay: true, ..echoes });
            }
        }
        Ok(echoes)
    }

    /// Hides them in the job's file, and says whether that has changed it.
    pub async fn hide(self, file: &mut Saving<'_>) -> io::Result<bool> {
        file.is_private = self.stay;
        for &block in &self.blocks {
            let (offset, mut bytes) = self.read(file, None, block).await?;
            // One that starts in the margin may be cut short, and is the next block's.
            if let Some(changed) = self.mask_in(&mut bytes, (block + BLOCK - offset) as usize) {
                file.overwrite(offset + changed.start as u64, bytes[changed].to_vec()).await?;
            }
        }
        Ok(!self.blocks.is_empty())
    }

    /// A block with its margins, after the offset at which they start.
    async fn read(
        &self,
        file: &mut Saving<'_>,
        part: Option<&Path>,
        block: u64,
    ) -> io::Result<(u64, Vec<u8>)> {
        let offset = block.saturating_sub(self.margin);
        Ok((offset, file.read(part, offset, block + BLOCK + self.margin - offset).await?))
    }

    /// Masks those that start before `end`, or overlap one that does. Gives the bytes that they span.
    fn mask_in(&self, bytes: &mut [u8], mut end: usize) -> Option<Range<usize>> {
        let mut spans = self.distinctive.find_echoes(bytes, |_| false);
        spans.sort_unstable_by_key(|span| span.start);
        let mut changed: Option<Range<usize>> = None;
        for span in spans {
            if span.start >= end {
                break;
            }
            end = end.max(span.end);
            let changed = changed.get_or_insert(span.clone());
            changed.end = changed.end.max(span.end);
            // Base64 may be broken into lines.
            bytes[span].iter_mut().filter(|it| !b"\r\n".contains(it)).for_each(|it| *it = b'*');
        }
        changed
    }
}

/// Whether a credential is nothing that data holds by chance, as it may hold `password1234`.
fn is_distinctive(credential: &str) -> bool {
    let stem = credential.trim_end_matches(|c: char| !c.is_alphabetic());
    credential.len() >= 20 || (credential.len() >= 12 && stem.contains(char::is_numeric))
}

/// Whether the server says what the bytes must be, as with `Repr-Digest` or `x-goog-hash`.
fn has_checksum(headers: &HeaderMap) -> bool {
    headers.keys().map(|name| name.as_str()).any(|name| {
        matches!(name, "digest" | "content-digest" | "repr-digest" | "x-goog-hash")
            || name.ends_with("content-md5")
            || name.contains("checksum")
    })
}
