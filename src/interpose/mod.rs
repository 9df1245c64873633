//! Stands between the program and the driver: the intercepted entry points, and start-up.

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
