//! Reservations are held to their owners' limits.
