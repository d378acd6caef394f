pub(crate) mod admission;
mod attempt;
pub(crate) mod origin;
mod owner_eviction;
mod queue;
pub(crate) mod remediation;
mod suspension;
mod timeline;
