//! The misbehaving server as a program: prints its URL and serves until stdin closes.

use std::error::Error;
use std::process::ExitCode;

use doggedly_flaky::{Config, Server};

const USAGE: &str = "usage: doggedly-flaky [--tls CA_FILE] [CONFIG_JSON]";

fn main() -> ExitCode {
    match serve() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("doggedly-flaky: {error}\n{USAGE}");
            ExitCode::from(2)
        }
    }
}

fn serve() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (ca_file, rest) = match arguments.as_slice() {
        [flag, file, rest @ ..] if flag == "--tls" => (Some(file), rest),
        rest => (None, rest),
    };
    let config: Config = match rest {
        [] => Config::default(),
        [json] => serde_json::from_str(json)?,
        _ => return Err("too many arguments".into()),
    };
    let server = match ca_file {
        None => Server::with(config),
        #[cfg(feature = "tls")]
        Some(file) => {
            let server = Server::tls(config);
            std::fs::write(file, server.ca_pem())?;
            server
        }
        #[cfg(not(feature = "tls"))]
        Some(_) => return Err("--tls needs a build with `--features tls`".into()),
    };
    println!("{}", server.url(""));
    // Tied to stdin so that it cannot outlive a test run that was killed.
    std::io::copy(&mut std::io::stdin(), &mut std::io::sink())?;
    Ok(())
}
