# Hooks fire under compute-sanitizer, which finds no fault in gpumem and still finds a planted one.
needs_gpu
command -v compute-sanitizer >/dev/null || skip "needs compute-sanitizer"
# gpumem tries fabric handles and falls back by design, so a refused call is no error.
sanitize() {
    compute-sanitizer --error-exitcode 9 --report-api-errors no "$@"
}
sanitize "$PROGRAMS/free_hooks"
sanitize "$PROGRAMS/free_hooks" --overrun >planted.log || true
grep "Invalid __global__ write" planted.log
