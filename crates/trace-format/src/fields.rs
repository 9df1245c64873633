//! The fields that records are made of: little-endian integers, texts, lists, and structs of those.

/// A longer text is cut to this many bytes, and a longer list to this many items.
pub const MAX_TEXT_BYTES: usize = 1024;

/// The error for a record of a known kind that ends before its fields do.
#[derive(Debug, PartialEq, Eq)]
pub struct TooShort;

/// A value with a fixed encoding.
pub trait Field: Sized {
    /// Appends the value's bytes to `out`.
    fn put(&self, out: &mut Vec<u8>);
    /// Decodes a value from the start of `rest`, and moves `rest` past it.
    fn take(rest: &mut &[u8]) -> Result<Self, TooShort>;
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Field for $integer {
            #[inline]
            fn put(&self, out: &mut Vec<u8>) {
                out.extend_from_slice(&self.to_le_bytes());
            }

            #[inline]
            fn take(rest: &mut &[u8]) -> Result<Self, TooShort> {
                let (bytes, after) = rest.split_first_chunk().ok_or(TooShort)?;
                *rest = after;
                Ok(Self::from_le_bytes(*bytes))
            }
        }
    )*};
}
integers!(u8, u16, u32, i32, u64);

impl Field for bool {
    fn put(&self, out: &mut Vec<u8>) {
        u8::from(*self).put(out);
    }

    fn take(rest: &mut &[u8]) -> Result<Self, TooShort> {
        Ok(u8::take(rest)? != 0)
    }
}

/// A list is a count and its items. Items beyond [`MAX_TEXT_BYTES`] are dropped.
impl<T: Field> Field for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        let items = &self[..self.len().min(MAX_TEXT_BYTES)];
        (items.len() as u16).put(out);
        items.iter().for_each(|item| item.put(out));
    }

    fn take(rest: &mut &[u8]) -> Result<Self, TooShort> {
        let items = (0..u16::take(rest)?).map(|_| T::take(rest));
        let mut items = items.collect::<Result<Self, _>>()?;
        items.truncate(MAX_TEXT_BYTES);
        Ok(items)
    }
}

impl Field for String {
    fn put(&self, out: &mut Vec<u8>) {
        let mut length = self.len().min(MAX_TEXT_BYTES);
        while !self.is_char_boundary(length) {
            length -= 1;
        }
        (length as u16).put(out);
        out.extend(&self.as_bytes()[..length]);
    }

    fn take(rest: &mut &[u8]) -> Result<Self, TooShort> {
        Ok(String::from_utf8_lossy(&Vec::take(rest)?).into_owned())
    }
}

/// Declares structs whose fields are stored in the order given.
macro_rules! stored {
    ($($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
        pub struct $name { $($(#[$field_doc])* pub $field: $type,)* }

        impl Field for $name {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)*
            }

            fn take(rest: &mut &[u8]) -> Result<Self, TooShort> {
                Ok($name { $($field: Field::take(rest)?,)* })
            }
        }
    )*};
}
