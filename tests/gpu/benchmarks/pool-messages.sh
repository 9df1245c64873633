# Each MPI sends stream-ordered memory from gpumem's pool.
# timeout: 90
needs_gpu
needs_open_mpi
run_mpi pool-bench
