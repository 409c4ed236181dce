//! Codes of a byte each, as the bits that [`QuantizedParts`](tensorweld_ir::QuantizedParts) describes.

use tensorweld_ir::{Encoding, INT4_GROUP};

/// The first part.
pub fn low(encoding: Encoding, codes: Vec<u8>) -> Vec<u8> {
    if encoding.bits == 8 {
        return codes;
    }
    let mut bytes = vec![0; codes.len() / 2];
    let groups = codes.as_chunks::<INT4_GROUP>().0;
    for (bytes, group) in bytes.as_chunks_mut::<{ INT4_GROUP / 2 }>().0.iter_mut().zip(groups) {
        *bytes = std::array::from_fn(|at| group[at] & 15 | group[INT4_GROUP / 2 + at] << 4);
    }
    bytes
}

/// The bits above the fourth, of codes that have five or six.
pub fn high(encoding: Encoding, codes: &[u8]) -> Vec<u8> {
    fn words<const FIELDS: usize>(codes: &[u8]) -> Vec<u8> {
        let word = |fours: &[[u8; 4]; FIELDS]| {
            let field = |at: usize| (u32::from_le_bytes(fours[at]) & 0xf0f0_f0f0) >> 4;
            (0..FIELDS).fold(0, |word, at| word | field(at) << (8 / FIELDS * at)).to_le_bytes()
        };
        Vec::from_iter(codes.as_chunks().0.as_chunks().0.iter().map(word)).into_flattened()
    }
    if encoding.high_bits() == 1 { words::<8>(codes) } else { words::<4>(codes) }
}
