//! The GPU memory layer for MPI and NCCL programs.
