//! `open`, `report` and `token`: the ways from the terminal to the pages and the API.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anthill_protocol::JobId;
use anthill_protocol::profile::Profile;
use anthill_protocol::request::Request;
use anyhow::{Context, Result};

use crate::client::Client;
use crate::output::{self, Format, note};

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
    let profile: Box<Profile> = client.ask(Request::Profile(id)).await?;
    let html = anthill_web::report(&profile)?;
    let path = path.unwrap_or_else(|| format!("job-{id}.html").into());
    if path.as_os_str() == "-" {
        return Ok(std::io::stdout().write_all(html.as_bytes())?);
    }
    std::fs::write(&path, html).with_context(|| format!("cannot write {}", path.display()))?;
    note(format_args!("Wrote {}", path.display()));
    Ok(())
}

pub(super) async fn token(client: &Client, lifetime_seconds: u64, format: Format) -> Result<()> {
    output::single(
        format,
        "token",
        client.ask::<String>(Request::Token { lifetime_seconds }).await?,
    )
}
