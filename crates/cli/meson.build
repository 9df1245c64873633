rust_programs += [{'name': 'gpumem', 'package': 'gpumem-cli'}]
