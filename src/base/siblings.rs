//! Looks at the libraries of the job's other ranks on this node, before any of them can be asked.
//!
//! The ranks are found below the daemon that serves them PMI, which is Hydra's proxy or Slurm's step daemon.

use std::fs;

use gpumem_callers::Family;

use super::launcher;
use super::loaded::file_name;

/// Whether `/proc` shows that one of the node's `ranks` has exited, or has loaded MPICH without the preload library.
pub fn has_one_that_cannot_vote(ranks: usize) -> bool {
    launcher::hydra_proxy().is_some_and(|daemon| {
        (1..ranks).contains(&children_of(daemon).len()) || has_mpich_without_gpumem(daemon)
    })
}

fn has_mpich_without_gpumem(parent: i32) -> bool {
    children_of(parent).into_iter().any(|child| {
        let maps = fs::read(format!("/proc/{child}/maps")).unwrap_or_default();
        let files = || maps.split(|&byte| byte == b'\n').map(file_name);
        match files().any(|file| Family::of_file(file) == Family::Mpich) {
            true => !files().any(|file| file.starts_with(b"libgpumem-preload")),
            false => has_mpich_without_gpumem(child),
        }
    })
}

fn children_of(parent: i32) -> Vec<i32> {
    let threads = fs::read_dir(format!("/proc/{parent}/task"))
        .into_iter()
        .flatten()
        .flatten();
    let lists = threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok());
    let all: String = lists.collect();
    all.split_whitespace().flat_map(str::parse).collect()
}
