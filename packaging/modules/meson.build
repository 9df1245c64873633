module_dir = get_option('datadir') / 'modulefiles' / 'gpumem'
configure_file(
  input: 'modulefile.in',
  output: meson.project_version(),
  configuration: {
    'PREFIX': prefix,
    'BINDIR': get_option('bindir'),
    'LIBDIR': get_option('libdir'),
    'PREFIX_FROM_MODULEDIR': run_command(
      relative_path,
      prefix,
      prefix / module_dir,
      check: true,
    ).stdout().strip(),
  },
  install_dir: module_dir,
)
