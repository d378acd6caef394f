//! Detects daemons of the first release, which silently drop the settings and filters that they do
//! not know.

use anthill_client::client::Client;
use anthill_protocol::config::budget::BudgetView;
use anthill_protocol::rpc::request::Request;
use anyhow::{Context, Result};

/// Fails if such a daemon handles this client's requests. It cannot read a request for the budgets,
/// so that request shows whether there is one.
pub(super) async fn require_upgraded_daemons(client: &Client, feature: &str) -> Result<()> {
    let answer = client.request::<Vec<BudgetView>>(Request::Budgets).await;
    answer.map(drop).with_context(|| {
        format!("{feature} needs this machine's daemon and the collectors to be upgraded")
    })
}
