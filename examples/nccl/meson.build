# These need a real GPU to run: tests/gpu/checks/ runs them.
if have_sdk
  nccl_link_args = ['-L' + nccl_dir / 'lib', '-lnccl', '-L' + cuda_dir / 'lib', '-lcudart']
  executable(
    'nccl-all-reduce',
    'all_reduce.c',
    include_directories: gpumem_inc,
    dependencies: [nccl_headers_dep, system_deps],
    link_args: nccl_link_args,
  )
  if have_cpp
    executable(
      'nccl-which-allocator',
      'which_allocator.cpp',
      dependencies: [gpumem_dep, nccl_headers_dep],
      link_args: nccl_link_args,
    )
  endif
endif
