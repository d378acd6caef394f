pub(crate) mod attempts;
pub mod watchdog;
