//! What `doggedly serve` says of a request that it gave up on.

/// How far a request got on its way through a gateway. The least comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Applied {
    /// It never reached the upstream.
    #[default]
    Unsent,
    /// The upstream turned it away.
    No,
    /// It may have taken effect.
    Maybe,
}

impl Applied {
    /// The value of `Doggedly-Applied`.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Unsent => "unsent",
            Self::No => "no",
            Self::Maybe => "maybe",
        }
    }
}

/// What a gateway's reason to stop leaves to its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GatewayStop {
    /// Another attempt would not help.
    Permanent,
    /// Another attempt might repeat an effect.
    Unsafe,
    /// It had no more attempts, time or room for the request. Later it may have.
    ForNow,
}

/// A gateway's account of a request. Its status is that of the last attempt at best.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GatewayReport {
    /// Why it stopped.
    pub stop: GatewayStop,
    /// What came of all its attempts together.
    pub applied: Applied,
}

#[cfg(feature = "http")]
impl GatewayReport {
    /// From `Doggedly-Reason` and `Doggedly-Applied`, which older gateways do not send.
    pub(super) fn read(reason: &str, applied: Option<&str>) -> Self {
        let stop = match reason.parse() {
            Ok(crate::Reason::Permanent) => GatewayStop::Permanent,
            Ok(crate::Reason::Unsafe) => GatewayStop::Unsafe,
            _ => GatewayStop::ForNow,
        };
        let said =
            [Applied::Unsent, Applied::No].into_iter().find(|it| Some(it.as_str()) == applied);
        Self { stop, applied: said.unwrap_or(Applied::Maybe) }
    }
}
