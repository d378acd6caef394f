//! Both sides of the times and sizes at which behaviour changes.
