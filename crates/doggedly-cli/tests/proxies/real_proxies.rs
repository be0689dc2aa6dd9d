//! Batches through tinyproxy and microsocks.

use std::net::{Ipv4Addr, TcpStream};
use std::process::{Child, Command, Stdio};

use doggedly_flaky::{Config, Server};
use serde_json::json;
use tokio::net::TcpSocket;

use crate::folder::{CANARY, Folder, wait_until};

const PASSWORD: &str = "CANARY-right";

struct RealProxy {
    process: Child,
    scheme: &'static str,
    port: u16,
}

impl RealProxy {
    fn start(scheme: &'static str, folder: &Folder) -> Self {
        // This keeps other tests off the port. The proxy can share it, since it never listens.
        let reservation = TcpSocket::new_v4().unwrap();
        reservation.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        reservation.set_reuseaddr(true).unwrap();
        let port = reservation.local_addr().unwrap().port();
        let (program, arguments) = match scheme {
            "http" => ("tinyproxy", "-d -c tinyproxy.conf".to_owned()),
            _ => ("microsocks", format!("-i 127.0.0.1 -p {port} -u ali -P {PASSWORD}")),
        };
        folder.write(
            "tinyproxy.conf",
            format!("Port {port}\nListen 127.0.0.1\nMaxClients 200\nBasicAuth ali {PASSWORD}\n"),
        );
        let process = Command::new(program)
            .args(arguments.split(' '))
            .current_dir(folder.path(""))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap_or_else(|error| panic!("these tests need {program}; install it ({error})"));
        let proxy = Self { process, scheme, port };
        wait_until(|| TcpStream::connect(("127.0.0.1", port)).is_ok());
        proxy
    }

    fn url(&self, login: &str) -> String {
        format!("{}://{login}127.0.0.1:{}\n", self.scheme, self.port)
    }
}

impl Drop for RealProxy {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Runs `check` for each proxy and each kind of target, with the command for a batch of 40.
fn through_each(check: impl Fn(&Folder, &RealProxy, &Server, &str)) {
    for scheme in ["http", "socks5"] {
        for (target, trust) in
            [(Server::start(), ""), (Server::tls(Config::default()), "--cacert ca.pem")]
        {
            let folder = Folder::new();
            folder.jobs(&target, 40);
            let command = format!("batch urls.txt --proxies proxies.txt -c 8 {trust}");
            check(&folder, &RealProxy::start(scheme, &folder), &target, &command);
        }
    }
}

#[test]
fn with_the_right_login_every_job_is_done_and_the_target_never_sees_it() {
    through_each(|folder, proxy, target, command| {
        folder.write("proxies.txt", proxy.url(&format!("ali:{PASSWORD}@")));
        assert_eq!(folder.run(command, 0).summary["done"], 40);
        let log = target.log();
        assert!(log.iter().all(|seen| seen.header("proxy-authorization").is_none()));
        assert!(!format!("{log:?}").contains(CANARY));
        if proxy.scheme == "http" && target.ca_pem().is_empty() {
            assert!(
                log.iter()
                    .all(|seen| seen.header("via").is_some_and(|via| via.contains("tinyproxy")))
            );
        }
    });
}

#[test]
fn with_a_wrong_or_missing_login_the_batch_halts_and_the_target_sees_nothing() {
    through_each(|folder, proxy, target, command| {
        for login in ["ali:CANARY-wrong@", ""] {
            folder.write("proxies.txt", proxy.url(login));
            let run = folder.run(command, 3);
            assert!(run.stderr.contains("refused the login"), "{}", run.stderr);
            assert_eq!((&run.summary["pending"], target.stats().requests), (&json!(40), 0));
        }
    });
}

#[test]
fn posts_to_a_target_that_is_down_stay_pending() {
    through_each(|folder, proxy, target, command| {
        folder.write("proxies.txt", proxy.url(&format!("ali:{PASSWORD}@")));
        folder.write(
            "urls.txt",
            (0..40).map(|job| target.closed_url(&format!("/{job}\n"))).collect::<String>(),
        );
        let run = folder.run(&format!("{command} -X POST --halt-after 1s --attempts unlimited"), 3);
        assert_eq!(run.summary["pending"], 40, "{}", run.stderr);
    });
}

#[test]
fn a_wrong_login_beside_a_right_one_costs_no_try() {
    through_each(|folder, proxy, _, command| {
        folder.write(
            "proxies.txt",
            proxy.url("ali:CANARY-wrong@") + &proxy.url(&format!("ali:{PASSWORD}@")),
        );
        let summary = folder.run(command, 0).summary;
        assert_eq!(
            json!([summary["done"], summary["kinds"]["auth"], summary["kinds"]["proxy_auth"]]),
            json!([40, null, null])
        );
    });
}
