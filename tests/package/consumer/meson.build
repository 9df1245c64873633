project('consumer', 'c', default_options: ['buildtype=debug'])

gpumem = dependency('gpumem', default_options: ['simulator=false', 'programs=false'])
executable('demo', 'demo.c', dependencies: [gpumem, dependency('dl')])
