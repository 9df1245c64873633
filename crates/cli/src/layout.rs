//! Where the rest of gpumem is: beside this executable in an installation, a wheel or a build tree.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// The file name of the library that has all of gpumem's state.
pub const CORE: &str = "libgpumem.so.1";
/// The file name of the library that starts the core in an unmodified program.
pub const PRELOAD: &str = "libgpumem-preload.so";
const BENCH: &str = "gpumem-bench";

/// The folders of the installation that this executable belongs to.
pub struct Layout {
    bin: PathBuf,
    /// The folder of the core, as a canonical path.
    pub lib: PathBuf,
}

impl Layout {
    /// Finds the installation. `GPUMEM_LIBDIR` overrides the search. Fails if no folder has the core.
    pub fn find() -> Result<Layout> {
        let executable = env::current_exe().context("cannot find this executable")?;
        let mut bin = executable.parent().unwrap_or(Path::new("/")).to_owned();
        if let Some(in_wheel) = bin_of_wheel(&bin) {
            bin = in_wheel;
        }
        let lib = match env::var_os("GPUMEM_LIBDIR").filter(|folder| !folder.is_empty()) {
            Some(folder) => first_with(CORE, [PathBuf::from(&folder)])
                .with_context(|| format!("GPUMEM_LIBDIR={} holds no {CORE}", folder.display()))?,
            None => first_with(CORE, library_folders(&bin)).with_context(|| {
                format!(
                    "no {CORE} is installed with {}; set GPUMEM_LIBDIR to its folder",
                    executable.display()
                )
            })?,
        };
        Ok(Layout { bin, lib })
    }

    /// Gives the path of an installed library, or an error if the file is missing.
    pub fn library(&self, name: &str) -> Result<PathBuf> {
        let path = self.lib.join(name);
        ensure!(path.is_file(), "{} is missing", path.display());
        Ok(path)
    }

    /// Gives the folder of the simulator's `libcuda.so.1`.
    pub fn simulator(&self) -> Result<PathBuf> {
        first_with(
            "libcuda.so.1",
            ["gpumem/sim", "sim"].map(|name| self.lib.join(name)),
        )
        .with_context(|| {
            format!(
                "the simulator is not installed under {}",
                self.lib.display()
            )
        })
    }

    /// Gives the path of the benchmark program.
    pub fn bench(&self) -> Result<PathBuf> {
        let configured = option_env!("GPUMEM_BIN_TO_LIBEXECDIR");
        let near = configured.into_iter().chain(["../libexec/gpumem", "."]);
        let folders = near
            .map(|name| self.bin.join(name))
            .chain([self.lib.join("bench")]);
        let folder = first_with(BENCH, folders)
            .with_context(|| format!("{BENCH} is not installed with {}", self.bin.display()))?;
        Ok(folder.join(BENCH))
    }
}

/// Gives the `bin` folder inside an installed wheel, unless `scripts` has the libraries near it. pip
/// puts a copy of the command among its scripts, and the rest of a wheel among its packages.
fn bin_of_wheel(scripts: &Path) -> Option<PathBuf> {
    if first_with(CORE, library_folders(scripts)).is_some() {
        return None;
    }
    let root = glob::Pattern::escape(scripts.parent()?.to_str()?);
    let patterns =
        ["lib*/python*/*-packages", "."].map(|it| format!("{root}/{it}/gpumem/prefix/bin"));
    let found = patterns.iter().flat_map(|pattern| glob::glob(pattern));
    first_with("gpumem", found.flatten().flatten())
}

/// Lists the folders in which the core may be, in the order in which they are tried.
fn library_folders(bin: &Path) -> Vec<PathBuf> {
    let build_tree = bin.join("../build.ninja").is_file().then_some("..");
    let multiarch = format!("../lib/{}-linux-gnu", env::consts::ARCH);
    build_tree
        .into_iter()
        .chain(option_env!("GPUMEM_BIN_TO_LIBDIR"))
        .chain(["../lib", "../lib64", &multiarch, "."])
        .map(|name| bin.join(name))
        .collect()
}

/// Gives the canonical path of the first of `folders` that contains `file`.
fn first_with(file: &str, folders: impl IntoIterator<Item = PathBuf>) -> Option<PathBuf> {
    let folder = folders
        .into_iter()
        .find(|folder| folder.join(file).is_file())?;
    folder.canonicalize().ok()
}
