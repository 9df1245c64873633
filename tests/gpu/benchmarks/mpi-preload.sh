# Unmodified MPI libraries, with and without `gpumem run`.
# timeout: 120
needs_open_mpi
run_mpi --rounds 1 preload-bench
