demo = executable('gpumem-demo', 'demo.c', dependencies: [gpumem_dep, system_deps])
if get_option('tests')
  test('demo', demo, env: sim_env, depends: sim_targets)
endif
