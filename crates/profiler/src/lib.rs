pub mod process;
pub mod sampling;
