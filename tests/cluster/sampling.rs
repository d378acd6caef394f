//! What a job's profile and peak say, against what the job really did.
