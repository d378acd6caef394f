//! A job's life: admission, the queue, attempts, suspension, actions by reactions, and recovery.

pub(crate) mod admission;
mod attempt;
mod choices;
pub(crate) mod dependencies;
mod owner_eviction;
mod qos_admission;
mod queue;
mod recovery;
mod remediation;
pub(crate) mod settlement;
mod suspension;
mod timeline;
mod what_if;
