//! Checking that an image is whole. The driver is given no length, and believes the headers.

use object::LittleEndian;
use object::elf::{FileHeader64, SHT_LOOS};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};

use crate::base::error::{Result, invalid};
use crate::driver::kernel::Module;

/// ELF's magic number, and then the class and byte order of every cubin: 64 bits, little-endian.
const CUBIN_MAGIC: &[u8] = b"\x7fELF\x02\x01";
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
    let is_whole = if image.starts_with(CUBIN_MAGIC) {
        cubin_is_whole(image) == Ok(true)
    } else if image.starts_with(FATBIN_MAGIC) {
        fatbin_extent(image).is_some_and(|extent| extent <= image.len() as u64)
    } else if is_text(image) {
        true
    } else {
        return Err(invalid!(
            "the image is not a cubin, a fat binary or PTX text"
        ));
    };
    if !is_whole {
        return Err(invalid!(
            "the image is truncated: its headers describe more than its {} bytes",
            image.len()
        ));
    }
    Ok(())
}

fn is_text(image: &[u8]) -> bool {
    let text = image.strip_suffix(&[0]).unwrap_or(image);
    let is_printable = |byte: &u8| !byte.is_ascii_control() || byte.is_ascii_whitespace();
    !text.is_empty() && text.iter().all(is_printable)
}

fn fatbin_extent(image: &[u8]) -> Option<u64> {
    let header_size = u16::from_le_bytes(*image.get(6..)?.first_chunk()?);
    let body_size = u64::from_le_bytes(*image.get(8..)?.first_chunk()?);
    body_size.checked_add(header_size.into())
}

/// Whether every segment and section lies in the image. Fails if a header or a table does not.
fn cubin_is_whole(image: &[u8]) -> object::Result<bool> {
    let header = FileHeader64::<LittleEndian>::parse(image)?;
    let segments = header.program_headers(LittleEndian, image)?;
    for section in header.section_headers(LittleEndian, image)? {
        // Section types from `SHT_LOOS` up are NVIDIA's own, some of which have a size but no bytes.
        if section.sh_type(LittleEndian).0 < SHT_LOOS {
            section.data(LittleEndian, image)?;
        }
    }
    Ok(segments
        .iter()
        .all(|it| it.data(LittleEndian, image).is_ok()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A header, one section header, and that section's 16 bytes.
    fn elf(section_kind: u32) -> Vec<u8> {
        let mut image = vec![0; 144];
        image[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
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
        assert_eq!(check(&elf(object::elf::SHT_NOBITS.0)[..128]), Ok(()));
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
            size in prop_oneof![1..200u64, u64::MAX - 200..],
        ) {
            let mut image = elf(1);
            image[88..96].copy_from_slice(&offset.to_le_bytes());
            image[96..104].copy_from_slice(&size.to_le_bytes());
            let is_inside = u128::from(offset) + u128::from(size) <= image.len() as u128;
            prop_assert_eq!(check(&image).is_ok(), is_inside);
        }
    }
}
