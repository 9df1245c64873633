//! Tells the files of installed Python packages from the user's own, wherever pip has put them.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

/// For each folder that was looked at, the files that the `RECORD`s of its packages list.
#[derive(Default)]
pub struct Packages(HashMap<PathBuf, HashSet<PathBuf>>);

fn installed_in(folder: &Path) -> HashSet<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let packages = entries
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|it| it == "dist-info"));
    let records = packages
        .map(|package| package.join("RECORD"))
        .filter(|record| record.is_file());
    let mut files = HashSet::new();
    for record in records.flat_map(fs::read_to_string) {
        let names = record.lines().filter_map(|line| line.split(',').next());
        files.extend(names.map(|name| folder.join(name)));
    }
    files
}

impl Packages {
    /// Whether the `RECORD` of a package on this machine lists `file`. It is false for a file under
    /// `site-packages` or `dist-packages`, whose path already shows that it is installed.
    pub fn has(&mut self, file: &str) -> bool {
        let file = Path::new(file);
        // `site.rs` knows the usual folders by their names, which saves reading thousands of records.
        let is_usual = |part: &std::ffi::OsStr| part == "site-packages" || part == "dist-packages";
        if !file.is_absolute() || file.iter().any(is_usual) {
            return false;
        }
        file.ancestors().skip(1).any(|folder| {
            let files = self.0.entry(folder.to_owned());
            files.or_insert_with(|| installed_in(folder)).contains(file)
        })
    }
}
