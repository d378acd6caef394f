//! The cluster's settings and public keys, the queue's rules, and a workstation's sharing terms.

pub mod budget;
pub(crate) mod hours;
pub mod keys;
pub mod qos;
pub mod rules;
pub mod settings;
pub mod workstation;
