# Every adapter comes from one archive: its export lists pick and rename what its MPICH imports.
mpich_adapters = {
  '4.0': ['4.0-4.1'],
  '4.1': ['4.0-4.1', 'since-4.1'],
  '4.2': ['since-4.1', 'since-4.2'],
  '4.3': ['since-4.1', 'since-4.2', 'since-4.3'],
  '5.0': ['since-4.1', 'since-4.2', 'since-4.3'],
}
foreach series, shared_lists : mpich_adapters
  lists = []
  foreach list : ['all', series] + shared_lists
    lists += files('exports' / list + '.txt')
  endforeach
  rust_libraries += [
    {
      'name': 'gpumem-mpich-' + series,
      'package': 'gpumem-mpich',
      'exports': lists,
      'node': 'GPUMEM_MPICH_' + series,
      'link_args': ['-Wl,-init=gpumem_mpich_load'],
      'pkgconfig': 'gpumem as the GPU back end of MPICH ' + series,
    },
  ]
endforeach
