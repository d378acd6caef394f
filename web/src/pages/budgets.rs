//! The page that shows what is left of each account's budget.

use anthill_protocol::config::budget::{BudgetView, format_cpu_hours};
use anthill_protocol::rpc::request::Request;
use askama::Template;
use axum::Extension;
use jiff::Timestamp;

use super::{Frame, PageResult, render};
use crate::server::state::Session;

/// A budget, with its figures as they are shown.
struct BudgetRow {
    view: BudgetView,
    /// The budget, what is spent, what is committed, and the balance, each with its label.
    hours: [(&'static str, String); 4],
    /// The fraction of the budget that is spent or committed.
    taken: f64,
    is_used_up: bool,
}

impl From<BudgetView> for BudgetRow {
    fn from(view: BudgetView) -> Self {
        let total = view.budget.cpu_hours;
        let hours = [
            ("CPU-hours", total),
            ("Spent", view.spent_cpu_hours),
            ("Committed", view.committed_cpu_hours),
            ("Balance", view.balance_cpu_hours),
        ];
        let hours = hours.map(|(label, hours)| (label, format_cpu_hours(hours)));
        let taken = if total > 0.0 { 1.0 - view.balance_cpu_hours / total } else { 1.0 };
        let is_used_up = view.runs_out_at.is_some_and(|at| at <= Timestamp::now());
        Self { view, hours, taken, is_used_up }
    }
}

#[derive(Template)]
#[template(path = "budgets.html")]
struct BudgetsPage {
    frame: Frame,
    rows: Vec<BudgetRow>,
}

pub(super) async fn page(session: Extension<Session>) -> PageResult {
    let budgets: Vec<BudgetView> = session.request(Request::Budgets).await?;
    let rows = budgets.into_iter().map(BudgetRow::from).collect();
    render(BudgetsPage { frame: session.frame("Budgets", true), rows })
}
