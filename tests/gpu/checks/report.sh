# The report of optimised code with the static runtime, beside NCCL, and with the interception off.
source=$BUNDLE/report/solver.c
compile=(cc -O2 -g -fomit-frame-pointer -Wall -Wextra -Werror "$source" -isystem "$CUDA_DIR/include"
    -isystem "$NCCL_DIR/include" -L"$CUDA_DIR/lib" -L"$CUDA_DIR/lib64" -L"$NCCL_DIR/lib")
libraries=(-lcudart_static -ldl -lpthread -lrt -lm)
if [ -n "$SIMULATED" ]; then
    echo "NCCL is left out: it needs a real GPU"
    "${compile[@]}" -o solver -lcudart
else
    "${compile[@]}" -o solver -DWITH_NCCL -l:libnccl.so.2 "${libraries[@]}"
fi
export NCCL_SOCKET_IFNAME=lo
GPUMEM_INTERCEPT=off gpumem run --trace off.trace -- ./solver &
gpumem run --trace on.trace -- ./solver
wait $!
for name in on off; do
    gpumem report $name.trace
    gpumem report $name.trace --json >$name.json
done
python3 - "$source" <<'PYTHON'
import json
import os
import sys

source = open(sys.argv[1]).read()
on, off = (json.load(open(name)) for name in ["on.json", "off.json"])


def line_of(mark):
    return source[: source.index(f"/* {mark} */")].count("\n") + 1


growing = [(it["at"]["line"], it["growing_bytes"]) for it in on["lines"] if it["growing_bytes"]]
assert (growing, on["incomplete"]) == ([(line_of("leaks"), 20 << 26)], []), growing
if not os.environ["SIMULATED"]:
    assert [it["at"]["line"] for it in on["lines"] if it["library"] == "NCCL"] == [line_of("NCCL")]
assert off["growth"] == "unknown" and "GPUMEM_INTERCEPT is off" in off["incomplete"][0]
PYTHON
