# A new buffer for each message, and the halo exchange, under MPS and `gpumem run --cache`.
# timeout: 300
needs_open_mpi
read -ra options <<<"${MPI_OPTIONS:-}"
[ -n "$SIMULATED" ] || options+=(--mps)
run_mpi new-buffers halo "${options[@]}"
