# One recipe for every library: Cargo builds a static archive, prelink.py reduces it to one object
# whose only globals are the listed exports, and meson links that. docs/internals/building.md has the keys.

rust_libraries = [
  {'name': 'gpumem', 'package': 'gpumem', 'exports': core_exports, 'version': '1.0.0'},
  {'name': 'gpumem-preload', 'package': 'gpumem-preload', 'exports': files('preload/exports.txt')},
]
subdir('mpich')

rust_programs = [{'name': 'gpumem', 'package': 'gpumem-cli'}]

if get_option('simulator')
  rust_libraries += [
    {
      'name': 'cuda',
      'package': 'gpumem-sim',
      'exports': files('sim/driver/exports.txt'),
      'version': '1',
      'group': 'sim',
    },
    {
      'name': 'cudart',
      'package': 'gpumem-sim-runtime',
      'exports': files('sim/runtime/exports.txt'),
      'node': 'libcudart.so.13',
      'version': '13',
      'group': 'sim',
    },
    {
      'name': 'nvidia-ml',
      'package': 'gpumem-sim-nvml',
      'exports': files('sim/nvml/exports.txt'),
      'version': '1',
      'group': 'sim',
    },
  ]
endif

cargo_build = [
  python,
  files('../scripts/cargo_build.py'),
  '--cargo', find_program('cargo'),
  '--target-dir', meson.current_build_dir() / 'cargo',
  '--profile', get_option('optimization') in ['0', 'g'] ? 'dev' : 'release',
  '--output', '@OUTPUT@',
]

archives = {}
prelinked = {}
recipes = {'lib': {}, 'sim': {}}
pkgconfig_descriptions = {}
foreach entry : rust_libraries
  name = entry['name']
  group = entry.get('group', 'lib')
  archive_name = entry['package']
  if archive_name not in archives
    archives += {
      archive_name: custom_target(
        output: archive_name + '.cargo-archive',
        command: [cargo_build, entry['package']],
        build_always_stale: true,
        console: true,
      ),
    }
  endif

  object = custom_target(
    input: [archives[archive_name], entry['exports']],
    output: [name + '.o', name + '.map'],
    command: [
      python,
      files('../scripts/prelink.py'),
      '--objcopy', objcopy,
      '--node=' + entry.get('node', ''),
      '--object', '@OUTPUT0@',
      '--version-script', '@OUTPUT1@',
      '--inputs', '@INPUT@',
      '--', cc.cmd_array(),
    ],
    depend_files: files('../scripts/export_lists.py'),
  )
  prelinked += {name: object[0]}

  recipe = {
    'sources': object[0],
    'include_directories': gpumem_inc,
    'dependencies': system_deps,
    'link_depends': object[1],
    'link_args': [
      '-Wl,--version-script=' + object[1].full_path(),
      '-Wl,--gc-sections',
      # Hooks and threads outlive a dlclose.
      '-Wl,-z,nodelete,-z,noexecstack,-z,relro,-z,now',
      # Exported data must stay interposable, for copy relocations.
      group == 'sim' ? '-Wl,-Bsymbolic' : '-Wl,-Bsymbolic-functions',
      entry.get('link_args', []),
    ],
    'install': true,
  }
  if 'version' in entry
    recipe += {'version': entry['version']}
  endif
  recipes += {group: recipes[group] + {name: recipe}}
  if 'pkgconfig' in entry
    pkgconfig_descriptions += {name: entry['pkgconfig']}
  endif
endforeach

# The programs find the rest of the install from their own path.
program_env = {}
foreach name, folder : {'LIBDIR': get_option('libdir'), 'LIBEXECDIR': libexec_install_dir}
  found = run_command(relative_path, prefix / folder, prefix / get_option('bindir'), check: true)
  program_env += {'GPUMEM_BIN_TO_' + name: found.stdout().strip()}
endforeach

programs = {}
foreach entry : get_option('programs') ? rust_programs : []
  programs += {
    entry['name']: custom_target(
      output: entry['name'],
      command: [cargo_build, '--bin', entry['name'], entry['package']],
      env: program_env,
      build_always_stale: true,
      console: true,
      install: true,
      install_dir: get_option('bindir'),
    ),
  }
endforeach
