//! The queries and views behind the commands and the HTTP API.

pub mod credentials;
pub mod dry_run;
pub mod import;
pub mod keys;
pub mod listing;
pub mod priority;
pub mod profile;
pub mod promql;
pub mod search;
pub mod stacks;
pub mod status;
pub mod steps;
pub mod timeline;
pub mod usage;
pub mod utilization;
pub mod view;
