//! What part each binary plays in an allocation, judged by its name.

use crate::format::Binary;

/// The part that a frame's binary or Python file plays in an allocation.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    /// A binary that only passes calls on, and never holds memory for itself. Its frames are not shown.
    Intermediary,
    /// A library that users call and do not write, by the name that they know it by.
    Known(&'static str),
    /// A Python file of a package that pip has installed.
    Installed,
    /// Any other library, which may be the user's own.
    Other,
    /// The program itself, or a Python file that belongs to no package.
    #[default]
    Program,
}

/// The patterns of intermediaries. Here and in [`KNOWN`], a pattern that starts with a slash is a
/// folder on the binary's path, and any other is the start of its file name.
#[rustfmt::skip]
const INTERMEDIARIES: &[&str] = &[
    "libgpumem", "libcuda.so", "libcudart", "libcupti", "libucm", "libc.so", "libc-", "libpthread",
    "ld-linux", "libstdc++", "libgomp", "libasan", "libffi", "_cffi_backend", "libpython", "/lib-dynload/",
];

#[rustfmt::skip]
const KNOWN: &[(&str, &[&str])] = &[
    ("NCCL", &["libnccl"]),
    ("cuBLAS", &["libcublas"]),
    ("cuDNN", &["libcudnn"]),
    ("cuFFT", &["libcufft"]),
    ("cuRAND", &["libcurand"]),
    ("cuSOLVER", &["libcusolver"]),
    ("cuSPARSE", &["libcusparse"]),
    ("NVSHMEM", &["libnvshmem"]),
    ("MPI", &[
        "libmpi.", "libmpi_", "libmpich", "libmpifort", "libmpicxx", "libopen-pal", "libmca_", "mca_",
        "libucp.", "libuct", "libucs", "libucc", "libfabric", "/mpi4py/",
    ]),
    ("PyTorch", &["libtorch", "libc10"]),
    ("JAX", &["xla_cuda_plugin", "/jaxlib/"]),
    ("TensorFlow", &["libtensorflow", "_pywrap_tensorflow"]),
    ("CuPy", &["/cupy/", "/cupy_backends/"]),
];

/// Gives the part of `path` after its last slash.
pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Whether a program's name is that of an interpreter, such as "python" or "python3.12".
fn is_python(program: &str) -> bool {
    let Some(version) = program.strip_prefix("python") else {
        return false;
    };
    version.chars().next().is_none_or(|it| it.is_ascii_digit())
}

/// Judges a binary's role from its path alone.
pub fn role(binary: &Binary) -> Role {
    let name = file_name(&binary.path);
    let matches = |pattern: &&str| match pattern.starts_with('/') {
        true => binary.path.contains(pattern),
        false => name.starts_with(pattern),
    };
    if binary.is_program {
        return if is_python(name) {
            Role::Intermediary
        } else {
            Role::Program
        };
    }
    if INTERMEDIARIES.iter().any(matches) {
        return Role::Intermediary;
    }
    let known = KNOWN
        .iter()
        .find(|(_, patterns)| patterns.iter().any(matches));
    known.map_or(Role::Other, |(name, _)| Role::Known(name))
}
