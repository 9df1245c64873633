if have_sdk
  runtime_link_args = ['-L' + cuda_dir / 'lib', '-lcudart']
  foreach name : ['space', 'heap', 'shadow_pool']
    example = executable(
      'example-' + name,
      name + '.c',
      dependencies: [gpumem_dep, cuda_headers_dep],
      link_args: runtime_link_args,
    )
    if get_option('tests')
      test('example-' + name, example, env: sim_env, depends: sim_targets)
    endif
  endforeach

  # It needs a real GPU: tests/gpu/checks/ runs it.
  executable(
    'heap-all-reduce',
    'heap_all_reduce.c',
    dependencies: [gpumem_dep, nccl_headers_dep],
    link_args: ['-L' + nccl_dir / 'lib', '-lnccl'] + runtime_link_args,
  )
endif
