//! The GPU back end of MPL, MPICH's portability layer, for MPICH 4.0 to 5.0.
//!
//! One archive holds every version's functions, and the lists in `exports/` make each adapter from it. All
//! memory state lives in `libgpumem`, which is reached through its C API only.
//!
//! libmpi must be relinked with the adapter for its own release series, and any other ends the process at
//! load. The adapters link neither CUDA nor MPICH, and have no kernels.

mod abi;
mod devices;
mod driver;
mod error;
mod frees;
mod gpumem;
mod libmpi;
mod mpl;
mod series;
mod symbol;
mod versions;
