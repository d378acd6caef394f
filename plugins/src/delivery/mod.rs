pub mod http;
pub(crate) mod mail;
pub(crate) mod program;
