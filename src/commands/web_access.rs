//! The `open` and `token` commands, which give access to the web pages and the API.

use std::process::{Command, Stdio};

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, Format, local_time, note, or_dash};
use anthill_protocol::api::credentials::{CredentialView, full_list_warning};
use anthill_protocol::rpc::request::{Request, Revocation};
use anthill_protocol::{Address, DEFAULT_PORT, JobId};
use anyhow::{Result, ensure};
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

pub(super) async fn token(
    client: &Client,
    lifetime_seconds: u64,
    administers: bool,
    name: Option<String>,
    format: Format,
) -> Result<()> {
    output::single(
        format,
        "token",
        client.request::<String>(Request::Token { lifetime_seconds, administers, name }).await?,
    )
}

pub(super) async fn token_command(
    client: &Client,
    command: TokenCommand,
    format: Format,
) -> Result<()> {
    match command {
        TokenCommand::List { user } => list(client, user, format).await,
        TokenCommand::Revoke { token, user, .. } => {
            let request = Request::Revoke(revocation(token, user)?);
            Ok(client.request::<String>(request).await.map(drop)?)
        }
    }
}

async fn list(client: &Client, user: Option<String>, format: Format) -> Result<()> {
    let listed: Vec<CredentialView> = client.request(Request::Credentials(user)).await?;
    let rows = listed.iter().map(|one| {
        let cells = vec![
            one.id.clone(),
            format!("{}{}", if one.is_admin { "admin " } else { "" }, one.kind),
            or_dash(one.created_at.map(local_time)),
            local_time(one.expires_at),
            or_dash(one.description.as_ref()),
        ];
        (serde_json::json!(one), cells)
    });
    let columns = "id kind description created_at expires_at is_admin is_current";
    output::rows(format, columns, "ID KIND CREATED EXPIRES DESCRIPTION", rows)?;
    if let Some(warning) = full_list_warning(&listed) {
        note(warning);
    }
    Ok(())
}

/// Interprets the arguments of `token revoke`. A token is far longer than an id.
fn revocation(token_or_id: Option<String>, user: Option<String>) -> Result<Revocation> {
    const MAX_ID_BYTES: usize = 32;
    let text = match token_or_id {
        None => return Ok(Revocation::AllOf(user)),
        Some(dash) if dash == "-" => std::io::read_to_string(std::io::stdin())?,
        Some(text) => text,
    };
    let id = text.trim();
    if (1..=MAX_ID_BYTES).contains(&id.len()) && id.chars().all(|c| c.is_ascii_hexdigit()) {
        return Ok(Revocation::Listed { user, id: id.into() });
    }
    ensure!(user.is_none(), "--user goes with --all, or with an id from `anthill token list`");
    Ok(Revocation::Token(text))
}
