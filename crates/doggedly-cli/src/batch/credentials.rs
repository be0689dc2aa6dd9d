//! The flags that say who is asking.

use std::path::Path;

use anyhow::{Context, bail};
use doggedly_http::batch::{Credentials, Token};
use doggedly_http::client::{AwsSigner, Jar, Tls, Variables, headers, text};
use doggedly_http::input::{Flags, Plan};
use futures_util::FutureExt;
use http::header::AUTHORIZATION;

use crate::common::AuthHostArgs;
use crate::common::hooks;
use crate::common::progress::say;

#[derive(Debug, clap::Args)]
pub struct CredentialArgs {
    /// Send this command's output as the Bearer token, and run it again after a 401
    #[arg(long, value_name = "CMD", conflicts_with_all = ["user", "aws_sigv4"])]
    token_cmd: Option<String>,

    /// Log in with HTTP Basic; write the password as ${VARIABLE}
    #[arg(short, long, value_name = "USER:PASSWORD")]
    user: Option<String>,

    /// Send these NAME=VALUE cookies; or those of a cookies.txt, and then also those that responses set
    #[arg(short = 'b', long, value_name = "PAIRS|FILE")]
    cookie: Vec<String>,

    /// Sign each request for aws:amz:REGION:SERVICE, with the usual AWS credentials
    #[arg(long, value_name = "SCOPE", conflicts_with = "user")]
    aws_sigv4: Option<String>,

    #[command(flatten)]
    auth: AuthHostArgs,

    /// Send this User-Agent
    #[arg(short = 'A', long, value_name = "NAME")]
    user_agent: Option<String>,
}

impl CredentialArgs {
    /// Adds them to `flags`: those that stand for a header, as `-H` takes it.
    pub fn add_to(&self, flags: &mut Flags, variables: &mut Variables) -> anyhow::Result<()> {
        flags.auth_hosts.clone_from(&self.auth.hosts);
        let token = self.token_cmd.as_ref().map(|_| "--token-cmd");
        flags.signed_by = token.or(self.aws_sigv4.as_ref().map(|_| "--aws-sigv4"));
        let lines = &mut flags.headers;
        lines.extend(self.user_agent.iter().map(|it| format!("User-Agent: {it}")));
        if let Some(login) = &self.user {
            let login = variables.expand(login).context("-u")?;
            if !login.contains(':') {
                bail!("-u: write USER:PASSWORD, or USER: for an empty password");
            }
            lines.push(format!("Authorization: {}", headers::basic(login.as_bytes())));
        }
        let pairs = Vec::from_iter(self.cookie.iter().filter(|it| it.contains('=')).cloned());
        lines.extend((!pairs.is_empty()).then(|| format!("Cookie: {}", pairs.join("; "))));
        Ok(())
    }

    /// Fetches the token, and reads the cookies and the keys.
    pub async fn load(&self, plan: &Plan, tls: &Tls) -> anyhow::Result<Credentials> {
        let mut credentials = Credentials::default();
        let makes_header = self.token_cmd.is_some() || self.aws_sigv4.is_some();
        if makes_header && plan.fixed_headers().contains_key(AUTHORIZATION) {
            bail!("-H: --token-cmd and --aws-sigv4 make the Authorization header; remove yours");
        }
        for path in self.cookie.iter().filter(|it| !it.contains('=')) {
            let jar = credentials.cookies.get_or_insert_with(Jar::default);
            let read = || anyhow::Ok(jar.read(&text::read_to_string(Path::new(path), None)?)?);
            if !path.is_empty() {
                read().with_context(|| format!("-b {path}"))?;
            }
        }
        if let Some(scope) = &self.aws_sigv4 {
            let ["aws", "amz", region, service] = Vec::from_iter(scope.split(':'))[..] else {
                bail!("--aws-sigv4: write aws:amz:REGION:SERVICE, as in aws:amz:eu-west-1:s3");
            };
            let region = Some(region).filter(|region| !region.is_empty());
            let signer = AwsSigner::load(service, region, tls).await;
            credentials.signer = Some(signer.context("--aws-sigv4")?);
        }
        if let Some(line) = self.token_cmd.clone() {
            let command = Box::new(move || hooks::output(line.clone()).boxed_local());
            credentials.token = Some(Token::fetch(command, say).await?);
        }
        Ok(credentials)
    }
}
