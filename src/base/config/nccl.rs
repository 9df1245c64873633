//! NCCL's own `NCCL_CUMEM_ENABLE`, read from where NCCL reads it.

use std::ffi::CString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use nix::unistd::{User, getuid};

const NAME: &str = "NCCL_CUMEM_ENABLE";
const AUTOMATIC: i64 = -2;
const MAX_FILE_BYTES: u64 = 1 << 20;
const CONF_FILE_SINCE: i32 = 22300;
const HOME_VARIABLE_SINCE: i32 = 23000;

/// Whether NCCL is told to use VMM; `None` leaves it to what the device can do. With no
/// NCCL loaded, the files are those of the newest.
pub fn cumem_enable(nccl_version: Option<i32>) -> Option<bool> {
    let is_since = |release| nccl_version.is_none_or(|version| version >= release);
    let named = std::env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty());
    let user_file = named
        .filter(|_| is_since(CONF_FILE_SINCE))
        .map(PathBuf::from)
        .or_else(|| {
            let home = match is_since(HOME_VARIABLE_SINCE) {
                true => std::env::home_dir()?,
                false => User::from_uid(getuid()).ok()??.dir,
            };
            Some(home.join(".nccl.conf"))
        });
    let text = std::env::var(NAME)
        .ok()
        .or_else(|| read_file(&user_file?))
        .or_else(|| read_file(Path::new("/etc/nccl.conf")))
        .filter(|text| !text.is_empty())?;
    let Some(value) = leading_integer(&text) else {
        // Any other reading would make gpumem and NCCL disagree about the same buffer.
        log::warn!("{NAME}={text:?} is not an integer; reading it as 0, as NCCL does");
        return Some(false);
    };
    (value != AUTOMATIC).then_some(value > 0)
}

fn read_file(path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    let file = File::open(path).ok()?;
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    find_setting(&String::from_utf8_lossy(&bytes)).map(str::to_owned)
}

/// NCCL takes the first line that has exactly this name.
fn find_setting(file: &str) -> Option<&str> {
    file.lines()
        .find_map(|line| line.strip_prefix(NAME)?.strip_prefix('='))
}

/// What NCCL makes of the text; `None` if it has no digits.
fn leading_integer(text: &str) -> Option<i64> {
    let text = CString::new(text.split('\0').next()?).ok()?;
    let mut end = std::ptr::null_mut();
    // SAFETY: the text is a C string, and `errno` is this thread's.
    let (value, overflowed) = unsafe {
        *libc::__errno_location() = 0;
        let value = libc::strtoll(text.as_ptr(), &mut end, 0);
        (value, *libc::__errno_location() != 0)
    };
    // NCCL takes its default after an overflow, and otherwise keeps the low 32 bits.
    let value = if overflowed {
        AUTOMATIC
    } else {
        i64::from(value as i32)
    };
    (end.cast_const() != text.as_ptr()).then_some(value)
}
