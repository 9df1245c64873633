project(
  'gpumem',
  'c',
  version: '0.1.0',
  license: 'MIT OR Apache-2.0',
  meson_version: '>=1.0',
  default_options: [
    'buildtype=release',
    'c_std=gnu11',
    'cpp_std=c++17',
    'warning_level=2',
    'pkgconfig.relocatable=true',
  ],
)

fs = import('fs')
pkgconfig = import('pkgconfig')
cc = meson.get_compiler('c')
python = find_program('python3')
objcopy = find_program('objcopy')

gpumem_inc = include_directories('include')
system_deps = [
  dependency('threads'),
  cc.find_library('dl', required: false),
  cc.find_library('m', required: false),
]
sim_install_dir = get_option('libdir') / 'gpumem' / 'sim'
libexec_install_dir = get_option('libexecdir') / 'gpumem'
prefix = get_option('prefix')
relative_path = [python, '-c', 'import os, sys; print(os.path.relpath(*sys.argv[1:]))']
libexec_rpath = '$ORIGIN' / run_command(
  relative_path,
  prefix / get_option('libdir'),
  prefix / libexec_install_dir,
  check: true,
).stdout().strip()

subdir('abi')
subdir('crates')
subdir('packaging/modules')

libs = {}
foreach name, recipe : recipes['lib']
  uses_core = name != 'gpumem'
  libs += {
    name: shared_library(
      name,
      link_with: uses_core ? libs['gpumem'] : [],
      install_rpath: uses_core ? '$ORIGIN' : '',
      kwargs: recipe,
    ),
  }
endforeach
libgpumem = libs['gpumem']

# nvcc links the runtime statically. Its cudaFree then wins, and the driver's entry runs the hooks.
yielding_object = custom_target(
  input: prelinked['gpumem'],
  output: 'gpumem-static.o',
  command: [objcopy, '--weaken-symbol=cudaFree', '@INPUT@', '@OUTPUT@'],
)
libgpumem_static = static_library('gpumem', yielding_object, install: true)

install_subdir('include/gpumem', install_dir: get_option('includedir'))
install_data('LICENSE-APACHE', 'LICENSE-MIT', install_dir: get_option('datadir') / 'doc' / 'gpumem')

sim_dir = meson.current_build_dir() / 'sim'
if get_option('simulator')
  subdir('crates/sim')
endif

gpumem_dep = declare_dependency(
  link_with: libgpumem,
  include_directories: gpumem_inc,
  variables: {'simdir': sim_dir},
)
meson.override_dependency('gpumem', gpumem_dep)
pkgconfig.generate(
  name: 'gpumem',
  description: 'The GPU memory layer for MPI and NCCL programs',
  libraries: ['-L${libdir}', '-lgpumem'],
  libraries_private: ['-lpthread', '-ldl', '-lm'],
  variables: {'simdir': '${libdir}/gpumem/sim'},
)
foreach name, description : pkgconfig_descriptions
  pkgconfig.generate(
    name: name,
    description: description,
    libraries: ['-L${libdir}', '-l' + name],
    requires: 'gpumem',
  )
endforeach

# NVIDIA's headers and libraries serve the tests, examples and benchmarks alone.
sdk_dir = get_option('sdk_dir')
have_sdk = sdk_dir != ''
cuda_dir = sdk_dir / 'cuda13'
cuda12_dir = sdk_dir / 'cuda12'
nccl_dir = sdk_dir / 'nccl'
cuda_headers_dep = declare_dependency(compile_args: ['-isystem', cuda_dir / 'include'])
nccl_headers_dep = declare_dependency(
  compile_args: ['-isystem', nccl_dir / 'include'],
  dependencies: cuda_headers_dep,
)
have_cpp = have_sdk and add_languages('cpp', native: false, required: false)

if get_option('programs')
  subdir('bench')
  subdir('examples/demo')
  subdir('examples/nccl')
  subdir('examples/small_buffers')
endif
if get_option('tests')
  assert(have_sdk and get_option('simulator'), 'the tests need sdk_dir and the simulator')
  subdir('ctest')
  subdir('crates/sim/runtime/ctest')
endif
