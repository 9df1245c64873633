//! What the job's launcher says about the ranks on this node.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::os::fd::BorrowedFd;
use std::sync::OnceLock;

use super::{process, program};

/// The variables with the local rank and the number of local ranks: Open MPI's, Hydra's and PALS's. They are
/// read before Slurm's variables, which under one of these launchers describe the launcher's own daemons.
const LOCAL_RANKS: [(&str, &str); 3] = [
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
];
/// Together these variables tell one job from the others on the node.
const JOB_NAMES: [&str; 6] = [
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "PMI_PORT",
    "PALS_APID",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
];

/// This process's place among the job's ranks on this node.
#[derive(Debug, Clone, Copy)]
pub struct Placement {
    /// A hash that is the same in all ranks of the job on this node.
    pub job: u64,
    pub rank: usize,
    pub ranks: usize,
}

/// Gives this rank's placement, or `None` without a launcher or under one that gpumem does not know.
pub fn placement() -> Option<Placement> {
    static PLACEMENT: OnceLock<Option<Placement>> = OnceLock::new();
    *PLACEMENT.get_or_init(|| {
        let read = |&(rank, ranks): &(&str, &str)| number(rank).zip(number(ranks));
        let (rank, ranks) = LOCAL_RANKS.iter().find_map(read).or_else(slurm_ranks)?;
        // Two jobs' proxies can have the same pid in different containers.
        let proxy = hydra_proxy().filter(|&pid| pid != 0);
        let proxy = proxy.map(|pid| (pid, std::fs::read_link("/proc/self/ns/pid").ok()));
        let job = hash((JOB_NAMES.map(std::env::var_os), proxy));
        Some(Placement { job, rank, ranks })
    })
}

/// Whether `MPI_Init` will find no other rank on this node. Without a connection to PMI, each process is a job.
pub fn is_only_rank() -> bool {
    let is_set = |name| std::env::var_os(name).is_some();
    let has_pmi =
        is_set("PMI_FD") || is_set("PMI_PORT") || (is_set("PMIX_RANK") && program::has_pmix());
    let ranks = placement().map(|place| place.ranks).or(number("PMI_SIZE"));
    !has_pmi || ranks == Some(1)
}

/// As [`placement`], where torchrun's workers count too. They share a summary and the host's memory, but are
/// not an MPI's ranks, so they say nothing about who will receive an IPC handle.
pub fn placement_or_workers() -> Option<Placement> {
    // Where srun or mpiexec has started torchrun, their variables describe torchrun itself.
    torchrun_placement().or_else(placement)
}

fn torchrun_placement() -> Option<Placement> {
    // The run's id is "none" by default, so the master's address tells two jobs apart.
    let run = std::env::var_os("TORCHELASTIC_RUN_ID")?;
    let job = hash((run, ["MASTER_ADDR", "MASTER_PORT"].map(std::env::var_os)));
    let (rank, ranks) = (number("LOCAL_RANK")?, number("LOCAL_WORLD_SIZE")?);
    (ranks > 1).then_some(Placement { job, rank, ranks })
}

fn hash(names: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(names)
}

fn number(name: &str) -> Option<usize> {
    std::env::var(name).ok()?.trim().parse().ok()
}

/// Gives the pid of Hydra's proxy, which stands for the job: it has the other end of each rank's socket.
pub(super) fn hydra_proxy() -> Option<i32> {
    let fd = i32::try_from(number("PMI_FD")?).ok()?;
    // SAFETY: the descriptor is only asked for its peer, which fails if it is closed or no socket.
    Some(process::peer_of(unsafe { BorrowedFd::borrow_raw(fd) })?.pid)
}

fn slurm_ranks() -> Option<(usize, usize)> {
    let list = std::env::var("SLURM_STEP_TASKS_PER_NODE").ok()?;
    number("SLURM_LOCALID").zip(tasks_on_node(&list, number("SLURM_NODEID")?))
}

/// Reads a list such as `4(x2),3`, in which two nodes have four tasks and the third has three.
fn tasks_on_node(list: &str, mut node: usize) -> Option<usize> {
    for item in list.split(',') {
        let (tasks, nodes) = item.split_once("(x").unwrap_or((item, "1"));
        match node.checked_sub(nodes.trim_end_matches(')').parse().ok()?) {
            Some(later) => node = later,
            None => return tasks.parse().ok(),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurms_list_gives_each_nodes_tasks() {
        let tasks = [0, 1, 2, 3].map(|node| tasks_on_node("4(x2),3", node));
        assert_eq!(tasks, [Some(4), Some(4), Some(3), None]);
        assert_eq!(tasks_on_node("four", 0), None);
    }
}
