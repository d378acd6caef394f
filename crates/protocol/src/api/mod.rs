pub mod import;
pub mod listing;
pub mod profile;
pub mod search;
pub mod status;
pub mod usage;
pub mod view;
