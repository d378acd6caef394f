//! Accepts connections, authenticates callers, and limits the resources that each can take.

pub(crate) mod assets;
pub(crate) mod auth;
pub(crate) mod connections;
pub(crate) mod cookies;
pub(crate) mod error;
pub(crate) mod https;
pub(crate) mod openid;
pub(crate) mod parameters;
pub(crate) mod plain_http;
mod rate_limit;
pub(crate) mod response_limits;
pub(crate) mod state;
pub(crate) mod uploads;
pub(crate) mod user_agent;
