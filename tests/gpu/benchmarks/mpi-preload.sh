# Unmodified MPI libraries, with and without `gpumem run`.
# timeout: 240
needs_open_mpi
run_mpi preload-bench
