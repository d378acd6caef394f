pub mod client;
pub mod deployment;
pub mod job;
pub mod lifecycle;
pub mod terminal;
