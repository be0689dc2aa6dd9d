//! Whatever stands around a secret, it is hidden.

#![no_main]

use doggedly_core::Redactor;

const CANARY: &str = "CANARYCANARY";

libfuzzer_sys::fuzz_target!(|text: &str| {
    if text.to_ascii_uppercase().contains("CAN") {
        return;
    }
    let (before, after) = text.split_once('|').unwrap_or((text, ""));
    let hidden = |shown: &str| assert!(!shown.contains("CAN"), "{shown}");

    let told =
        Redactor::new().with_secrets([CANARY]).with_url(before).with_headers([("cookie", after)]);
    let echo = format!("{before}{CANARY}{after}");
    hidden(&told.text(&echo));
    hidden(&told.endpoint(&echo));
    hidden(&told.excerpt(echo.as_bytes(), before.len() + 4));
    hidden(&format!("{:?}", told.filters(&echo)));

    let untold = Redactor::new();
    hidden(&untold.url(&format!("https://h/?{before}&token={CANARY}&{after}")));
    hidden(&untold.text(&format!("{before} https://user:{CANARY}@h/{after}")));
    hidden(&untold.text(&format!("{before} \"password\": \"{CANARY}\" {after}")));
});
