//! Loaded modules and libraries.

use super::handle::Handle;
use std::collections::HashMap;

pub struct Module {
    /// The module's context, or `None` for a library, which belongs to no context.
    pub context: Option<Handle>,
    /// The globals' addresses, by context and name.
    pub globals: HashMap<(Handle, &'static str), usize>,
    pub functions: HashMap<String, Handle>,
    /// The values that were set, by function and `CUfunction_attribute`.
    pub attributes: HashMap<(Handle, u32), i32>,
}
