# A new buffer for each message, and the halo exchange, under `gpumem run --cache`.
# timeout: 180
needs_open_mpi
run_mpi new-buffers halo
