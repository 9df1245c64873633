c_compiler: [gcc]
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
rust_compiler: [rust]
