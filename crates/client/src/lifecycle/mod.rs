pub mod lease;
pub mod options;
pub mod processes;
pub mod settings;
