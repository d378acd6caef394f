pub(crate) mod backup;
pub mod data_dir;
mod enrolment;
