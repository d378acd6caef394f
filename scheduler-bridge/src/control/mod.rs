pub(crate) mod lost_jobs;
pub(crate) mod placement;
mod publish;
