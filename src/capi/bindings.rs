//! Functions for language bindings.
