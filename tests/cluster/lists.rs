//! Long lists and large answers.
