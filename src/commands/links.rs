//! `open`, `report` and `token`: the ways from the terminal to the pages and the API.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anthill_protocol::profile::Profile;
use anthill_protocol::request::{Request, Revocation};
use anthill_protocol::{DEFAULT_PORT, JobId};
use anyhow::Result;
use nix::unistd::{User, getuid};

use crate::cli::history::TokenCommand;
use crate::client::Client;
use crate::output::{self, Format, note};

/// Over SSH, says how a browser at the other end can reach the link. Returns whether it did.
pub(super) fn explain_tunnel(link: &str) -> bool {
    let explained = || {
        let connection = std::env::var("SSH_CONNECTION").ok()?;
        let [_, _, server, ssh_port] = connection.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let ((scheme, rest), user) =
            (link.split_once("://")?, User::from_uid(getuid()).ok()??.name);
        let (place, path) = rest.split_once('/')?;
        let usual = if scheme == "https" { "443" } else { "80" };
        let (host, port) = place
            .rsplit_once(':')
            .filter(|(_, port)| !port.ends_with(']'))
            .unwrap_or((place, usual));
        // An ordinary user cannot listen on a low port.
        let near = port.parse().ok().filter(|&port: &u16| port >= 1024).unwrap_or(DEFAULT_PORT);
        let option = if ssh_port == "22" { String::new() } else { format!(" -p {ssh_port}") };
        let tunnel = format!("  ssh -N -L {near}:{host}:{port}{option} {user}@{server}");
        if host == "127.0.0.1" {
            note("To reach it from your own machine, first run this there:");
            note(tunnel);
        } else {
            note(format_args!(
                "If your own machine cannot reach {host}, run this there, and open the link below:"
            ));
            note(tunnel);
            note(format_args!("  {scheme}://127.0.0.1:{near}/{path}"));
        }
        Some(())
    };
    explained().is_some()
}

pub(super) async fn open(
    client: &Client,
    job: Option<JobId>,
    print_only: bool,
    format: Format,
) -> Result<()> {
    let lease = super::borrow_existing(client).await?;
    let link: String = client.ask(Request::SignIn(job)).await?;
    if let Some(cluster) = client.local().filter(|_| lease.is_some()) {
        let _turn = cluster.take_turn()?;
        cluster.keep();
        note("The local cluster is now running to serve this page; `anthill down` stops it.");
    }
    output::single(format, "url", &link)?;
    if explain_tunnel(&link) {
        return Ok(());
    }

    let has_desktop =
        ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| std::env::var_os(name).is_some());
    if has_desktop && !print_only {
        let mut browser = Command::new("xdg-open");
        browser.arg(&link).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        anthill_agent::detach(&mut browser);
        if browser.spawn().is_err() {
            note("There is no xdg-open here, so paste the link into a browser.");
        }
    }
    Ok(())
}

pub(super) async fn report(client: &Client, id: JobId, path: Option<PathBuf>) -> Result<()> {
    let profile: Box<Profile> = client.ask(Request::Profile(id, None)).await?;
    output::save(
        &path.unwrap_or_else(|| format!("job-{id}.html").into()),
        anthill_web::report(&profile)?.as_bytes(),
    )
}

pub(super) async fn token(
    client: &Client,
    lifetime_seconds: u64,
    administers: bool,
    format: Format,
) -> Result<()> {
    output::single(
        format,
        "token",
        client.ask::<String>(Request::Token { lifetime_seconds, administers }).await?,
    )
}

pub(super) async fn revoke(
    client: &Client,
    TokenCommand::Revoke { token, user, .. }: TokenCommand,
) -> Result<()> {
    let revocation = match token {
        Some(token) if token == "-" => {
            Revocation::Token(std::io::read_to_string(std::io::stdin())?)
        }
        Some(token) => Revocation::Token(token),
        None => Revocation::AllOf(user),
    };
    Ok(client.ask::<String>(Request::Revoke(revocation)).await.map(drop)?)
}
