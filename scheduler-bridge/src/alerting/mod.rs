//! Runs reactions, and handles alerts and e-mail notifications.

pub(crate) mod alerts;
mod digest_text;
mod finished_jobs;
mod notifications;
pub(crate) mod reaction_runner;
pub(crate) mod weekly_digest;
