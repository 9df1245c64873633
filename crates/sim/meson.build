# The simulator links in a folder of its own, because LD_LIBRARY_PATH alone selects it.
# Meson names that folder after this one, and users know it as sim/.
run_command('sh', '-c', 'rm -rf "$0" && ln -s crates/sim "$0"', sim_dir, check: true)

sim_libs = {}
sim_targets = []
foreach name, recipe : recipes['sim']
  sim_libs += {name: shared_library(name, install_dir: sim_install_dir, kwargs: recipe)}
  sim_targets += sim_libs[name]
endforeach

sim_runtime_static = static_library(
  'cudart_static',
  prelinked['cudart'],
  install: true,
  install_dir: sim_install_dir,
)
sim_targets += sim_runtime_static
alias_target('sim', sim_targets)

sim_env = environment()
# A job's own list would hide the second simulated device.
sim_env.set('CUDA_VISIBLE_DEVICES', '0,1')
sim_env.prepend('LD_LIBRARY_PATH', sim_dir, meson.project_build_root())
