#!/bin/bash
# Runs a bundle from `make bundle` on a GPU machine, which needs no Rust.
#
#   run.sh [--out DIR] [--sim] [--list] [STAGE | checks | benchmarks]...
#
# The stages in checks/ run in parallel, then those with a line "# alone" and those in benchmarks/
# one at a time. A stage exits with 0, or 77 if it was skipped.
# DIR gets summary.txt, checks.log, benchmarks.log and bench.jsonl.
# --sim rehearses on the simulator. CUDA_DIR and NCCL_DIR, each with include/ and lib/, are looked
# for if unset.
set -u
shopt -s nullglob

BUNDLE=$(cd "$(dirname "$0")" && pwd)
PREFIX=$BUNDLE/prefix
PROGRAMS=$BUNDLE/programs
RESULTS=$PWD/gpu-results
SIMULATED=
list_only=
selected=()
while [ $# -gt 0 ]; do
    case $1 in
    --out)
        RESULTS=$(realpath -m "${2:?--out needs a folder}")
        shift
        ;;
    --sim) SIMULATED=1 ;;
    --list) list_only=1 ;;
    checks | benchmarks) selected+=("$BUNDLE/$1"/*.sh) ;;
    *)
        matches=("$BUNDLE"/*/"$1".sh)
        if [ ${#matches[@]} -eq 0 ]; then
            echo "run.sh: no stage or option is named $1; try --list" >&2
            exit 2
        fi
        selected+=("${matches[@]}")
        ;;
    esac
    shift
done
[ ${#selected[@]} -gt 0 ] || selected=("$BUNDLE"/{checks,benchmarks}/*.sh)
if [ -n "$list_only" ]; then
    basename -s .sh "${selected[@]}"
    exit
fi

nccl_from_pip() {
    python3 -c 'import nvidia.nccl as nccl; print(nccl.__path__[0])' 2>/dev/null
}

: "${CUDA_DIR:=${CUDA_HOME:-/usr/local/cuda}}" "${NCCL_DIR:=$(nccl_from_pip || echo /usr)}"
PATH=$PREFIX/bin:$PATH:$CUDA_DIR/bin
PKG_CONFIG_PATH=$PREFIX/lib/pkgconfig
LD_LIBRARY_PATH=$PREFIX/lib:$NCCL_DIR/lib:$CUDA_DIR/lib:$CUDA_DIR/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
[ -z "$SIMULATED" ] || LD_LIBRARY_PATH=$PREFIX/lib/gpumem/sim:$LD_LIBRARY_PATH
export BUNDLE PREFIX PROGRAMS RESULTS SIMULATED CUDA_DIR NCCL_DIR PKG_CONFIG_PATH LD_LIBRARY_PATH

# For the stages.
skip() {
    echo "$1"
    exit 77
}
needs_gpu() {
    [ -z "$SIMULATED" ] || skip "needs a real GPU"
}
needs_module() {
    python3 -c 'import importlib.util as u, sys; sys.exit(not u.find_spec(sys.argv[1]))' "$1" ||
        skip "needs the Python package $1"
}
needs_open_mpi() {
    [ -d "$BUNDLE/openmpi" ] || skip "the bundle has no Open MPI"
    unshare --map-root-user --net true || skip "needs a network namespace"
}
needs_mpich() {
    [ -d "$BUNDLE/mpich" ] || skip "the bundle has no MPICH: run make test-mpich before make bundle"
}
# Gives this stage's run_mpi an Open MPI with the other versions of UCX, which are packed.
unpack_ucx() {
    [ -e "$BUNDLE/openmpi/ucx.tar.xz" ] || return
    open_mpi_folder=$PWD/openmpi
    python3 -m tarfile --extract "$BUNDLE/openmpi/ucx.tar.xz" "$open_mpi_folder"
    ln -s "$BUNDLE"/openmpi/* "$open_mpi_folder"
}
# run_mpi ARGUMENT...: tests/mpi/run.py on the bundle's MPIs. MPICH_VERSIONS chooses among them.
run_mpi() {
    local mpis=(--openmpi "${open_mpi_folder:-$BUNDLE/openmpi}") version driver
    [ -d "$BUNDLE/openmpi" ] || mpis=()
    for version in ${MPICH_VERSIONS-$(ls "$BUNDLE/mpich" 2>/dev/null)}; do
        mpis+=(--mpich "$BUNDLE/mpich/$version")
    done
    # Stock MPICH opens the driver by a name that only a development package installs.
    driver=$(ldd "$BUNDLE"/{openmpi,mpich/*}/programs/latency 2>/dev/null | awk '$1 == "libcuda.so.1" && !seen++ {print $3}') || :
    ln -sf "$driver" libcuda.so
    LD_LIBRARY_PATH=$LD_LIBRARY_PATH:$PWD:$BUNDLE/openmpi/stock/lib \
        UCX_MODULE_DIR=$BUNDLE/openmpi/stock/lib/ucx PYTHONPATH=$BUNDLE/site${PYTHONPATH:+:$PYTHONPATH} \
        python3 "$BUNDLE/mpi/run.py" "${mpis[@]}" ${SIMULATED:+--sim} "$@"
}
export -f skip needs_gpu needs_module needs_open_mpi needs_mpich unpack_ucx run_mpi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$RESULTS" "$scratch"/{checks,benchmarks}
: >"$RESULTS/summary.txt"

run_stage() {
    local name=${1#"$BUNDLE/"} started=$SECONDS limit verdict
    local folder=$scratch/${name%.sh}
    local log=$folder.log
    limit=$(sed -n 's/^# timeout: //p' "$1")
    mkdir -p "$folder"
    (cd "$folder" && timeout -k 3 "${limit:-60}" bash -eu -o pipefail "$1") </dev/null >"$log" 2>&1
    case $? in
    0) verdict="ok   ${name%.sh} ($((SECONDS - started)) s)" ;;
    77) verdict="skip ${name%.sh} ($(tail -n 1 "$log"))" ;;
    124) verdict="FAIL ${name%.sh} (timed out)" ;;
    *) verdict="FAIL ${name%.sh} (exit $?)" ;;
    esac
    echo "$verdict" | tee -a "$RESULTS/summary.txt"
    [[ $verdict != FAIL* ]] || tail -n 12 "$log" | sed 's/^/     | /'
    { echo "==== $verdict" && cat "$log"; } | flock "$scratch" cat >>"$RESULTS/${name%/*}.log"
}

rm -f "$RESULTS"/{checks,benchmarks}.log
[ -n "$SIMULATED" ] || nvidia-smi --query-gpu=name,driver_version --format=csv,noheader |
    tee -a "$RESULTS/summary.txt"
runs_alone() {
    [[ $1 == "$BUNDLE"/benchmarks/* ]] || grep -qx '# alone' "$1"
}
for stage in "${selected[@]}"; do
    runs_alone "$stage" || run_stage "$stage" &
done
wait
for stage in "${selected[@]}"; do
    ! runs_alone "$stage" || run_stage "$stage"
done

count() {
    grep -c "^$1 " "$RESULTS/summary.txt"
}
echo "$(count ok) passed, $(count FAIL) failed, $(count skip) skipped; the logs are in $RESULTS"
[ "$(count FAIL)" -eq 0 ]
