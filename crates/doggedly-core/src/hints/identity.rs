//! Which limits a response speaks of.

use std::num::NonZeroU32;

use super::{Allowance, Bucket, Hints};
use crate::guards::Usage;

/// What tells one limit of an origin from another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Identity {
    pub account: u32,
    pub bucket: Option<Bucket>,
    pub resource: Option<u32>,
    pub tokens: bool,
    pub limit: Option<NonZeroU32>,
}

impl Identity {
    /// The limits on requests and on tokens that the response to a request announces.
    pub fn announced(hints: &Hints, usage: Usage) -> [Option<(Self, Allowance)>; 2] {
        let (account, bucket) = (usage.account, hints.bucket);
        let resource = bucket.filter(|it| it.per_resource).map(|_| usage.resource);
        [(hints.allowance, false), (hints.tokens, true)].map(|(allowance, tokens)| {
            allowance.map(|it| (Self { account, bucket, resource, tokens, limit: it.limit }, it))
        })
    }
}
