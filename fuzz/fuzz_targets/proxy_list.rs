//! Proxy lists: how lines end changes nothing, a proxy is read the same from the URL written for it,
//! and a password is kept whole or refused.

#![no_main]

use doggedly_http::proxy::{Proxy, parse_list};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let read = parse_list(text);
    if !text.contains('\r') {
        assert_eq!(parse_list(&text.replace('\n', "\r\n")), read);
    }
    for exit in read.unwrap_or_default() {
        let url = exit.proxy.url();
        url::Url::parse(&url).expect("an HTTP client takes it");
        assert_eq!(parse_list(&url), Ok(vec![exit.proxy.into()]), "{url}");
    }

    let password = format!("<{text}>");
    if let Ok(proxy) = format!("203.0.113.7:80:ali:{password}").parse::<Proxy>() {
        assert_eq!(proxy.secrets().next(), Some(password));
    }
});
