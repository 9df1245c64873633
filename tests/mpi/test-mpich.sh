#!/bin/bash
# Builds MPICH on the gpumem that pkg-config finds, and runs the MPI tests: on the GPU if there
# is one, and otherwise on the simulator.
#
#   test-mpich.sh DIR CUDA_DIR NCCL_DIR [run.py's arguments]
set -euo pipefail

here=$(dirname "$0")
folder=$1 cuda=$2 nccl=$3
shift 3
sim=$(pkg-config --variable=simdir gpumem)
PATH=$(pkg-config --variable=prefix gpumem)/bin:$PATH

steps=()
[[ " $* " != *" own-tests "* ]] || steps=(build_tests)
"$here/build-mpich.sh" "$folder" "$cuda" "$sim/libcuda.so.1" "${steps[@]}"
"$here/build-programs.sh" "$folder" "$cuda" "$nccl"

libraries=$(pkg-config --variable=libdir gpumem):$nccl/lib:$cuda/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
if nvidia-smi --list-gpus 2>/dev/null | grep '^GPU'; then
    LD_LIBRARY_PATH=$libraries exec python3 "$here/run.py" --mpich "$folder" "$@"
fi
echo "No GPU: running on the simulator"
LD_LIBRARY_PATH=$sim:$libraries exec python3 "$here/run.py" --mpich "$folder" --sim "$@"
