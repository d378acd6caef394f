//! Slurm's commands, scripts and accounting. The ignored tests need a real Slurm, or tools that
//! drive it.

mod accounting;
mod beside;
mod commands;
mod daemons;
mod in_place;
mod json_shape;
mod moving;
mod reports;
mod scripts;
