# Whichever of gpumem and NCCL is linked first serves ncclMemAlloc, and gpumem says when it lost.
needs_gpu
c++ -c "$BUNDLE/examples/nccl/which_allocator.cpp" $(pkg-config --cflags gpumem) \
    -I"$CUDA_DIR/include" -I"$NCCL_DIR/include"
nccl=(-L"$NCCL_DIR/lib" -l:libnccl.so.2 -L"$CUDA_DIR/lib" -L"$CUDA_DIR/lib64" -lcudart)
c++ which_allocator.o $(pkg-config --libs gpumem) "${nccl[@]}" -o gpumem-first
c++ which_allocator.o "${nccl[@]}" $(pkg-config --libs gpumem) -o nccl-first

./gpumem-first 2>&1 | tee first.log
grep -q "allocator: gpumem, gpumem's live blocks: 1" first.log
[ "$(grep -c warning first.log)" -eq 0 ]

./nccl-first 2>&1 | tee second.log
grep -q "allocator: stock, gpumem's live blocks: 0" second.log
[ "$(grep -c 'warning: .*ncclMemAlloc' second.log)" -eq 1 ]

LD_PRELOAD=libgpumem.so.1 ./nccl-first | grep "allocator: gpumem, gpumem's live blocks: 1"
