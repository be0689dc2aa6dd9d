//! Names, fit to store, for things that may hold a secret.

use ring::digest::{SHA256, digest};

/// 128 bits of the SHA-256 of these parts, in hexadecimal.
pub(crate) fn fingerprint<P: AsRef<[u8]>>(parts: &[P]) -> String {
    let joined = parts.iter().map(P::as_ref).collect::<Vec<_>>().join(&0);
    hex::encode(&digest(&SHA256, &joined).as_ref()[..16])
}
