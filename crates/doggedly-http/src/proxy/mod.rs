//! Proxy extraction and the proxy pool.
