//! Generates `include/gpumem/NAME.h` from `abi/NAME.toml`, laid over `cbindgen.toml`.
//!
//! Usage, from the source root: `gpumem-headers [--check] [NAME...]`.

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use toml::{Table, Value};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn files_in(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|found| found == extension) {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}

/// The files to give cbindgen for a module, named by its path with or without `.rs`.
fn module_files(module: &Path) -> Result<Vec<PathBuf>> {
    // cbindgen follows the `mod` items of a mod.rs by itself.
    let mod_file = module.join("mod.rs");
    if mod_file.is_file() {
        return Ok(vec![mod_file]);
    }
    let mut files = Vec::from_iter(Some(module.with_extension("rs")).filter(|file| file.is_file()));
    if module.is_dir() {
        files.extend(files_in(module, "rs")?);
    }
    if files.is_empty() {
        return Err(format!("there is no module {}", module.display()).into());
    }
    Ok(files)
}

fn generate(name: &str) -> Result<Vec<u8>> {
    let mut settings: Table = fs::read_to_string("cbindgen.toml")?.parse()?;
    let guard = format!("GPUMEM_{}_H", name.to_uppercase());
    settings.insert("include_guard".into(), Value::String(guard));
    settings.extend(fs::read_to_string(format!("abi/{name}.toml"))?.parse::<Table>()?);
    let sources = settings.remove("sources").ok_or("`sources` is missing")?;

    let mut builder = cbindgen::Builder::new().with_config(settings.try_into()?);
    for module in sources.try_into::<Vec<PathBuf>>()? {
        for file in module_files(&module)? {
            builder = builder.with_src(file);
        }
    }
    let mut text = Vec::new();
    builder.generate()?.write(&mut text);
    Ok(text)
}

fn update(name: &str, check_only: bool) -> Result<()> {
    let header = format!("include/gpumem/{name}.h");
    let text = generate(name)?;
    if fs::read(&header).is_ok_and(|current| current == text) {
        return Ok(());
    }
    if check_only {
        return Err("the header is stale; run `make headers`".into());
    }
    fs::create_dir_all("include/gpumem")?;
    Ok(fs::write(header, text)?)
}

fn main() -> Result<ExitCode> {
    let (check, mut names): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|arg| arg == "--check");
    if names.is_empty() {
        let specs = files_in(Path::new("abi"), "toml")?;
        let stems = specs.iter().filter_map(|spec| spec.file_stem()?.to_str());
        names.extend(stems.map(String::from));
    }
    let mut status = ExitCode::SUCCESS;
    for name in names {
        if let Err(error) = update(&name, !check.is_empty()) {
            eprintln!("{name}.h: {error}");
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}
