# The C suite's cases that make the most device accesses, under compute-sanitizer.
# timeout: 90
needs_gpu
command -v compute-sanitizer >/dev/null || skip "needs compute-sanitizer"
# The cases make bad calls on purpose, so a refused call is no error.
"$BUNDLE/ctest/run-suite" --wrapper "compute-sanitizer --report-api-errors no --error-exitcode 9" \
    'cache.a_block_is_reused*/on' 'cache.reuse_follows_the_work_of_every*/on' \
    'cache.threads_that_never*/on' 'hooks.hooks_run_once*/on' 'ipc.a_recycled_block*/on' \
    'ipc.every_exportable_kind_is_shared_both_ways/on' 'query.every_kind*/on'
