//! Who the caller is, the tokens that identify them, and the rights that each request needs.

mod access;
pub(crate) mod caller;
pub(crate) mod keyring;
pub(crate) mod rights;
mod sign_outs;
pub(crate) mod tokens;

use std::sync::Arc;

use anthill_protocol::rpc::request::{ApiError, forbidden};
use anthill_protocol::{Identity, Role, User};
use anthill_transport::mesh::Mesh;
use jiff::Timestamp;

use caller::{Caller, Voucher};
use sign_outs::PendingSignOuts;
use tokens::{TokenPurpose, TokenSigner};

/// Identifies callers, and decides what they may do.
pub(crate) struct Authenticator {
    pub(crate) mesh: Arc<Mesh>,
    /// The uid that runs the collector, which counts as root on the collector's machine.
    pub(crate) owner_uid: u32,
    pub(crate) is_local_cluster: bool,
    pub(crate) tokens: TokenSigner,
    pub(crate) pending_sign_outs: PendingSignOuts,
}

impl Authenticator {
    /// Returns the caller that a cookie or API token identifies, if it is valid.
    pub(crate) fn authenticate(&self, purpose: TokenPurpose, token: &str) -> Option<Caller> {
        let caller = self.tokens.verify(purpose, token, &self.mesh.settings(), Timestamp::now())?;
        let presented = caller.presented.as_ref();
        let has_signed_out = presented.is_some_and(|it| self.pending_sign_outs.contains(&it.token));
        (!has_signed_out).then_some(caller)
    }

    pub(crate) fn issue_token(
        &self,
        purpose: TokenPurpose,
        caller: &Caller,
        seconds: u64,
    ) -> String {
        let expires = Timestamp::now().as_second().saturating_add_unsigned(seconds);
        self.tokens.issue(purpose, caller, &self.mesh.settings(), expires)
    }

    /// Returns `caller` with the rights that `key` gives, if it is a valid page key of theirs.
    pub(crate) fn with_page_key(&self, caller: &Caller, key: &str) -> Option<Caller> {
        let holder = self.authenticate(TokenPurpose::PageKey, key)?;
        (holder.user == caller.user)
            .then(|| Caller { presented: caller.presented.clone(), ..holder })
    }

    /// Identifies a user whose request `machine` relays: by their token, or else by the machine's
    /// word if it may vouch for users.
    pub(crate) fn identify(
        &self,
        machine: &Identity,
        user: User,
        token: Option<&str>,
    ) -> Result<Caller, ApiError> {
        Ok(match (token, machine.role) {
            (Some(token), _) => match self.authenticate(TokenPurpose::Api, token) {
                Some(caller) => caller,
                None => {
                    return forbidden(
                        "ANTHILL_TOKEN has expired or been revoked, or is not this cluster's",
                    );
                }
            },
            (None, Role::Workstation | Role::Guest | Role::Job) => {
                return forbidden(
                    "a workstation is not trusted to identify its users; set ANTHILL_TOKEN to \
                     what `anthill token` prints on a managed node",
                );
            }
            (None, role) => {
                // A local cluster's nodes are all on its collectors' machine, so they count as
                // collectors here.
                let is_ours = role == Role::Collector || self.is_local_cluster;
                let is_collectors_root = is_ours && [0, self.owner_uid].contains(&user.uid);
                let voucher = if is_ours {
                    Voucher::Collector
                } else {
                    Voucher::Node { name: machine.machine.clone(), enrolment: machine.enrolment }
                };
                let machine = Some(machine.machine.clone());
                Caller {
                    user,
                    machine,
                    is_collectors_root,
                    may_administer: true,
                    read_only: false,
                    has_page_key: false,
                    voucher,
                    token: None,
                    presented: None,
                }
            }
        })
    }
}
