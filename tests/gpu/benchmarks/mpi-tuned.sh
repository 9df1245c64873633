# Messages from kept buffers of 8 bytes to 1 GiB under MPS, in enough jobs to show a twentieth.
# MPI_OPTIONS holds more options for tests/mpi/run.py, such as --only or --rounds.
# timeout: 300
needs_gpu
needs_open_mpi
read -ra options <<<"--rounds 9 ${MPI_OPTIONS:-}"
run_mpi tuned --mps "${options[@]}"
