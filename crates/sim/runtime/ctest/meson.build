foreach name, build : {
  'shared': {'link_with': sim_libs['cudart']},
  'static': {'link_with': sim_runtime_static},
  'per-thread': {'link_with': sim_libs['cudart'], 'c_args': '-DCUDA_API_PER_THREAD_DEFAULT_STREAM'},
}
  program = executable(
    'sim-runtime-' + name,
    'libraries.c',
    include_directories: gpumem_inc,
    dependencies: [cuda_headers_dep, system_deps],
    kwargs: build,
  )
  test('sim-runtime-' + name, program, suite: 'sim', env: sim_env, depends: sim_targets)
endforeach
