# Messages of derived datatypes, with and without `gpumem run`.
# timeout: 120
needs_gpu
needs_open_mpi
run_mpi columns
