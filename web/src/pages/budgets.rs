//! The page that shows what is left of each account's budget.

use anthill_protocol::config::budget::{BudgetView, format_cpu_hours};
use anthill_protocol::rpc::request::Request;
use askama::Template;
use axum::Extension;

use super::{Frame, PageResult, render};
use crate::server::state::Session;

/// A budget, with its figures as they are shown.
struct BudgetRow {
    view: BudgetView,
    /// The budget, what is spent, what is committed, and the balance.
    hours: [String; 4],
    /// The fraction of the budget that is spent or committed.
    taken: f64,
}

impl From<BudgetView> for BudgetRow {
    fn from(view: BudgetView) -> Self {
        let total = view.budget.cpu_hours;
        let hours = [total, view.spent_cpu_hours, view.committed_cpu_hours, view.balance_cpu_hours];
        let taken = if total > 0.0 { 1.0 - view.balance_cpu_hours / total } else { 1.0 };
        Self { view, hours: hours.map(format_cpu_hours), taken }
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
