#!/bin/bash
# Builds the MPI tests, the benchmark and the example into DIR/programs, for the MPICH in DIR/stock.
#
#   build-programs.sh DIR CUDA_DIR NCCL_DIR
#
# pkg-config must find gpumem. No program has a run path: run.py chooses their libmpi.
set -euo pipefail

here=$(dirname "$0")
mpich=$1 cuda=$2 nccl=$3
sim=$(pkg-config --variable=simdir gpumem)
read -ra gpumem < <(pkg-config --libs gpumem)
mkdir -p "$mpich/programs"

# build NAME SOURCES_AND_LIBRARIES...
build() {
    "${CC:-cc}" -O2 -Wall -Wextra -Werror -D_GNU_SOURCE -o "$mpich/programs/$1" \
        -isystem "$mpich/stock/include" -isystem "$cuda/include" -isystem "$nccl/include" \
        -L"$mpich/stock/lib" -L"$cuda/lib" -L"$nccl/lib" -Wl,--no-as-needed,--allow-shlib-undefined \
        -Wl,-rpath-link,"$cuda/lib:$sim" "${@:2}" "$sim/libcuda.so.1" -pthread -ldl -lm -lrt
}

cases=("$here"/{cases,buffers}.c)
build cases-shared "${cases[@]}" -lmpi -lcudart
build cases-static "${cases[@]}" -lmpi -lcudart_static
build cases-static-sim "${cases[@]}" -lmpi "$sim/libcudart_static.a"
build cases-gpumem-first "${cases[@]}" "${gpumem[@]}" -lmpi -lcudart
build cases-gpumem-last "${cases[@]}" -lcudart -lmpi "${gpumem[@]}"
build latency "$here"/{latency,buffers}.c -lmpi -lcudart
build example "$here/../../examples/mpi/all_reduce_then_send.c" -lmpi "${gpumem[@]}" -lnccl -lcudart
