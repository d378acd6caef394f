pub(crate) mod directives;
pub(crate) mod getopt;
pub(crate) mod tables;
pub(crate) mod translate;
