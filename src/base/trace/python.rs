//! Reads this thread's Python frames.
//!
//! Frameworks allocate with the interpreter's lock released, and taking it there could deadlock.
//! CPython has no call that walks the frames without it, so they are read from its structures.
//! Only this thread changes its own frames, and it is here.

use std::ffi::{CStr, c_char, c_int};
use std::hash::BuildHasher;

use gpumem_trace_format::PythonFrame;
use once_cell::race::OnceBox;

use crate::base::symbols::Library;
use Position::{Index, Pointer};

/// The offsets of fields, which are fixed within a minor version.
struct Layout {
    version: &'static str,
    /// The pointers that lead from the thread's state to its innermost frame.
    innermost: &'static [usize],
    /// These are in a frame.
    previous: usize,
    code: usize,
    position: Position,
    /// This is in a code object, and the function's name follows it.
    file: usize,
    /// These are where a string's characters start, if they are ASCII and if not.
    characters: [usize; 2],
}

/// How a frame says where it is. A code object has its first instruction at the offset `first`.
enum Position {
    Index { at: usize, bytes_each: c_int },
    Pointer { at: usize, first: usize },
}

#[rustfmt::skip]
static LAYOUTS: [Layout; 6] = [
    Layout { version: "3.9.",  innermost: &[24],    previous: 24, code: 32, file: 104, characters: [48, 72], position: Index { at: 104, bytes_each: 1 } },
    Layout { version: "3.10.", innermost: &[24],    previous: 24, code: 32, file: 104, characters: [48, 72], position: Index { at: 96, bytes_each: 2 } },
    Layout { version: "3.11.", innermost: &[56, 8], previous: 48, code: 32, file: 112, characters: [48, 72], position: Pointer { at: 56, first: 184 } },
    Layout { version: "3.12.", innermost: &[56, 0], previous: 8,  code: 0,  file: 112, characters: [40, 56], position: Pointer { at: 56, first: 192 } },
    Layout { version: "3.13.", innermost: &[72],    previous: 8,  code: 0,  file: 112, characters: [40, 56], position: Pointer { at: 56, first: 200 } },
    Layout { version: "3.14.", innermost: &[72],    previous: 8,  code: 0,  file: 112, characters: [40, 56], position: Pointer { at: 56, first: 208 } },
];

const OBJECT_TYPE: usize = 8;
const STRING_LENGTH: usize = 16;
const STRING_STATE: usize = 32;
/// Since 3.14 a frame's pointer to its code has flags in these bits.
const POINTER_FLAGS: usize = 3;
/// The frame that 3.12 puts at each entry to the interpreter has this for its file.
const SHIM_FILE: &[u8] = b"<shim>";

pub struct Interpreter {
    layout: &'static Layout,
    code_type: usize,
    is_initialized: extern "C" fn() -> c_int,
    thread_state: extern "C" fn() -> usize,
    line_of: unsafe extern "C" fn(usize, c_int) -> c_int,
}

/// A frame of a function that this thread is running. It is valid until gpumem returns to it.
pub struct Frame<'a> {
    interpreter: &'a Interpreter,
    code: usize,
    position: c_int,
    file: Text<'a>,
    function: Text<'a>,
}

/// Tells frames apart. The names are part of it, because new code may get freed code's address.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct FrameKey {
    code: usize,
    position: c_int,
    names: u64,
}

#[derive(Default, Hash)]
struct Text<'a> {
    bytes: &'a [u8],
    bytes_each: usize,
}

/// # Safety
/// `object` is alive, and has a `T` at `offset`.
unsafe fn field<T>(object: usize, offset: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { ((object + offset) as *const T).read() }
}

static FOUND: OnceBox<Option<Interpreter>> = OnceBox::new();

impl Interpreter {
    /// This waits for any library constructor that is running.
    pub fn find() {
        FOUND.get_or_init(|| Box::new(Self::look_up()));
    }

    /// `None` unless [`Self::find`] has found a CPython whose layout is known.
    pub fn found() -> Option<&'static Interpreter> {
        FOUND.get()?.as_ref()
    }

    fn look_up() -> Option<Interpreter> {
        let python = Library::FIRST;
        // SAFETY: these are the functions' signatures, and the version is a static C string.
        unsafe {
            let get_version: extern "C" fn() -> *const c_char =
                python.function(c"Py_GetVersion")?;
            let version = CStr::from_ptr(get_version()).to_str().ok()?;
            let code_type = python.symbol(c"PyCode_Type")?;
            // Builds without the lock, or that track references, have larger object headers.
            let is_usual =
                field::<usize>(code_type, OBJECT_TYPE) == python.symbol(c"PyType_Type")?;
            Some(Interpreter {
                layout: LAYOUTS
                    .iter()
                    .find(|layout| is_usual && version.starts_with(layout.version))?,
                code_type,
                is_initialized: python.function(c"Py_IsInitialized")?,
                thread_state: python.function(c"PyGILState_GetThisThreadState")?,
                line_of: python.function(c"PyCode_Addr2Line")?,
            })
        }
    }

    /// From the innermost outwards. A thread that Python does not know has none.
    pub fn frames(&self) -> impl Iterator<Item = Frame<'_>> {
        let follow = |object: usize, offset: usize| {
            // SAFETY: the object is this thread's state or one of its frames.
            Some(unsafe { field::<usize>(object, offset) }).filter(|&next| next != 0)
        };
        let state = ((self.is_initialized)() != 0).then(|| (self.thread_state)());
        let innermost = state.filter(|&state| state != 0).and_then(|state| {
            let mut path = self.layout.innermost.iter();
            path.try_fold(state, |object, &offset| follow(object, offset))
        });
        std::iter::successors(innermost, move |&frame| follow(frame, self.layout.previous))
            // SAFETY: these are this thread's frames.
            .filter_map(|frame| unsafe { self.read(frame) })
    }

    /// # Safety
    /// `frame` is on this thread's Python stack, and so keeps its code and that code's names alive.
    unsafe fn read(&self, frame: usize) -> Option<Frame<'_>> {
        let layout = self.layout;
        // SAFETY: the caller's promise, and the layout is this version's.
        unsafe {
            let code = field::<usize>(frame, layout.code) & !POINTER_FLAGS;
            if code == 0 || field::<usize>(code, OBJECT_TYPE) != self.code_type {
                return None;
            }
            let position = match layout.position {
                Index { at, bytes_each } => field::<c_int>(frame, at) * bytes_each,
                Pointer { at, first } => {
                    field::<usize>(frame, at).wrapping_sub(code + first) as c_int
                }
            };
            let file = self.text(field(code, layout.file));
            (file.bytes != SHIM_FILE).then(|| Frame {
                interpreter: self,
                code,
                position,
                file,
                function: self.text(field(code, layout.file + 8)),
            })
        }
    }

    /// # Safety
    /// `string` is a live `str`.
    unsafe fn text(&self, string: usize) -> Text<'_> {
        // SAFETY: the caller's promise. A compact string's characters follow its header.
        unsafe {
            let state = usize::from(field::<u8>(string, STRING_STATE));
            let (bytes_each, is_compact, is_ascii) =
                (state >> 2 & 7, state & 32 != 0, state & 64 != 0);
            if !is_compact {
                return Text::default();
            }
            let start = string + self.layout.characters[usize::from(!is_ascii)];
            let length = field::<usize>(string, STRING_LENGTH) * bytes_each;
            Text {
                bytes: std::slice::from_raw_parts(start as *const u8, length),
                bytes_each,
            }
        }
    }
}

impl Frame<'_> {
    pub fn key(&self) -> FrameKey {
        FrameKey {
            code: self.code,
            position: self.position,
            names: rustc_hash::FxBuildHasher.hash_one((&self.file, &self.function)),
        }
    }

    pub fn describe(&self) -> PythonFrame {
        // SAFETY: the code is alive, and the function only reads its table of lines.
        let line = unsafe { (self.interpreter.line_of)(self.code, self.position) };
        PythonFrame {
            line: line.try_into().unwrap_or(0),
            file: self.file.decode(),
            function: self.function.decode(),
        }
    }
}

impl Text<'_> {
    fn decode(&self) -> String {
        let characters = self.bytes.chunks(self.bytes_each.max(1)).map(|bytes| {
            let code = bytes
                .iter()
                .rfold(0, |code, &byte| code << 8 | u32::from(byte));
            char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)
        });
        characters.collect()
    }
}
