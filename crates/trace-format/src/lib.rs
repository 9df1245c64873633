//! The records of a trace, and their bytes, as `docs/reference/trace-format.md` describes them.
//!
//! The library encodes a [`Record`] and the command decodes it, so both depend on this crate. The
//! format grows only by new kinds, new codes, and new fields at the end of a record. Decoding therefore
//! skips what it does not know, and gives a default for a field that an older writer left out.
//!
//! This crate does no I/O and checks no ids. A reader must check each id against its limit.

#[macro_use]
mod fields;

use fields::Field;
pub use fields::{MAX_TEXT_BYTES, TooShort};

/// The first bytes of every trace.
pub const MAGIC: [u8; 8] = *b"GPUMEMTR";
/// The format's version, which rises only for a change that an older reader would misread.
pub const VERSION: u32 = 1;
/// The length of the magic and the version, which come before the first record.
pub const PREAMBLE_BYTES: usize = 12;
/// The length of a record's prefix: its whole length and its kind, 16 bits each.
pub const PREFIX_BYTES: usize = 4;
/// Stands for a size that the driver did not give.
pub const UNKNOWN: u64 = u64::MAX;
/// A stack keeps this many of its innermost native frames, and as many Python frames.
pub const MAX_DEPTH: usize = 128;
/// The highest id of a stack. Ids of all kinds count from 1, and 0 means none.
pub const MAX_STACKS: u32 = 1 << 16;
/// The highest id of a frame. Native and Python frames share one series of ids.
pub const MAX_FRAMES: u32 = 1 << 17;
/// The highest id of a binary.
pub const MAX_BINARIES: u32 = 1 << 12;

const PROCESS: u16 = 1;
const EVENT: u16 = 2;
const EXIT: u16 = 3;
const BINARY: u16 = 4;
const NATIVE_FRAME: u16 = 5;
const PYTHON_FRAME: u16 = 6;
const STACK: u16 = 7;
const OUT_OF_MEMORY: u16 = 8;
const GAP: u16 = 9;
const LAUNCHES: u16 = 10;
const READING: u16 = 11;

/// Declares an enum that is stored as one byte.
macro_rules! codes {
    ($(#[$enum_doc:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $code:literal,)* }) => {
        $(#[$enum_doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name { $($(#[$doc])* $variant = $code,)* }

        impl $name {
            fn from_code(code: u8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

codes! {
    /// What is special about a free.
    FreeDetail {
        /// Nothing is, or the event is no free.
        Ordinary = 0,
        /// No cache could have kept the block: it is too large, or the program has shared or advised it.
        NotReusable = 1,
        /// The block went with its context, and the program never freed it.
        WithContext = 2,
    }
}

codes! {
    /// What an event's call did.
    Operation {
        /// An allocation that went to the driver.
        AllocateMiss = 1,
        /// An allocation that a cache served.
        AllocateHit = 2,
        /// The program's free, after which the driver has the memory.
        Free = 3,
        /// The program's free, after which a cache has the memory.
        FreeToCache = 4,
        /// A cache gives memory back to the driver.
        Release = 5,
        /// A buffer gets an IPC handle.
        Export = 6,
        /// A map of a peer's IPC handle that went to the driver.
        MapMiss = 7,
        /// A map of a peer's IPC handle that the mapping cache served.
        MapHit = 8,
        /// The end of a mapping of a peer's buffer.
        Unmap = 9,
        /// An MPI cannot share the buffer between processes, and copies its messages through the host.
        Stage = 10,
        /// A call of the allocator that only takes time, such as `cuMemCreate`.
        Other = 11,
    }
}

impl Operation {
    /// Whether the operation gives the program a new buffer.
    pub fn is_allocation(self) -> bool {
        matches!(self, Operation::AllocateMiss | Operation::AllocateHit)
    }
}

codes! {
    /// The allocator that an event's memory comes from. [`Source::name`] gives its call.
    Source {
        Nccl = 1,
        Malloc = 2,
        Managed = 3,
        Pool = 4,
        Vmm = 5,
        Gsan = 6,
        Ipc = 7,
        Pinned = 8,
        /// The program's own host memory, which it has registered.
        Registered = 9,
        Graph = 10,
        /// A CUDA array, whose address is its handle.
        Array = 11,
        /// Memory from `cudaMallocPitch` and its like, whose free has the source `Malloc`.
        Pitched = 12,
    }
}

impl Source {
    /// Gives the name of the call by which users know this allocator.
    pub fn name(self) -> &'static str {
        match self {
            Source::Nccl => "ncclMemAlloc",
            Source::Malloc => "cudaMalloc",
            Source::Managed => "cudaMallocManaged",
            Source::Pool => "cudaMallocAsync",
            Source::Vmm => "cuMemMap",
            Source::Gsan => "gsanMalloc",
            Source::Ipc => "IPC",
            Source::Pinned => "cudaMallocHost",
            Source::Registered => "cudaHostRegister",
            Source::Graph => "graph",
            Source::Array => "cudaMallocArray",
            Source::Pitched => "cudaMallocPitch",
        }
    }

    /// Gives the source that the free of such a block is recorded with.
    pub fn when_freed(self) -> Source {
        match self {
            Source::Pitched => Source::Malloc,
            other => other,
        }
    }
}

/// One call of an allocator, or of the sharing between processes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Event {
    pub operation: Operation,
    pub source: Source,
    pub device: i32,
    pub address: usize,
    /// The block's size in bytes, after rounding. It is 0 for a free that does not know the size.
    pub size: usize,
    /// The size that the program asked for.
    pub requested: usize,
    /// The call's time on the host; 0 if it was not timed.
    pub nanoseconds: u64,
    /// The id of the stack that made an allocation; 0 if that is not known.
    pub stack: u32,
    /// The handle that a `cuMemMap` mapped from its start; 0 for any other event, or if it is not known.
    pub handle: u64,
    pub detail: FreeDetail,
}

/// The process that wrote the trace. This is the first record of every trace.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Process {
    /// The trace's time 0, in nanoseconds since 1970.
    pub started: u64,
    pub pid: u32,
    pub rank: Option<u32>,
    pub host: String,
    pub program: String,
    pub visible_devices: String,
    pub version: String,
    /// Whether the writer records stacks, gaps, launches and failures, which the first release did not.
    pub records_gaps: bool,
    /// Whether the process ran under `--cache`; false if the writer was too old to say.
    pub is_caching: bool,
}

codes! {
    /// Why the interception missed calls.
    Cause {
        /// The interception never started.
        Off = 1,
        /// The interception started after the program had used CUDA.
        Late = 2,
        /// The interception stopped working during the run.
        Lost = 3,
    }
}

stored! {
    /// A program or a shared library, with what tells it from another build.
    Binary {
        is_program: bool,
        file_bytes: u64,
        /// The file's time of modification, in seconds since 1970.
        modified: u64,
        build_id: Vec<u8>,
        path: String,
    }

    /// One call in native code.
    NativeFrame {
        binary: u32,
        /// The return address, less the binary's load bias.
        offset: u64,
    }

    /// One call in Python code.
    PythonFrame {
        line: u32,
        file: String,
        function: String,
    }

    /// A call stack, as the ids of its frames.
    Stack {
        /// Whether outer frames were left out, beyond [`MAX_DEPTH`] native or Python frames.
        is_cut: bool,
        /// The native frames and then Python's, each from the innermost outwards.
        frames: Vec<u32>,
    }

    /// A request that failed although the caches had given way.
    OutOfMemory {
        device: i32,
        stack: u32,
        /// The size that was asked for; 0 if the call names no size.
        requested: u64,
        capacity: u64,
        /// The device's free memory after the failure; [`UNKNOWN`] if the call had no context.
        free: u64,
        /// What the caches held when the request first failed.
        cached: u64,
        /// What this process had freed and its peers still mapped.
        held_by_peers: u64,
    }

    /// Another process that had memory on a device when a request failed there.
    Neighbour {
        pid: u32,
        bytes: u64,
        /// Whether the same launcher started that process, from the same program.
        is_same_job: bool,
        /// The process's name; empty if the process is in another PID namespace.
        name: String,
    }

    /// What the driver says of one device's memory.
    Reading {
        device: i32,
        /// The stack of the call that has just taken or returned memory, or 0 for a regular reading.
        stack: u32,
        /// How far the device's free memory fell during that call; [`UNKNOWN`] for a new context.
        taken: u64,
        /// Whether a context has just ended.
        ended_context: bool,
        capacity: u64,
        /// What all processes and the driver itself hold, or [`UNKNOWN`].
        used: u64,
        /// What this process holds, as `nvidia-smi` shows it, or [`UNKNOWN`].
        process: u64,
        /// What the driver's stream-ordered pools have reserved and not handed out, or [`UNKNOWN`].
        unused_in_pools: u64,
        /// What the driver has reserved for graphs' allocations, in use or not, or [`UNKNOWN`].
        reserved_for_graphs: u64,
    }
}

impl OutOfMemory {
    /// Stands for the device of a call that has no context.
    pub const NO_DEVICE: i32 = -1;
    /// Stands for the device of a request for pinned host memory.
    pub const HOST: i32 = -2;
}

/// Why a trace lacks some of the process's calls.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Gap {
    pub cause: Cause,
    pub why: String,
}

/// One record of a trace. Times are nanoseconds since the trace began, and never fall. A binary, a
/// frame or a stack comes with its id, before the first record that names that id.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Record {
    Process(Process),
    Event {
        time: u64,
        thread: u32,
        event: Event,
    },
    /// The process has begun a normal exit. Destructors' frees may follow.
    Exit {
        time: u64,
    },
    Binary(u32, Binary),
    NativeFrame(u32, NativeFrame),
    PythonFrame(u32, PythonFrame),
    Stack(u32, Stack),
    OutOfMemory {
        time: u64,
        failure: OutOfMemory,
        /// The device's other processes; `None` if the driver did not list them.
        neighbours: Option<Vec<Neighbour>>,
    },
    Gap {
        time: u64,
        gap: Gap,
    },
    /// How many kernels and graphs the process has launched so far.
    Launches {
        time: u64,
        count: u64,
    },
    Reading {
        time: u64,
        reading: Reading,
    },
}

/// Appends the magic and the version, with which a trace starts.
pub fn encode_preamble(out: &mut Vec<u8>) {
    out.extend(MAGIC);
    out.extend(VERSION.to_le_bytes());
}

macro_rules! put {
    ($out:ident: $($field:expr),*) => {{ $($field.put($out);)* }};
}

impl Record {
    /// Appends the whole record to `out`, with its prefix.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend([0; 2]);
        match self {
            Record::Process(process) => {
                put!(out: PROCESS, process.pid, process.started, process.rank.unwrap_or(u32::MAX));
                put!(out: process.host, process.program, process.visible_devices, process.version);
                put!(out: process.records_gaps, process.is_caching);
            }
            Record::Event {
                time,
                thread,
                event,
            } => {
                put!(out: EVENT, event.operation as u8, event.source as u8);
                put!(out: event.detail as u8, 0u8, event.device);
                put!(out: thread, time, event.address as u64, event.size as u64);
                put!(out: event.requested as u64, event.nanoseconds);
                if event.handle != 0 {
                    put!(out: event.stack, event.handle);
                } else if event.stack != 0 {
                    put!(out: event.stack);
                }
            }
            Record::Exit { time } => put!(out: EXIT, time),
            Record::Binary(id, binary) => put!(out: BINARY, id, binary),
            Record::NativeFrame(id, frame) => put!(out: NATIVE_FRAME, id, frame),
            Record::PythonFrame(id, frame) => put!(out: PYTHON_FRAME, id, frame),
            Record::Stack(id, stack) => put!(out: STACK, id, stack),
            Record::OutOfMemory {
                time,
                failure,
                neighbours,
            } => {
                put!(out: OUT_OF_MEMORY, time, failure);
                if let Some(neighbours) = neighbours {
                    put!(out: neighbours);
                }
            }
            Record::Reading { time, reading } => put!(out: READING, time, reading),
            Record::Gap { time, gap } => put!(out: GAP, time, gap.cause as u8, gap.why),
            Record::Launches { time, count } => put!(out: LAUNCHES, time, count),
        }
        let length = (out.len() - start) as u16;
        out[start..start + 2].copy_from_slice(&length.to_le_bytes());
    }

    /// Decodes the `body` that follows a record's prefix. Gives `None` for a kind or a code from a
    /// later release, which the caller should skip.
    pub fn decode(kind: u16, mut body: &[u8]) -> Result<Option<Record>, TooShort> {
        let rest = &mut body;
        Ok(Some(match kind {
            PROCESS => Record::Process(Process {
                pid: take(rest)?,
                started: take(rest)?,
                rank: Some(take(rest)?).filter(|&rank| rank != u32::MAX),
                host: take(rest)?,
                program: take(rest)?,
                visible_devices: take(rest)?,
                version: take(rest)?,
                records_gaps: take(rest).unwrap_or(false),
                is_caching: take(rest).unwrap_or(false),
            }),
            EVENT => return decode_event(rest),
            EXIT => Record::Exit { time: take(rest)? },
            BINARY => Record::Binary(take(rest)?, take(rest)?),
            NATIVE_FRAME => Record::NativeFrame(take(rest)?, take(rest)?),
            PYTHON_FRAME => Record::PythonFrame(take(rest)?, take(rest)?),
            STACK => Record::Stack(take(rest)?, take(rest)?),
            OUT_OF_MEMORY => Record::OutOfMemory {
                time: take(rest)?,
                failure: take(rest)?,
                neighbours: take(rest).ok(),
            },
            READING => Record::Reading {
                time: take(rest)?,
                reading: take(rest)?,
            },
            GAP => Record::Gap {
                time: take(rest)?,
                gap: Gap {
                    // A gap must never be skipped, whatever a later release gives as its cause.
                    cause: Cause::from_code(take(rest)?).unwrap_or(Cause::Lost),
                    why: take(rest)?,
                },
            },
            LAUNCHES => Record::Launches {
                time: take(rest)?,
                count: take(rest)?,
            },
            _ => return Ok(None),
        }))
    }
}

fn take<T: Field>(rest: &mut &[u8]) -> Result<T, TooShort> {
    T::take(rest)
}

fn decode_event(rest: &mut &[u8]) -> Result<Option<Record>, TooShort> {
    let [operation, source, detail, _] = u32::take(rest)?.to_le_bytes();
    let (Some(operation), Some(source)) =
        (Operation::from_code(operation), Source::from_code(source))
    else {
        return Ok(None);
    };
    let device = take(rest)?;
    Ok(Some(Record::Event {
        thread: take(rest)?,
        time: take(rest)?,
        event: Event {
            operation,
            source,
            device,
            address: u64::take(rest)? as usize,
            size: u64::take(rest)? as usize,
            requested: u64::take(rest)? as usize,
            nanoseconds: take(rest)?,
            stack: take(rest).unwrap_or(0),
            handle: take(rest).unwrap_or(0),
            detail: FreeDetail::from_code(detail).unwrap_or(FreeDetail::Ordinary),
        },
    }))
}
