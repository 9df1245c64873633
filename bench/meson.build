# It does not link gpumem, so that the stock calls run in processes that have never loaded it.
bench_sources = files(
  'alloc.c',
  'ipc.c',
  'kinds.c',
  'libraries.c',
  'main.c',
  'pool.c',
  'preload.c',
  'process.c',
  'query.c',
  'registered.c',
  'report.c',
  'small_buffers.c',
  'timing.c',
  'trace.c',
  'tracking.c',
  'worker.c',
)

bench = executable(
  'gpumem-bench',
  bench_sources,
  c_args: '-D_GNU_SOURCE',
  include_directories: gpumem_inc,
  dependencies: system_deps,
  override_options: ['optimization=2'],
  install: true,
  install_dir: libexec_install_dir,
  build_rpath: '$ORIGIN/..',
  install_rpath: libexec_rpath,
)
