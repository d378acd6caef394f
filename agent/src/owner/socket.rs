//! The socket on which a workstation's owner reads and changes their terms. It needs no collector
//! and no token.

use std::path::Path;
use std::sync::Arc;

use anthill_protocol::blocking::off_thread;
use anthill_protocol::disk::FileError;
use anthill_protocol::link::{self, LinkError};
use anthill_protocol::owner::{Sharing, Terms};
use anthill_protocol::request::Refusal;
use tokio::net::UnixStream;
use tokio::net::unix::UCred;
use tokio::time::timeout;

use super::Steward;
use crate::attempts::Attempts;
use crate::socket::{self, STEP_DEADLINE};
use crate::tenancy;

const NAME: &str = "owner.sock";
const MAX_BYTES: usize = 16 << 10;

/// Of the agent whose folder is `dir`, after it has taken any new terms.
pub async fn ask(dir: &Path, terms: Option<&Terms>) -> Result<Result<Sharing, Refusal>, LinkError> {
    let mut stream = socket::connect_to(dir, NAME).await?;
    link::send(&mut stream, &terms).await?;
    let answer = timeout(STEP_DEADLINE, link::receive(&mut stream, MAX_BYTES)).await;
    answer.unwrap_or(Err(LinkError::Closed))
}

pub(crate) async fn serve(steward: Option<Arc<Steward>>, attempts: Arc<Attempts>) -> FileError {
    let Some(steward) = steward else { return std::future::pending().await };
    let listener = match socket::bind_as(&steward.dir, NAME, socket::mode()) {
        Ok(listener) => listener,
        Err(error) => return error,
    };
    let talk = |stream, caller| {
        timeout(STEP_DEADLINE, steward.clone().talk(stream, caller, attempts.clone()))
    };
    match socket::take_calls(listener, talk).await {}
}

impl Steward {
    async fn talk(
        self: Arc<Self>,
        mut stream: UnixStream,
        caller: UCred,
        attempts: Arc<Attempts>,
    ) -> Result<(), LinkError> {
        let terms: Option<Terms> = link::receive(&mut stream, MAX_BYTES).await?;
        let answer = async {
            if terms.is_some() {
                self.admit(caller).await?;
            }
            let sharing = off_thread(move || self.consult(terms, &attempts)).await;
            sharing.map_err(|error| Refusal::NotNow(error.to_string()))
        };
        link::send(&mut stream, &answer.await).await
    }

    async fn admit(&self, caller: UCred) -> Result<(), Refusal> {
        let (uid, owners) = (caller.uid(), &self.owner.users);
        let why = if [0, nix::unistd::geteuid().as_raw()].contains(&uid) {
            return Ok(());
        } else if !caller.pid().is_some_and(|pid| tenancy::is_a_persons(pid, uid)) {
            "only someone who works at this machine may change how it is shared, and no job".into()
        } else if owners.is_empty() || owners.contains(&socket::look_up(uid).await?.name) {
            return Ok(());
        } else {
            let names: Vec<&str> = owners.iter().map(String::as_str).collect();
            format!("this machine is shared as {} decides", names.join(" or "))
        };
        Err(Refusal::Forbidden(why))
    }
}
