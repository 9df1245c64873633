# Messages of derived datatypes under MPS, with and without `gpumem run`.
# timeout: 120
needs_gpu
needs_open_mpi
run_mpi columns --mps
