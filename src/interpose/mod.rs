//! Stands between the program and the driver: the intercepted entry points, and start-up.
//!
//! `startup.rs` patches the entry points that `table.rs` lists, and `attach.rs` checks that the patches work.
//! Each call then goes through `dispatch.rs` to one handler, which gets it as a [`call::Call`]. The handlers in
//! `track` only follow the program, and those in `answer` may reply for the driver.
//!
//! gpumem's own calls and those of a forked child go straight to the driver. So do all calls once the
//! interception has lost its trust, except those that keep gpumem's blocks and handles working.

mod answer;
mod attach;
mod call;
mod dispatch;
pub mod forward;
pub mod mpich_cache;
pub mod startup;
mod table;
mod track;

pub use answer::pointer::recall_one;
pub use attach::is_attached;
