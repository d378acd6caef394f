//! Jobs whose supervision fails, or that reach a default limit.
