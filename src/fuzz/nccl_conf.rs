//! `nccl.conf`, against the C library calls that NCCL reads it with.

use std::ffi::CString;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use super::runner::{Fuzzer, text_of};
use crate::base::config::nccl::cumem_enable;
use proptest::prelude::*;
use proptest::sample::select;
use rustix::fs::{MemfdFlags, memfd_create};

const KEY: &str = "NCCL_CUMEM_ENABLE=";
const AUTOMATIC: i32 = -2;

#[rustfmt::skip]
const STARTS: &[&str] = &[
    KEY, KEY, KEY, "#NCCL_CUMEM_ENABLE=", " NCCL_CUMEM_ENABLE=", "NCCL_CUMEM_ENABLE =",
    "export NCCL_CUMEM_ENABLE=", "NCCL_CUMEM_ENABLE_X=", "\u{feff}NCCL_CUMEM_ENABLE=", "",
];
#[rustfmt::skip]
const VALUES: &[&str] = &[
    "0", "1", "2", "8", "-2", "-", "+", "0x", "f", "off", " ", "\u{a0}", "\x0b", "\"", "#", "=",
    "4294967296", "4294967294", "9223372036854775808",
];

/// NCCL checks only `errno`, so text without digits is 0; and it keeps the low 32 bits.
fn as_nccl_reads(value: &str) -> Option<bool> {
    let value = CString::new(value).unwrap();
    // SAFETY: the text is a C string, and `errno` is this thread's.
    let (number, failed) = unsafe {
        *libc::__errno_location() = 0;
        let number = libc::strtoll(value.as_ptr(), std::ptr::null_mut(), 0);
        (number as i32, *libc::__errno_location() != 0)
    };
    (!value.is_empty() && !failed && number != AUTOMATIC).then_some(number > 0)
}

#[test]
#[ignore = "needs a process of its own and the simulator: `make test-rust`"]
fn a_file_means_what_it_means_to_nccl() {
    let fuzzer = Fuzzer::new();
    let file = std::fs::File::from(memfd_create("nccl.conf", MemfdFlags::CLOEXEC).unwrap());
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    fuzzer.set_variable("NCCL_CONF_FILE", &path);
    fuzzer.remove_variable("NCCL_CUMEM_ENABLE");
    let line = (select(STARTS), text_of(VALUES), select(&["\n", "\r\n"][..]));
    let line = line.prop_map(|(start, value, end)| format!("{start}{value}{end}"));
    let line = line.prop_filter("a text file has no NUL", |line| !line.contains('\0'));
    fuzzer.run(prop::collection::vec(line, 0..4), |lines| {
        // The last line keeps the machine's own file out of it.
        let text = format!("{}{KEY}{AUTOMATIC}\n", lines.concat());
        file.set_len(0).unwrap();
        file.write_all_at(text.as_bytes(), 0).unwrap();
        let value = text.lines().find_map(|line| line.strip_prefix(KEY));
        let value = value.unwrap();
        prop_assert_eq!(cumem_enable(None), as_nccl_reads(value), "{:?}", value);
        Ok(())
    });
}
