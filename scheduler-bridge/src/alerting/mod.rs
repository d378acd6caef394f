pub(crate) mod alerts;
mod notifications;
pub(crate) mod reaction_runner;
