//! The operations that every front end calls: pointer queries, sharing and explanations.
//!
//! The C interfaces and the intercepted entry points both come here, so they give the same answers. Each
//! operation joins the layers below, and chooses between the registry and the driver by the present trust.
//! Nothing here starts gpumem, reads a C pointer, or turns an error into an interface's code.

pub mod cuda_ipc;
pub mod explain;
pub mod query;
pub mod share;
