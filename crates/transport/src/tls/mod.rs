//! The cluster's certificate authority, and each machine's credentials.

pub mod authority;
pub mod credentials;
pub mod leaf;
