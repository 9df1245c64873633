//! Modules, functions and tensor maps.
