# Each MPI sends stream-ordered memory from gpumem's pool, under MPS.
# timeout: 90
needs_gpu
needs_open_mpi
read -ra options <<<"${MPI_OPTIONS:-}"
run_mpi pool-bench --mps "${options[@]}"
