//! Checking that an image is whole. The driver is given no length, and believes the headers.

use crate::base::error::{Result, invalid};
use crate::driver::kernel::Module;

const ELF_MAGIC: &[u8] = b"\x7fELF";
/// The class and byte order of every cubin: 64 bits, little-endian.
const CUBIN_ENCODING: &[u8] = &[2, 1];
const ELF_HEADER_SIZE: u64 = 64;
const SHT_NOBITS: u64 = 8;
/// Section types from this one up are NVIDIA's own, some of which have a size but no bytes.
const SHT_LOOS: u64 = 0x6000_0000;
const FATBIN_MAGIC: &[u8] = &0xba55_ed50_u32.to_le_bytes();

/// Loads a cubin, a fat binary or PTX text into the current context.
pub fn load(image: &[u8]) -> Result<Module> {
    check(image)?;
    let word = |chunk: &[u8]| {
        let mut bytes = [0; 8];
        bytes[..chunk.len()].copy_from_slice(chunk);
        u64::from_ne_bytes(bytes)
    };
    let aligned_and_terminated: Vec<u64> = image.chunks(8).map(word).chain([0]).collect();
    // SAFETY: the image is as long as its headers say, and a NUL follows it.
    unsafe { Module::load(&aligned_and_terminated) }
}

fn check(image: &[u8]) -> Result<()> {
    let extent = match image.strip_prefix(ELF_MAGIC) {
        Some(rest) if rest.starts_with(CUBIN_ENCODING) => elf_extent(image),
        _ if image.starts_with(FATBIN_MAGIC) => fatbin_extent(image),
        _ if is_text(image) => return Ok(()),
        _ => {
            return Err(invalid!(
                "the image is not a cubin, a fat binary or PTX text"
            ));
        }
    };
    match extent {
        Some(extent) if extent <= image.len() as u64 => Ok(()),
        _ => Err(invalid!(
            "the image is truncated: its headers describe more than its {} bytes",
            image.len()
        )),
    }
}

fn is_text(image: &[u8]) -> bool {
    let text = image.strip_suffix(&[0]).unwrap_or(image);
    let is_printable = |byte: &u8| !byte.is_ascii_control() || byte.is_ascii_whitespace();
    !text.is_empty() && text.iter().all(is_printable)
}

/// Reads the little-endian number of `width` bytes at `offset`.
fn field(bytes: &[u8], offset: usize, width: usize) -> Option<u64> {
    let bytes = bytes.get(offset..offset + width)?.iter().rev();
    Some(bytes.fold(0, |value, &byte| value << 8 | u64::from(byte)))
}

fn fatbin_extent(image: &[u8]) -> Option<u64> {
    let (header_size, body_size) = (field(image, 6, 2)?, field(image, 8, 8)?);
    header_size.checked_add(body_size)
}

/// The end of the last segment or section; `None` if a table is itself out of bounds.
fn elf_extent(image: &[u8]) -> Option<u64> {
    let table = |start_at, entry_size_at: usize| {
        let start = usize::try_from(field(image, start_at, 8)?).ok()?;
        let entry_size = field(image, entry_size_at, 2)? as usize;
        let count = field(image, entry_size_at + 2, 2)? as usize;
        let entries = image.get(start..)?.get(..entry_size * count)?;
        (count == 0 || entry_size > 0).then(|| entries.chunks(entry_size.max(1)))
    };
    let end_of = |entry, offset_at, size_at| {
        field(entry, offset_at, 8)?.checked_add(field(entry, size_at, 8)?)
    };
    let mut extent = ELF_HEADER_SIZE;
    for segment in table(32, 54)? {
        extent = extent.max(end_of(segment, 8, 32)?);
    }
    for section in table(40, 58)? {
        let kind = field(section, 4, 4)?;
        if kind != SHT_NOBITS && kind < SHT_LOOS {
            extent = extent.max(end_of(section, 24, 32)?);
        }
    }
    Some(extent)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A header, one section header, and that section's 16 bytes.
    fn elf(section_kind: u32) -> Vec<u8> {
        let mut image = vec![0; 144];
        image[..6].copy_from_slice(b"\x7fELF\x02\x01");
        (image[40], image[58], image[60]) = (64, 64, 1);
        image[68..72].copy_from_slice(&section_kind.to_le_bytes());
        (image[64 + 24], image[64 + 32]) = (128, 16);
        image
    }

    #[test]
    fn every_cut_of_a_binary_is_refused() {
        let fatbin = [FATBIN_MAGIC, &[1, 0, 16, 0, 8], &[0; 15]].concat();
        for (image, shortest) in [(elf(1), 0), (fatbin, FATBIN_MAGIC.len())] {
            assert_eq!(check(&image), Ok(()));
            assert!((shortest..image.len()).all(|length| check(&image[..length]).is_err()));
        }
    }

    #[test]
    fn a_section_without_bytes_may_be_larger_than_the_file() {
        assert_eq!(check(&elf(SHT_NOBITS as u32)[..128]), Ok(()));
    }

    #[test]
    fn text_may_end_with_a_nul_but_not_hold_one() {
        assert_eq!(check(b".version 8.0\n\0"), Ok(()));
        assert!(check(b".version\0 8.0\n").is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..Default::default() })]

        #[test]
        fn a_section_is_accepted_only_inside_the_image(
            offset in prop_oneof![0..200u64, u64::MAX - 200..],
            size in prop_oneof![0..200u64, u64::MAX - 200..],
        ) {
            let mut image = elf(1);
            image[88..96].copy_from_slice(&offset.to_le_bytes());
            image[96..104].copy_from_slice(&size.to_le_bytes());
            let is_inside = u128::from(offset) + u128::from(size) <= image.len() as u128;
            prop_assert_eq!(check(&image).is_ok(), is_inside);
        }
    }
}
