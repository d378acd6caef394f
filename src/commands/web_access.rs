//! The `open`, `report` and `token` commands, which give access to the web pages and the API.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, Format, note};
use anthill_protocol::api::profile::Profile;
use anthill_protocol::rpc::request::{Request, Revocation};
use anthill_protocol::{Address, DEFAULT_PORT, JobId};
use anyhow::Result;
use nix::unistd::{User, getuid};

use crate::cli::history::TokenCommand;

/// In an SSH session, explains how to tunnel to `link` from the user's own machine. Returns whether
/// it printed anything.
pub(super) fn explain_tunnel(link: &str) -> bool {
    let explained = || {
        let connection = std::env::var("SSH_CONNECTION").ok()?;
        let [_, _, server, ssh_port] = connection.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let (scheme, rest) = link.split_once("://")?;
        let (_, path) = rest.split_once('/')?;
        let address = Address::from_url(link)?;
        let host = &address.host;
        let user = User::from_uid(getuid()).ok()??.name;
        // An ordinary user cannot listen on a port below 1024.
        let local_port = if address.port >= 1024 { address.port } else { DEFAULT_PORT };
        let option = if ssh_port == "22" { String::new() } else { format!(" -p {ssh_port}") };
        let tunnel = format!("  ssh -N -L {local_port}:{address}{option} {user}@{server}");
        if host == "127.0.0.1" {
            note(
                "To reach this page from your own machine, first run this command on that \
                 machine:",
            );
            note(tunnel);
        } else {
            note(format_args!(
                "If your own machine cannot reach {host}, run this command on it, and open the \
                 link below:"
            ));
            note(tunnel);
            note(format_args!("  {scheme}://127.0.0.1:{local_port}/{path}"));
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
    let lease = anthill_client::lifecycle::lease::lease_existing_cluster(client).await?;
    let link: String = client.request(Request::SignIn(job)).await?;
    if let Some(cluster) = client.local().filter(|_| lease.is_some()) {
        let _lock = cluster.lock_lifecycle()?;
        cluster.make_persistent();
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
        anthill_executor::os::process::detach(&mut browser);
        if browser.spawn().is_err() {
            note("There is no xdg-open here, so paste the link into a browser.");
        }
    }
    Ok(())
}

pub(super) async fn report(client: &Client, id: JobId, path: Option<PathBuf>) -> Result<()> {
    let profile: Box<Profile> = client.request(Request::Profile(id, None)).await?;
    let stacks = |selection| client.request(Request::StackReport { job: id, selection });
    let page = anthill_web::report(*profile, stacks).await?;
    output::save(&path.unwrap_or_else(|| format!("job-{id}.html").into()), page.as_bytes())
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
        client.request::<String>(Request::Token { lifetime_seconds, administers }).await?,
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
    Ok(client.request::<String>(Request::Revoke(revocation)).await.map(drop)?)
}
