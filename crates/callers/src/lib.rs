//! The one table of callers: the libraries that gpumem knows, and what each may be told.
//!
//! Every caller gets the driver's own ranges and buffer ids, so a network card never registers
//! anything but what it would on stock. Callers differ only in where they get a handle that the
//! driver refuses, and in how long their mappings last. Each row rests on how those versions cache
//! handles, so a version outside the table gets the driver's answers.

use std::ffi::CStr;
use std::fmt;
use std::ops::RangeInclusive;

/// A library's major and minor version numbers.
pub type Version = (u32, u32);

/// What a library's file name says that it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    /// gpumem, the driver and CUDA's runtime only pass a call on.
    Relay,
    Ucx,
    /// The part of UCX that intercepts allocations and frees.
    UcxHooks,
    OpenMpi,
    /// Many MPIs use MPICH's file names, so only the library's own version text tells them apart.
    Mpich,
    Libfabric,
    /// A communication library that shares memory in a way of its own.
    OtherTransport,
    /// The program, or a library of any other kind.
    Program,
}

/// The start of each family's file names. Vendors add a suffix, and wheels a hash.
const FILES: [(Family, &[&str]); 7] = [
    (Family::Relay, &["libgpumem", "libcuda.", "libcudart"]),
    (Family::Ucx, &["libuct", "libucp"]),
    (Family::UcxHooks, &["libucm"]),
    (
        Family::OpenMpi,
        &["libopen-pal", "libopen_mpi", "libmca_", "mca_"],
    ),
    (
        Family::Mpich,
        &["libmpi.", "libmpi_", "libmpi-", "libmpich"],
    ),
    (Family::Libfabric, &["libfabric", "libshm-fi"]),
    (
        Family::OtherTransport,
        &["libnccl", "libucc", "libpsm", "libnvshmem", "libgasnet"],
    ),
];

impl Family {
    pub fn of_file(name: &[u8]) -> Family {
        let is_named = |start: &&str| name.starts_with(start.as_bytes());
        let found = FILES.iter().find(|(_, starts)| starts.iter().any(is_named));
        found.map_or(Family::Program, |&(family, _)| family)
    }

    pub fn is_mpi(self) -> bool {
        matches!(self, Family::Ucx | Family::OpenMpi | Family::Mpich)
    }
}

/// The VMM memory for which a caller gets a legacy IPC handle. The handle opens at the segment that
/// the caller named and maps the whole run, so offsets from the driver's range stay right.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Handles {
    None,
    /// The caller keeps a handle while the memory around it changes. Only a block of gpumem's
    /// `ncclMemAlloc` can neither change nor be extended by an adjacent reservation.
    Blocks,
    /// The caller asks anew for each message, and copies through the host if it is refused.
    SmallSteadyRuns,
    /// The caller asks anew for each message, and fails if it is refused.
    AllRuns,
    /// The driver has two bases for VMM memory, the segment's and the reservation's, and the caller
    /// may count from either. They agree only in a reservation's first segment.
    FirstSegments,
}

/// How long a caller goes on using a handle that it has opened.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Opens {
    UntilClosed,
    /// The caller keeps the mapping, and uses it for each message whose handle has the same bytes.
    WhileBytesMatch,
    /// The caller opens again for each message, once its handle cache is set to `cache_off`.
    ForOneMessage {
        cache_off: &'static CStr,
    },
}

/// One row of the table: some versions of one family, and how gpumem treats their calls.
#[derive(Debug, PartialEq, Eq)]
pub struct Caller {
    pub family: Family,
    pub versions: RangeInclusive<Version>,
    pub handles: Handles,
    pub opens: Opens,
}

const ANY: RangeInclusive<Version> = (0, 0)..=(u32::MAX, u32::MAX);

const fn row(
    family: Family,
    versions: RangeInclusive<Version>,
    handles: Handles,
    opens: Opens,
) -> Caller {
    Caller {
        family,
        versions,
        handles,
        opens,
    }
}

#[rustfmt::skip]
static TABLE: [Caller; 9] = {
    use {Family::*, Opens::*};
    [
        // UCX hears of no unmap before 1.18, so it would go on using a block's handle after one.
        row(Ucx,       (1, 17)..=(1, 17), Handles::None,            WhileBytesMatch),
        row(Ucx,       (1, 18)..=(1, 22), Handles::Blocks,          WhileBytesMatch),
        row(Ucx,       ANY,               Handles::None,            UntilClosed),
        row(UcxHooks,  ANY,               Handles::None,            UntilClosed),
        row(OpenMpi,   (4, 1)..=(6, 0),   Handles::SmallSteadyRuns, WhileBytesMatch),
        row(Libfabric, (2, 0)..=(2, 6),   Handles::SmallSteadyRuns, WhileBytesMatch),
        row(Mpich,     (4, 0)..=(4, 1),   Handles::AllRuns,         ForOneMessage { cache_off: c"0" }),
        row(Mpich,     (4, 2)..=(5, 0),   Handles::AllRuns,         ForOneMessage { cache_off: c"disabled" }),
        row(Program,   ANY,               Handles::FirstSegments,   UntilClosed),
    ]
};

/// This row gives the driver's answers to everything.
pub static UNKNOWN: Caller = row(
    Family::OtherTransport,
    ANY,
    Handles::None,
    Opens::UntilClosed,
);

impl Caller {
    /// Gives the row of a library, or [`UNKNOWN`]. `version` is `None` if the library does not tell it.
    pub fn find(family: Family, version: Option<Version>) -> &'static Caller {
        let version = version.unwrap_or_default();
        let fits = |row: &&Caller| row.family == family && row.versions.contains(&version);
        TABLE.iter().find(fits).unwrap_or(&UNKNOWN)
    }

    /// Gives the row of the MPI whose `MPI_Get_library_version` gave `text`.
    pub fn of_mpi(text: &str) -> &'static Caller {
        let starts = [
            (Family::OpenMpi, "Open MPI v"),
            (Family::Mpich, "MPICH Version:"),
        ];
        let find =
            |&(family, start)| Some(Caller::find(family, version_in(text.strip_prefix(start)?)));
        starts.iter().find_map(find).unwrap_or(&UNKNOWN)
    }

    /// Whether the exporter's free may end this caller's mappings.
    pub fn is_known_mpi(&self) -> bool {
        self.opens != Opens::UntilClosed
    }
}

/// Reads the version with which `text` begins, such as `4.1.7rc1` or `5.0b1`.
pub fn version_in(text: &str) -> Option<Version> {
    let mut numbers = text.trim_start().split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

impl fmt::Display for Caller {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if self.handles == Handles::None && !self.is_known_mpi() {
            return write!(
                out,
                "gpumem does not know this version, so it gets the driver's answers"
            );
        }
        let handles = match self.handles {
            Handles::None => "no handles for VMM memory",
            Handles::Blocks => "handles for ncclMemAlloc blocks",
            Handles::SmallSteadyRuns => "handles for VMM runs that are small and do not change",
            Handles::AllRuns => "handles for all VMM memory",
            Handles::FirstSegments => "handles for the start of a VMM reservation",
        };
        let mappings = match self.opens {
            Opens::UntilClosed => "its mappings last until it closes them",
            Opens::WhileBytesMatch => "its mappings end when their owner frees the memory",
            Opens::ForOneMessage { .. } => "its handle cache is off, so no old data arrives",
        };
        write!(
            out,
            "it gets the driver's ranges and ids, and {handles}; {mappings}"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn families_are_known_by_their_file_names() {
        for (name, family) in [
            ("libcudart-c3a75b33.so.12.8.90", Family::Relay),
            ("libuct_cuda.so.0", Family::Ucx),
            ("libucp-0a1b2c3d.so.0", Family::Ucx),
            ("libucm_cuda.so.0", Family::UcxHooks),
            ("libopen_mpi.so.0", Family::OpenMpi),
            ("mca_rcache_gpusm.so", Family::OpenMpi),
            ("libmpi_gnu_123.so.12", Family::Mpich),
            ("libfabric.so.1", Family::Libfabric),
            ("libnccl-net.so", Family::OtherTransport),
            ("libmpir.so.23", Family::Program),
            ("", Family::Program),
        ] {
            assert_eq!(Family::of_file(name.as_bytes()), family, "{name}");
        }
    }

    #[test]
    fn only_listed_versions_are_known() {
        let handles = |text| Caller::of_mpi(text).handles;
        assert_eq!(handles("MPICH Version:\t4.0.2\n"), Handles::AllRuns);
        assert_eq!(
            handles("Open MPI v6.0.0rc1, package"),
            Handles::SmallSteadyRuns
        );
        for text in [
            "MPICH Version:      5.1b1",
            "Open MPI v7.0.0",
            "Open MPI vendor",
            "Intel(R) MPI Library 2021.19",
            "MPI VERSION    : CRAY MPICH version 8.1.28",
        ] {
            assert_eq!(Caller::of_mpi(text), &UNKNOWN, "{text}");
        }
        for version in [None, Some((1, 16)), Some((1, 23))] {
            let ucx = Caller::find(Family::Ucx, version);
            assert!(ucx.handles == Handles::None && !ucx.is_known_mpi());
        }
    }
}
