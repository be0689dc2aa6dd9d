//! Answers to keys that are not ours: other tools' words, and slips of the finger.

use super::{PolicyError, Settings};

pub(super) fn unknown_key(key: &str, value: &str) -> PolicyError {
    PolicyError {
        message: format!("{key} is not a setting; {}", advice(key, value.trim())),
        unknown_key: true,
    }
}

fn advice(key: &str, value: &str) -> String {
    let word = key.rsplit('.').next().unwrap_or(key);
    let attempts = |first_try: u32| {
        value
            .parse()
            .map_or_else(|_| "N".to_owned(), |n: u32| n.saturating_add(first_try).to_string())
    };
    let ours = match word {
        "max_retries" | "retries" | "retry" | "total" | "max_times" | "num_retries"
        | "retry_count" => {
            return format!("use attempts={}, which counts the first try", attempts(1));
        }
        "tries"
        | "max_tries"
        | "max_attempts"
        | "stop_max_attempt_number"
        | "stop_after_attempt" => {
            return format!("use attempts={}", attempts(0));
        }
        "stop" => "attempts or deadline",
        "timeout" => "deadline for the whole call, or attempt_timeout for one try",
        "max_time" | "retry_max_time" | "max_elapsed_time" | "total_timeout"
        | "stop_after_delay" => "deadline",
        "delay" | "retry_delay" | "initial_delay" | "base_delay" | "min_delay" | "interval"
        | "sleep" | "backoff_factor" | "wait_initial" | "wait_fixed" => "wait",
        "backoff" | "multiplier" | "base" | "exp_base" | "wait_exp_base" => "factor",
        "max_delay" | "backoff_max" | "max_backoff" | "wait_max" | "max_value" | "max_interval"
        | "cap" => "max_wait",
        "backoff_jitter" | "wait_jitter" => "jitter",
        "status_forcelist" | "status_codes" | "retry_on_status" => "statuses",
        "allowed_methods" | "method_whitelist" => "idempotent or idempotency_header",
        "idempotency_key" => "idempotency_header",
        "rate" | "concurrency" => {
            return "it belongs to an Upstream, or is a flag of the program".to_owned();
        }
        _ if key.starts_with("kind.") => {
            return format!("a kind takes {}", Settings::KEYS[..5].join(", "));
        }
        _ => {
            return match Settings::KEYS
                .iter()
                .min_by_key(|ours| strsim::damerau_levenshtein(word, ours))
            {
                Some(ours) if strsim::damerau_levenshtein(word, ours) <= 2 => {
                    format!("did you mean {ours}?")
                }
                _ => format!("the settings are {}", Settings::KEYS.join(", ")),
            };
        }
    };
    format!("use {ours}")
}
