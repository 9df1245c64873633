# gpumem-bench, with every peer that this machine can load. BENCH_ARGS selects benchmarks.
# timeout: 240
peers=()
if [ -n "$SIMULATED" ]; then
    BENCH_ARGS="--quick ${BENCH_ARGS:-}"
else
    torch=$(python3 -c 'import importlib.util as u; print(u.find_spec("torch").origin)') || torch=
    torch=${torch%/*}
    if [ -n "$torch" ]; then
        c++ -O2 -std=c++20 -shared -fPIC "$BUNDLE/peers/torch.cpp" -o torch.so -I"$torch/include" \
            -I"$CUDA_DIR/include" -L"$torch/lib" -Wl,--no-as-needed,-rpath,"$torch/lib" \
            -ltorch_cuda -ltorch_cpu -lc10_cuda -lc10 &&
            peers+=(--peer "$PWD/torch.so")
    fi
    peers+=(--peer "$BUNDLE/peers/cub.so" --peer "$BUNDLE/peers/rmm.so")
fi
"$PREFIX/libexec/gpumem/gpumem-bench" --save "$RESULTS/bench.jsonl" "${peers[@]}" ${BENCH_ARGS:-}
