//! A mock proxy provider and local proxies.
