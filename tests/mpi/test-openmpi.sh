#!/bin/bash
# Installs Open MPI, UCX and libfabric under TOOLS_DIR, and runs them on the simulator of the gpumem
# that pkg-config finds. tests/gpu/checks/open-mpi.sh runs the same on a GPU.
#
#   test-openmpi.sh DIR [run.py's arguments]
set -euo pipefail

here=$(dirname "$0")
setup=$here/../../scripts/setup.sh
folder=$1
shift

skip() {
    echo "Open MPI tests skipped: $1"
    [ "${GPUMEM_TEST_NO_SKIP:-}" != 1 ]
    exit
}
[ "$(uname -m)" = x86_64 ] || skip "the pinned UCX is for x86-64"
unshare --map-root-user --net true || skip "they need a network namespace"
"$setup" "$TOOLS_DIR" openmpi || skip "micromamba could not install Open MPI"
"$setup" "$TOOLS_DIR" ucx || echo "The other versions of UCX could not be installed"
"$setup" "$TOOLS_DIR" libfabric || echo "libfabric could not be built"

"$here/pack-openmpi.sh" "$folder" "$TOOLS_DIR"
"$here/build-programs.sh" "$folder" "$TOOLS_DIR/cuda13" "$TOOLS_DIR/nccl"

PATH=$(pkg-config --variable=prefix gpumem)/bin:$PATH
LD_LIBRARY_PATH=$(pkg-config --variable=simdir gpumem):$(pkg-config --variable=libdir gpumem) \
    exec python3 "$here/run.py" --openmpi "$folder" --sim "$@"
