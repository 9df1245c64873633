#!/bin/bash
# Builds the MPI tests, the benchmark and the example into DIR/programs, for the MPI in DIR/stock.
#
#   build-programs.sh DIR CUDA_DIR NCCL_DIR
#
# pkg-config must find gpumem. No program has a run path: run.py chooses their libmpi.
set -euo pipefail

here=$(dirname "$0")
mpi=$1 cuda=$2 nccl=$3
sim=$(pkg-config --variable=simdir gpumem)
read -ra gpumem < <(pkg-config --libs gpumem)
read -ra headers < <(pkg-config --cflags gpumem)
mkdir -p "$mpi/programs"

# build NAME SOURCES_AND_LIBRARIES...
build() {
    "${CC:-cc}" -O2 -Wall -Wextra -Werror -D_GNU_SOURCE -o "$mpi/programs/$1" "${headers[@]}" \
        -isystem "$mpi/stock/include" -isystem "$cuda/include" -isystem "$nccl/include" \
        -L"$mpi/stock/lib" -L"$cuda/lib" -L"$nccl/lib" -Wl,--no-as-needed,--allow-shlib-undefined \
        -Wl,-rpath-link,"$cuda/lib:$sim" "${@:2}" "$sim/libcuda.so.1" -pthread -ldl -lm -lrt
}

cases=("$here"/{cases,buffers}.c)
build cases-shared "${cases[@]}" -lmpi -lcudart
build cases-static "${cases[@]}" -lmpi -lcudart_static
build cases-static-sim "${cases[@]}" -lmpi "$sim/libcudart_static.a"
build latency "$here"/{latency,buffers}.c -lmpi -lcudart
build stream-ordered "$here"/{stream_ordered,buffers}.c -lmpi -lcudart
build datatypes "$here"/{datatypes,buffers}.c -lmpi -lcudart
build staged "$here"/{staged,buffers}.c -lmpi -lcudart
build random "$here"/{random,buffers}.c "$here"/random/*.c -lmpi -lcudart
if [ -x "$cuda/bin/nvcc" ]; then
    "$cuda/bin/nvcc" -O2 -arch="${GPU_ARCH:-sm_80}" -Xcompiler=-Wall,-Wextra,-Werror -DOMPI_SKIP_MPICXX \
        -isystem "$mpi/stock/include" -c "$here/../../examples/mpi/halo.cu" -o "$mpi/programs/halo.o"
    build halo "$mpi/programs/halo.o" -lmpi -lcudart -lstdc++
    rm "$mpi/programs/halo.o"
fi
if [ -d "$mpi/stock/include/ucp" ]; then
    build beside-ucx "$here/beside_ucx.c" -Wl,--as-needed
    # Its lines go into a file of their own, since a bundle's programs are stripped.
    build leak -g -Wl,--build-id "$here/leak.c" -lmpi -lcudart
    objcopy --only-keep-debug "$mpi/programs/leak" "$mpi/programs/leak.debug"
    chmod -x "$mpi/programs/leak.debug"
    cp "$here/leak.c" "$mpi/programs"
    exit
fi
build cases-gpumem-first "${cases[@]}" "${gpumem[@]}" -lmpi -lcudart
build cases-gpumem-last "${cases[@]}" -lcudart -lmpi "${gpumem[@]}"
build example "$here/../../examples/mpi/all_reduce_then_send.c" -lmpi "${gpumem[@]}" -lnccl -lcudart
