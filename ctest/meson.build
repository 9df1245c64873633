# targets.txt says what to build, here and for CMakeLists.txt.

suite_table = fs.read('targets.txt').replace('\n ', ' ').replace('@SIM_DIR@', sim_dir)

# NVIDIA's runtime comes before the simulator's, so only the driver is linked from the simulator.
suite_link_start = [
  '-L' + meson.current_build_dir(),
  '-L' + meson.project_build_root(),
  '-L' + cuda_dir / 'lib',
  '-L' + sim_dir,
  '-L' + nccl_dir / 'lib',
  '-Wl,--no-as-needed,--enable-new-dtags',
]
suite_link_end = ['-pthread', '-ldl', '-lm', '-lrt']
suite_rpath = ':'.join('$ORIGIN', '$ORIGIN/..', cuda_dir / 'lib', nccl_dir / 'lib')
suite_product = sim_targets
foreach name, target : libs
  suite_product += target
endforeach

externals = {}
suite = {}
suite_targets = []
foreach line : suite_table.split('\n')
  if line == '' or line.startswith('#')
    continue
  endif
  fields = line.split(' :')
  kind = fields[0].split()[0]
  name = fields[0].split()[1]
  if kind == 'external'
    externals += {name: fields[1].split()}
    continue
  endif

  flags = ['-D_GNU_SOURCE']
  libraries = []
  linked = suite_product
  foreach word : fields[1].split()
    if word.startswith('-')
      flags += word
    else
      libraries += externals.get(word, '-l' + word)
      linked += suite.get(word, [])
    endif
  endforeach

  compiling = {
    'sources': fields[2].split(),
    'c_args': flags,
    'include_directories': [gpumem_inc, include_directories('harness', 'support')],
    'dependencies': nccl_headers_dep,
  }
  linking = {
    'link_args': suite_link_start + libraries + suite_link_end,
    'link_depends': linked,
    'build_rpath': suite_rpath,
  }
  if kind == 'archive'
    target = static_library(name, kwargs: compiling)
  elif kind == 'library'
    target = shared_library(name, kwargs: compiling + linking)
  else
    assert(kind == 'program', 'targets.txt has an unknown kind: ' + kind)
    target = executable(name, kwargs: compiling + linking)
  endif
  suite += {name: target}
  suite_targets += target
endforeach
alias_target('suite', suite_targets)

test(
  'c-suite',
  suite['run-suite'],
  env: sim_env,
  depends: suite_targets,
  is_parallel: false,
  verbose: true,
  timeout: 0,
)
