//! Settings from text to values and errors.
