# The report names a leak of each kind of memory, and finds no growth where it is given back.
# timeout: 180
source=$BUNDLE/report/accounts.c
cc -O2 -g -Wall -Wextra -Werror "$source" -o accounts -isystem "$CUDA_DIR/include" \
    -L"$CUDA_DIR/lib" -L"$CUDA_DIR/lib64" -L"$PREFIX/lib/gpumem/sim" -lcudart -l:libcuda.so.1
for way in "graph:in a graph" "node:a node" pinned:pinned registered:registered array:array pitched:pitched; do
    line=$(grep -n "/\* ${way#*:} \*/" "$source" | cut -d: -f1)
    for scenario in healthy leak; do
        gpumem run --trace "$scenario-${way%:*}.trace" -- ./accounts $scenario "${way%:*}"
    done
    gpumem report --fail-on-growth "healthy-${way%:*}.trace" >/dev/null
    gpumem report "leak-${way%:*}.trace" | grep "Memory keeps growing at accounts.c:$line,"
done
gpumem run --trace all.trace -- ./accounts everything graph array pitched pinned pool
gpumem report all.trace
