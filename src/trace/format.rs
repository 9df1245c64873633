//! The bytes of a trace, as `docs/trace-format.md` describes them. The `gpumem` command compiles
//! this file too, so it uses only the standard library.

pub const MAGIC: [u8; 8] = *b"GPUMEMTR";
/// Rises only for a change that an older reader would misread. New kinds of record, new codes and
/// new fields at the end of a record keep it.
pub const VERSION: u32 = 1;
pub const PREAMBLE_BYTES: usize = 12;
/// A record starts with its whole length and its kind, 16 bits each.
pub const PREFIX_BYTES: usize = 4;
pub const MAX_TEXT_BYTES: usize = 1024;

const PROCESS: u16 = 1;
const EVENT: u16 = 2;
const EXIT: u16 = 3;

macro_rules! codes {
    ($name:ident { $($(#[$doc:meta])* $variant:ident = $code:literal,)* }) => {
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

codes!(Operation {
    AllocateMiss = 1,
    AllocateHit = 2,
    /// The program's free; the memory goes.
    Free = 3,
    /// The program's free; a cache keeps the memory.
    FreeToCache = 4,
    /// A cache gives memory back to the driver.
    Release = 5,
    Export = 6,
    MapMiss = 7,
    MapHit = 8,
    Unmap = 9,
});

codes!(Source {
    Nccl = 1,
    Malloc = 2,
    Managed = 3,
    Pool = 4,
    Vmm = 5,
    Gsan = 6,
    Ipc = 7,
});

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Event {
    pub operation: Operation,
    pub source: Source,
    pub device: i32,
    pub address: usize,
    /// As held, after rounding.
    pub size: usize,
    pub requested: usize,
    /// The call's time on the host; 0 if it was not timed.
    pub nanoseconds: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Process {
    /// Nanoseconds since 1970 at the trace's time 0.
    pub started: u64,
    pub pid: u32,
    pub rank: Option<u32>,
    pub host: String,
    pub program: String,
    pub visible_devices: String,
    pub version: String,
}

/// Times are nanoseconds since the trace began, and never fall.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Record {
    Process(Process),
    Event {
        time: u64,
        thread: u32,
        event: Event,
    },
    Exit {
        time: u64,
    },
}

/// A record of a known kind that ends before its fields do.
#[derive(Debug, PartialEq, Eq)]
pub struct TooShort;

pub fn encode_preamble(out: &mut Vec<u8>) {
    out.extend(MAGIC);
    out.extend(VERSION.to_le_bytes());
}

impl Record {
    pub fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend([0; 2]);
        match self {
            Record::Process(process) => {
                out.extend(PROCESS.to_le_bytes());
                out.extend(process.pid.to_le_bytes());
                out.extend(process.started.to_le_bytes());
                out.extend(process.rank.unwrap_or(u32::MAX).to_le_bytes());
                encode_text(&process.host, out);
                encode_text(&process.program, out);
                encode_text(&process.visible_devices, out);
                encode_text(&process.version, out);
            }
            Record::Event {
                time,
                thread,
                event,
            } => {
                out.extend(EVENT.to_le_bytes());
                out.extend([event.operation as u8, event.source as u8, 0, 0]);
                out.extend(event.device.to_le_bytes());
                out.extend(thread.to_le_bytes());
                out.extend(time.to_le_bytes());
                out.extend((event.address as u64).to_le_bytes());
                out.extend((event.size as u64).to_le_bytes());
                out.extend((event.requested as u64).to_le_bytes());
                out.extend(event.nanoseconds.to_le_bytes());
            }
            Record::Exit { time } => {
                out.extend(EXIT.to_le_bytes());
                out.extend(time.to_le_bytes());
            }
        }
        let length = (out.len() - start) as u16;
        out[start..start + 2].copy_from_slice(&length.to_le_bytes());
    }

    /// `body` is what follows the prefix. `None` for a kind or a code from a later release.
    pub fn decode(kind: u16, body: &[u8]) -> Result<Option<Record>, TooShort> {
        let mut fields = Fields(body);
        match kind {
            PROCESS => Ok(Some(Record::Process(Process {
                pid: fields.u32()?,
                started: fields.u64()?,
                rank: Some(fields.u32()?).filter(|&rank| rank != u32::MAX),
                host: fields.text()?,
                program: fields.text()?,
                visible_devices: fields.text()?,
                version: fields.text()?,
            }))),
            EVENT => decode_event(fields),
            EXIT => Ok(Some(Record::Exit {
                time: fields.u64()?,
            })),
            _ => Ok(None),
        }
    }
}

fn decode_event(mut fields: Fields) -> Result<Option<Record>, TooShort> {
    let [operation, source, _, _] = fields.bytes()?;
    let (Some(operation), Some(source)) =
        (Operation::from_code(operation), Source::from_code(source))
    else {
        return Ok(None);
    };
    let device = i32::from_le_bytes(fields.bytes()?);
    Ok(Some(Record::Event {
        thread: fields.u32()?,
        time: fields.u64()?,
        event: Event {
            operation,
            source,
            device,
            address: fields.u64()? as usize,
            size: fields.u64()? as usize,
            requested: fields.u64()? as usize,
            nanoseconds: fields.u64()?,
        },
    }))
}

fn encode_text(text: &str, out: &mut Vec<u8>) {
    let mut length = text.len().min(MAX_TEXT_BYTES);
    while !text.is_char_boundary(length) {
        length -= 1;
    }
    out.extend((length as u16).to_le_bytes());
    out.extend(&text.as_bytes()[..length]);
}

struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], TooShort> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(TooShort)?;
        self.0 = rest;
        Ok(*bytes)
    }

    fn u32(&mut self) -> Result<u32, TooShort> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, TooShort> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn text(&mut self) -> Result<String, TooShort> {
        let length = usize::from(u16::from_le_bytes(self.bytes()?));
        let (text, rest) = self.0.split_at_checked(length).ok_or(TooShort)?;
        self.0 = rest;
        Ok(String::from_utf8_lossy(&text[..length.min(MAX_TEXT_BYTES)]).into_owned())
    }
}
