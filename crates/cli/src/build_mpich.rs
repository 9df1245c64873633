//! `gpumem build-mpich`: from MPICH's source to an installed MPICH that is relinked on gpumem.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{self, Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};

use crate::layout::Layout;
use crate::text::printable;

/// Empty files of these names in the build folder shadow MPL's CUDA back end.
const BACK_END: [&str; 3] = [
    "mpl_gpu_cuda.c",
    "mpl_gpu_common.c",
    "mpl_gpu_cuda_kernels.cu",
];
const LINES_OF_A_FAILURE: usize = 15;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  gpumem build-mpich mpich-4.3.2.tar.gz --prefix ~/mpich -- --with-device=ch4:ucx"
)]
pub struct Options {
    /// MPICH's source: a folder or a tar file
    source: PathBuf,
    /// Where to install it
    #[arg(long, value_name = "FOLDER")]
    prefix: PathBuf,
    /// The CUDA toolkit [default: CUDA_HOME, or the one whose nvcc is on the path]
    #[arg(long, value_name = "FOLDER")]
    cuda: Option<PathBuf>,
    /// Where to build it. A second run with the same arguments goes on where the first stopped
    #[arg(long, value_name = "FOLDER", default_value = "mpich-build")]
    build: PathBuf,
    /// How many compilers run at once [default: one for each core]
    #[arg(long, short, value_name = "N")]
    jobs: Option<std::num::NonZero<usize>>,
    /// More arguments for MPICH's configure
    #[arg(last = true, value_name = "ARGUMENT")]
    configure: Vec<OsString>,
}

/// Unpacks, configures, compiles, relinks and installs MPICH. A second run skips the steps that are
/// done.
pub fn run(options: &Options) -> Result<ExitCode> {
    let lib = plain(&Layout::find()?.lib)?;
    let (prefix, build) = (plain(&options.prefix)?, plain(&options.build)?);
    let cuda = plain(&find_cuda(options)?)?;
    let folder = Path::new(&build);
    let source = unpack(&options.source, folder)?;
    ensure!(
        Some(&source) != folder.canonicalize().ok().as_ref(),
        "--build must be a folder apart from the source"
    );
    let version = version_of(&source)?;
    let library = library_for(&version)
        .with_context(|| format!("MPICH {version} has no adapter: use 3.4.1, or 4.0 to 5.0"))?;
    fs::create_dir_all(folder).with_context(|| format!("cannot make {build}"))?;

    let mut configure = Command::new(Path::new(&plain(&source)?).join("configure"));
    configure.args([format!("--prefix={prefix}"), format!("--with-cuda={cuda}")]);
    configure.args(&options.configure);
    let (record, wanted) = (folder.join("gpumem-configured"), format!("{configure:?}"));
    match fs::read_to_string(&record) {
        Ok(earlier) => ensure!(
            earlier == wanted,
            "{build} was configured with other arguments: delete it, or name another with --build"
        ),
        Err(_) => {
            step("configure", folder, &mut configure)?;
            expect_cuda(folder)?;
            fs::write(record, wanted)?;
        }
    }

    let jobs = options
        .jobs
        .map_or_else(thread::available_parallelism, Ok)?;
    let make = || {
        let mut make = Command::new("make");
        make.arg(format!("-j{jobs}"));
        make
    };
    let shadows = BACK_END.map(|name| folder.join("src/mpl/src/gpu").join(name));
    // MPICH's launcher and modules must be linked first, with the libraries that configure chose.
    if !shadows[0].exists() {
        step("compile", folder, &mut make())?;
    }
    for shadow in shadows {
        File::create(&shadow).with_context(|| format!("cannot make {}", shadow.display()))?;
    }
    let libraries = format!("LIBS=-L{lib} -l{library} -lgpumem -Wl,-rpath,{lib}");
    step("relink", folder, make().args(["install", &libraries]))?;
    anstream::println!(
        "MPICH {version} is installed in {prefix}, and runs on {lib}/lib{library}.so"
    );
    Ok(ExitCode::SUCCESS)
}

/// Gives the absolute path as text. Fails if the path has a character that needs quoting, because
/// MPICH's makefiles pass paths to the shell unquoted.
fn plain(path: &Path) -> Result<String> {
    let path = path::absolute(path).context("a folder's name is empty")?;
    let is_plain = |it: char| it.is_alphanumeric() || "/._-+@".contains(it);
    match path.to_str() {
        Some(text) if text.chars().all(is_plain) => Ok(text.to_owned()),
        _ => bail!(
            "MPICH's build cannot use {}: its name may have only letters, digits and / . _ - + @",
            path.display()
        ),
    }
}

fn find_cuda(options: &Options) -> Result<PathBuf> {
    let has_nvcc = |folder: &Path| folder.join("bin/nvcc").is_file();
    let home = env::var_os("CUDA_HOME").filter(|folder| !folder.is_empty());
    if let Some(named) = options.cuda.clone().or(home.map(PathBuf::from)) {
        ensure!(has_nvcc(&named), "{} has no bin/nvcc", named.display());
        return Ok(named);
    }
    let path = env::var_os("PATH").unwrap_or_default();
    let mut toolkits = env::split_paths(&path).filter_map(|bin| Some(bin.parent()?.to_owned()));
    (toolkits.find(|folder| has_nvcc(folder)))
        .context("no nvcc is on the path: name the CUDA toolkit with --cuda")
}

/// Gives the folder of MPICH's source. A tar file is unpacked into `build`, once.
fn unpack(source: &Path, build: &Path) -> Result<PathBuf> {
    let source = (source.canonicalize()).with_context(|| format!("{}", source.display()))?;
    if source.is_dir() {
        return Ok(source);
    }
    let (whole, partial) = (build.join("source"), build.join("source.partial"));
    let (record, file) = (build.join("gpumem-unpacked"), source.metadata()?);
    let wanted = format!("{:?}", (&source, file.len(), file.modified()?));
    if whole.exists() {
        ensure!(
            fs::read_to_string(record).is_ok_and(|earlier| earlier == wanted),
            "{} has the source of another tar file: delete it, or name another with --build",
            build.display()
        );
        return Ok(whole);
    }
    // A run that was interrupted may have left part of another tar file there.
    let _ = fs::remove_dir_all(&partial);
    fs::create_dir_all(&partial).with_context(|| format!("cannot make {}", build.display()))?;
    let mut tar = Command::new("tar");
    tar.args(["--strip-components=1", "-xf"]).arg(&source);
    step("unpack", build, tar.arg("-C").arg(&partial))?;
    fs::write(record, wanted)?;
    fs::rename(partial, &whole)?;
    Ok(whole)
}

fn version_of(source: &Path) -> Result<String> {
    let text = fs::read_to_string(source.join("maint/version.m4")).unwrap_or_default();
    let (_, after) = text.split_once("[MPICH_VERSION_m4],[").unwrap_or_default();
    let Some((version, _)) = after.split_once(']') else {
        bail!("{} is not MPICH's source", source.display());
    };
    ensure!(
        source.join("configure").is_file(),
        "{} has no configure: run its autogen.sh first",
        source.display()
    );
    Ok(version.to_owned())
}

/// Gives the name of gpumem's library that has the ABI of this MPICH version, if there is one.
fn library_for(version: &str) -> Option<String> {
    let mut numbers = version.split(|it: char| !it.is_ascii_digit());
    match (numbers.next()?, numbers.next()?) {
        ("3", "4") if version == "3.4.1" => Some("gpumem".into()),
        (major @ "4", minor @ ("0" | "1" | "2" | "3")) | (major @ "5", minor @ "0") => {
            Some(format!("gpumem-mpich-{major}.{minor}"))
        }
        _ => None,
    }
}

/// Fails unless configure has found CUDA. Without CUDA, MPICH would build, and then treat every pointer
/// as the host's.
fn expect_cuda(build: &Path) -> Result<()> {
    let found = fs::read_to_string(build.join("src/mpl/include/mplconfig.h")).unwrap_or_default();
    ensure!(
        found.contains("define MPL_HAVE_CUDA"),
        "MPICH's configure has left CUDA out, most often because it cannot link -lcuda: put the \
         folder of libcuda.so, such as the toolkit's lib64/stubs, in LIBRARY_PATH"
    );
    Ok(())
}

/// Runs `command` in `build`, with its output in a log. If the command fails, prints the end of that
/// log.
fn step(name: &str, build: &Path, command: &mut Command) -> Result<()> {
    let path = build.join(format!("gpumem-{name}.log"));
    anstream::println!("{name}: see {}", path.display());
    let log = File::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
    command.current_dir(build).stdin(Stdio::null());
    let status = command.stdout(log.try_clone()?).stderr(log).status();
    let program = command.get_program().display();
    if (status.with_context(|| format!("cannot run {program}"))?).success() {
        return Ok(());
    }
    let output = fs::read(&path)?;
    let output = String::from_utf8_lossy(&output);
    let lines: Vec<&str> = output.lines().collect();
    for line in &lines[lines.len().saturating_sub(LINES_OF_A_FAILURE)..] {
        anstream::eprintln!("  {}", printable(line));
    }
    bail!("MPICH's {name} step failed: see {}", path.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_version_has_its_own_library_or_none() {
        let library = |version| library_for(version).unwrap_or_default();
        assert_eq!(library("3.4.1"), "gpumem");
        assert_eq!(library("4.0.2"), "gpumem-mpich-4.0");
        assert_eq!(library("4.3rc1"), "gpumem-mpich-4.3");
        assert_eq!(library("5.0.1"), "gpumem-mpich-5.0");
        for version in ["3.4.3", "4.10.0", "5.1.0a1", "4", ""] {
            assert_eq!(library_for(version), None, "{version}");
        }
    }
}
