//! Sends HTTP requests and e-mail, and runs admins' programs. All of these block.

pub mod http;
pub(crate) mod limits;
pub(crate) mod mail;
pub(crate) mod permissions;
pub(crate) mod program;
