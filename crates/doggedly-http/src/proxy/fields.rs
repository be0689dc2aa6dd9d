//! The parts of an exit, as table columns, JSON fields and text layouts name them.

use super::address::{self, AddressError, Exit, Login, Proxy, Scheme};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Field {
    Host,
    Port,
    User,
    Password,
    Scheme,
    Region,
    Expires,
}

impl Field {
    pub const ALL: [Self; 7] = [
        Self::Host,
        Self::Port,
        Self::User,
        Self::Password,
        Self::Scheme,
        Self::Region,
        Self::Expires,
    ];

    /// The names that it goes by, the best first.
    pub fn names(self) -> &'static [&'static str] {
        match self {
            Self::Host => &[
                "host",
                "ip",
                "ip_address",
                "hostname",
                "address",
                "server",
                "proxy",
                "proxy_address",
                "proxy_url",
                "url",
                "proxies",
            ],
            Self::Port => &["port"],
            Self::User => &["user", "username", "user_name", "login"],
            Self::Password => &["password", "pass", "pwd"],
            Self::Scheme => &["scheme", "protocol"],
            Self::Region => &["region", "country", "country_code", "location"],
            Self::Expires => &["expires"],
        }
    }

    /// The field of this name, in any letter case, with spaces or hyphens for underscores.
    pub fn named(name: &str) -> Option<Self> {
        let name = name.trim().to_lowercase().replace([' ', '-'], "_");
        let matches = |field: &Self| {
            let names = field.names();
            names.contains(&name.as_str())
                || name.strip_prefix("proxy_").is_some_and(|name| names.contains(&name))
        };
        Self::ALL.into_iter().find(matches)
    }
}

/// The text found for each field; empty where there is none.
#[derive(Default)]
pub(super) struct Parts([String; Field::ALL.len()]);

impl Parts {
    pub fn set(&mut self, field: Field, text: &str) {
        self.0[field as usize] = text.trim().to_owned();
    }

    pub fn get(&self, field: Field) -> &str {
        &self.0[field as usize]
    }

    /// The exit that the parts describe, without its expiry. The host's part may be a whole proxy.
    pub fn exit(&self, scheme: Scheme) -> Result<Exit, AddressError> {
        let scheme = match self.get(Field::Scheme) {
            "" => scheme,
            // In lists of proxies "https" means that it can tunnel, not that it speaks TLS itself.
            name if name.eq_ignore_ascii_case("https") && scheme != Scheme::Https => Scheme::Http,
            name => name.parse()?,
        };
        let (host, port) = (self.get(Field::Host), self.get(Field::Port));
        let login = Login::new(self.get(Field::User), self.get(Field::Password));
        let proxy = if host.is_empty() || address::host(host).is_ok() && !port.is_empty() {
            Proxy::new(scheme, host, port, login)?
        } else if port.is_empty() || host.contains(':') {
            Proxy::parse(host, scheme)?.or_login(login)?
        } else {
            return Err(AddressError::Host);
        };
        let region = self.get(Field::Region);
        Ok(Exit { region: (!region.is_empty()).then(|| region.to_owned()), ..proxy.into() })
    }
}
