# Random MPI programs on stock and under gpumem, under MPS and then without it.
# RANDOM_OPTIONS holds more options for tests/mpi/run.py, such as --only or --first-seed.
# alone
# timeout: 580
needs_open_mpi
unpack_ucx || echo "The bundle has only one UCX"
read -ra options <<<"--seeds 20 ${RANDOM_OPTIONS:-}"
status=0
[ -n "$SIMULATED" ] || run_mpi random --mps "${options[@]}" || status=1
run_mpi random "${options[@]}" || status=1
exit $status
