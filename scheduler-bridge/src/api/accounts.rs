//! Handles the parts of a change to an account that concern its budget and its managers.

use std::collections::BTreeSet;

use anthill_protocol::RandomId;
use anthill_protocol::config::rules::{Account, RuleChange};
use anthill_protocol::rpc::request::{AdminRequest, ApiError, forbidden};

use super::Api;
use crate::auth::caller::Caller;

impl Api {
    /// Replaces an account's members, for one of its managers. The change goes into the admins'
    /// log.
    pub(crate) async fn set_members(
        &self,
        caller: &Caller,
        id: RandomId,
        account: String,
        members: BTreeSet<String>,
    ) -> Result<String, ApiError> {
        if !self.views.is_manager(caller, &account) {
            let name = caller.name();
            return forbidden(format!("{name} is not a manager of the account {account:.70}"));
        }
        self.administer(caller, id, AdminRequest::Rule(RuleChange::Members(account, members))).await
    }

    /// Fills in the uids of the account's managers, and refuses a manager whose uid is unknown. A
    /// uid that is already there is kept, so that a change to another option cannot pass a
    /// manager's rights to a new user of the same name.
    pub(super) async fn complete_account(&self, account: &mut Account) -> Result<(), ApiError> {
        // A collector of the first release would drop these fields, and its state would diverge.
        if account.has_newer_settings() {
            self.auth.require_upgraded_collectors(
                "giving an account a budget or managers, or making it a user's default,",
            )?;
        }
        account.added_by_managers.retain(|name| account.users.contains(name));
        account.manager_uids.retain(|name, _| account.managers.contains(name));
        let new = account.managers.iter().filter(|name| !account.manager_uids.contains_key(*name));
        let new: BTreeSet<String> = new.cloned().collect();
        for manager in self.known_users(new).await? {
            let Some(uid) = self.best_known_uid(&manager) else {
                return Err(ApiError::Invalid(format!(
                    "the collector does not know the uid of {}, who must first submit a job",
                    manager.name
                )));
            };
            account.manager_uids.insert(manager.name, uid);
        }
        Ok(())
    }
}
