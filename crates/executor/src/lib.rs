pub mod attempt;
pub mod containment;
pub mod os;
pub mod step;
pub mod supervisor;
pub mod usage;
