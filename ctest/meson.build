# targets.py says what to build, here and for CMakeLists.txt.

suite_dir = meson.current_build_dir()
suite_table = run_command(
  python,
  files('targets.py'),
  '--build-dir', suite_dir,
  '--lib-dir', meson.project_build_root(),
  '--sim-dir', sim_dir,
  '--cuda-dir', cuda_dir,
  '--nccl-dir', nccl_dir,
  check: true,
).stdout().strip()

# Reading a table makes meson configure again when it changes.
foreach table : run_command(list_files, 'ctest/**/targets.txt', check: true).stdout().split()
  fs.read(source_root / table)
endforeach

suite_product = sim_targets
foreach name, target : libs
  suite_product += target
endforeach
suite_rpath = ':'.join('$ORIGIN', '$ORIGIN/..', cuda_dir / 'lib', nccl_dir / 'lib')

suite = {}
suite_targets = []
foreach line : suite_table.split('\n')
  fields = line.split('|')
  name = fields[1]
  linked = suite_product
  foreach dependency_name : fields[5].split()
    linked += suite[dependency_name]
  endforeach
  compiling = {
    'sources': fields[2].split('\t'),
    'c_args': fields[3].split('\t'),
    'include_directories': gpumem_inc,
  }
  linking = {'link_args': fields[4].split('\t'), 'link_depends': linked, 'build_rpath': suite_rpath}
  if fields[0] == 'archive'
    target = static_library(name, kwargs: compiling)
  elif fields[0] == 'library'
    target = shared_library(name, kwargs: compiling + linking)
  else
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
