# Each interface of the core has a list of the symbols that it exports.
core_exports = files(
  'bindings.txt',
  'gpumem.txt',
  'gsan.txt',
  'heap.txt',
  'interpose.txt',
  'kernel.txt',
  'mpl_gpu.txt',
  'nccl_mem.txt',
  'shadow_pool.txt',
  'space.txt',
)

cmake_values = {
  'VERSION': meson.project_version(),
  'MAJOR': meson.project_version().split('.')[0],
  'INCLUDEDIR_FROM_LIBDIR': run_command(
    relative_path,
    prefix / get_option('includedir'),
    prefix / get_option('libdir'),
    check: true,
  ).stdout().strip(),
}
foreach name : ['gpumemConfig.cmake', 'gpumemConfigVersion.cmake']
  configure_file(
    input: 'cmake' / name + '.in',
    output: name,
    configuration: cmake_values,
    install_dir: get_option('libdir') / 'cmake' / 'gpumem',
  )
endforeach
