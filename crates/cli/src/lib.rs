//! The `gpumem` command. It does not link the core: it loads the installed library, as programs do.

pub mod doctor;
pub mod layout;
pub mod report;
pub mod run;
pub mod text;

#[path = "../../../src/trace/format.rs"]
pub mod format;
#[path = "../../../src/driver/sys.rs"]
pub mod sys;
