//! The Unix socket on which a workstation's owner reads and changes their sharing terms. It needs
//! no collector and no token.

use std::path::Path;
use std::sync::Arc;

use anthill_protocol::config::workstation::{SharingStatus, SharingTerms};
use anthill_protocol::encoding::disk::FileError;
use anthill_protocol::rpc::request::ApiError;
use anthill_transport::blocking::run_blocking;
use anthill_transport::error::LinkError;
use anthill_transport::link;
use tokio::net::UnixStream;
use tokio::net::unix::UCred;
use tokio::time::timeout;

use super::OwnerPolicy;
use crate::connection::local_socket::{self, IO_TIMEOUT};
use crate::jobs::attempts::Attempts;

const SOCKET_NAME: &str = "owner.sock";
const MAX_BYTES: usize = 16 << 10;

/// Sends any new `terms` to the agent whose directory is `dir`, and returns its sharing status.
pub async fn request_sharing(
    dir: &Path,
    terms: Option<&SharingTerms>,
) -> Result<Result<SharingStatus, ApiError>, LinkError> {
    let mut stream = local_socket::connect_to(dir, SOCKET_NAME).await?;
    link::send(&mut stream, &terms).await?;
    let answer = timeout(IO_TIMEOUT, link::receive(&mut stream, MAX_BYTES)).await;
    answer.unwrap_or(Err(LinkError::Closed))
}

pub(crate) async fn serve(policy: Option<Arc<OwnerPolicy>>, attempts: Arc<Attempts>) -> FileError {
    let Some(policy) = policy else { return std::future::pending().await };
    let listener = match local_socket::bind_as(&policy.dir, SOCKET_NAME, local_socket::mode()) {
        Ok(listener) => listener,
        Err(error) => return error,
    };
    let handle_connection = |stream, caller| {
        timeout(IO_TIMEOUT, policy.clone().handle_connection(stream, caller, attempts.clone()))
    };
    match local_socket::accept_connections(listener, handle_connection).await {}
}

impl OwnerPolicy {
    async fn handle_connection(
        self: Arc<Self>,
        mut stream: UnixStream,
        caller: UCred,
        attempts: Arc<Attempts>,
    ) -> Result<(), LinkError> {
        let terms: Option<SharingTerms> = link::receive(&mut stream, MAX_BYTES).await?;
        let answer = async {
            if terms.is_some() {
                self.authorize(caller).await?;
            }
            let sharing = run_blocking(move || self.update_terms(terms, &attempts)).await;
            sharing.map_err(|error| ApiError::NotNow(error.to_string()))
        };
        link::send(&mut stream, &answer.await).await
    }

    async fn authorize(&self, caller: UCred) -> Result<(), ApiError> {
        let uid = caller.uid();
        let owners = &self.owner.users;
        let why = if [0, nix::unistd::geteuid().as_raw()].contains(&uid) {
            return Ok(());
        } else if !caller
            .pid()
            .is_some_and(|pid| anthill_executor::usage::login_processes::is_login_process(pid, uid))
        {
            "only a user who works at this machine may change how it is shared; a job may not"
                .into()
        } else if owners.is_empty() || owners.contains(&local_socket::look_up_user(uid).await?.name)
        {
            return Ok(());
        } else {
            let names: Vec<&str> = owners.iter().map(String::as_str).collect();
            format!("only {} may change how this machine is shared", names.join(" or "))
        };
        Err(ApiError::Forbidden(why))
    }
}
