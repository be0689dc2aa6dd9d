//! `doggedly proxies extract` and `doggedly batch --proxies`, as users run them.

mod batch;
mod extract;
mod folder;
mod real_proxies;
