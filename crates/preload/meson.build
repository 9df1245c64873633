rust_libraries += [{'name': 'gpumem-preload', 'package': 'gpumem-preload', 'exports': files('exports.txt')}]
