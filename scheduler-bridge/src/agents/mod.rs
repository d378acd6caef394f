mod agent_queries;
mod connections;
mod dispatch;
mod health;
mod liveness;
