//! Runs reactions, and handles alerts and e-mail notifications.

pub(crate) mod alerts;
mod notifications;
pub(crate) mod reaction_runner;
