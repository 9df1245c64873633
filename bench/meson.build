# It does not link gpumem, so that the stock calls run in processes that have never loaded it.
bench_sources = []
foreach source : run_command(list_files, 'bench/*.c', check: true).stdout().split()
  bench_sources += fs.name(source)
endforeach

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
