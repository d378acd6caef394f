//! The collector's side of its agents: orders and reports, queries, health, and the nodes' load.

pub(crate) mod agent_queries;
pub(crate) mod dispatch;
pub(crate) mod health;
pub(crate) mod liveness;
pub(crate) mod recent_totals;
