mod access;
pub(crate) mod caller;
pub(crate) mod tokens;
