//! Measures one group of cases, and prints a `name<TAB>figure` line for each.

mod hedging;
mod layers;
mod overhead;
mod sharing;
mod timing;

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["retry"] => overhead::retry_alone(),
        ["stack", threads] => overhead::every_guard(threads.parse().expect("a number of threads")),
        ["tower"] => layers::compare(),
        ["hedge"] => hedging::compare(),
        ["share", url, rate, seconds] => {
            sharing::send(url, rate, seconds.parse().expect("seconds"))
        }
        _ => panic!("usage: retry | stack THREADS | tower | hedge | share REDIS_URL RATE SECONDS"),
    }
}
