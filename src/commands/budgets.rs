//! The `budgets` command, which shows what is left of each account's budget.

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, Format, local_time, or_dash};
use anthill_protocol::config::budget::{BudgetView, format_cpu_hours};
use anthill_protocol::rpc::request::Request;
use anyhow::Result;
use serde_json::json;

pub(super) async fn list(client: &Client, format: Format) -> Result<()> {
    let all: Vec<BudgetView> = client.request(Request::Budgets).await?;
    let rows = all.into_iter().map(|one| {
        let cells = vec![
            one.account.clone(),
            format_cpu_hours(one.budget.cpu_hours),
            one.budget.period.to_string(),
            format_cpu_hours(one.spent_cpu_hours),
            format_cpu_hours(one.committed_cpu_hours),
            format_cpu_hours(one.balance_cpu_hours),
            or_dash(one.runs_out_at.map(local_time)),
            or_dash(one.renews_at.map(local_time)),
            one.budget.gpu_weight.to_string(),
            one.budget.memory_weight.to_string(),
        ];
        (json!(one), cells)
    });
    output::rows(
        format,
        "account budget.cpu_hours budget.period spent_cpu_hours committed_cpu_hours \
         balance_cpu_hours runs_out_at renews_at budget.gpu_weight budget.memory_weight",
        "ACCOUNT CPU-HOURS PERIOD SPENT COMMITTED BALANCE RUNS-OUT RENEWS PER-GPU PER-GIB",
        rows,
    )
}
