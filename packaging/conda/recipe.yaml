package:
  name: gpumem
  version: 0.1.0

source:
  path: ../..

build:
  script:
    - meson setup conda-build ${MESON_ARGS}
    - meson install -C conda-build --strip

requirements:
  build:
    - ${{ compiler('c') }}
    - ${{ stdlib('c') }}
    - ${{ compiler('rust') }} >=1.88
    - meson >=1.0
    - ninja
    - python >=3.10
  run_exports:
    - ${{ pin_subpackage('gpumem', upper_bound='x') }}

tests:
  - script:
      - gpumem doctor --sim
      - $CC examples/demo/demo.c $(pkg-config --cflags --libs gpumem) -ldl -Wl,-rpath,"$PREFIX/lib" -o demo
      - gpumem run --sim -- ./demo
    files:
      source:
        - examples/demo/demo.c
    requirements:
      run:
        - ${{ compiler('c') }}
        - pkg-config

about:
  summary: The GPU memory layer for MPI and NCCL programs
  license: MIT OR Apache-2.0
  license_file:
    - LICENSE-APACHE
    - LICENSE-MIT
