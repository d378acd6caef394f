//! Damaged and missing files, and the remedies that the daemons name.
