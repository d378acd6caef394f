pub(crate) mod hours;
pub mod rules;
pub mod settings;
pub mod workstation;
