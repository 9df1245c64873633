# Unmodified MPI libraries under MPS, with and without `gpumem run`.
# MPI_OPTIONS holds more options for tests/mpi/run.py, such as --only or --rounds.
# timeout: 400
needs_gpu
needs_open_mpi
read -ra options <<<"${MPI_OPTIONS:-}"
run_mpi preload-bench --mps "${options[@]}"
