//! Proxy lists: a proxy that is accepted is read the same from the URL that is written for it.

#![no_main]

use doggedly_http::proxy::parse_list;

libfuzzer_sys::fuzz_target!(|text: &str| {
    for exit in parse_list(text).unwrap_or_default() {
        let url = exit.proxy.url();
        let again = parse_list(&url).unwrap_or_else(|(_, error)| panic!("{url}: {error}"));
        assert_eq!(again[0].proxy.url(), url);
    }
});
