//! The products with AVX2. Eight rows are transposed as they are read, so that each has a lane, and a
//! vector's codes are broadcast four at a time. Scales then apply once for 256 products, and no sum
//! crosses lanes. One vector meets the rows in registers; several meet them in the first-level cache.

use std::arch::x86_64::*;
use std::array;
use std::mem::{MaybeUninit, transmute};
use std::ops::Range;

use tensorweld_ir::{Encoding, Quantization, SUPER_BLOCK, Scales};

use super::super::prefetch;
use super::super::reduce::Spare;
use super::{CODES, FACTORS, GROUP, Group, HIGH, Matrix, SCALES, Vectors, centre, unit_for};

const LANES: usize = 8;

/// How many groups' scales and high bits are transposed together.
pub const SPAN: usize = SUPER_BLOCK / GROUP;

/// How many groups are unpacked at a time, for several vectors.
const DEPTH: usize = 3 * SPAN;

/// How many panels of eight rows those meet at once.
const PANELS: usize = 2;

/// About how many bytes of codes are fetched ahead.
const AHEAD: usize = 4096;

/// A group of eight rows.
#[derive(Clone, Copy)]
struct Tile {
    /// Each has four codes of every row.
    codes: [__m256i; GROUP / 4],
    /// The scale, and then the second half's or the minimum.
    scales: [__m256; 2],
}

/// Eight rows of a matrix in the format with this number.
struct Panel<'a, const FORMAT: usize> {
    matrix: &'a Matrix,
    rows: [u32; LANES],
    /// The first of the rows that are being fetched.
    coming: u32,
}

#[target_feature(enable = "avx2")]
pub(super) fn round(values: &[[f32; GROUP]], groups: &mut [Group], encoding: Encoding) {
    for (values, group) in values.iter().zip(groups) {
        // SAFETY: any bits are valid, here and below.
        let values = unsafe { transmute::<[f32; GROUP], [__m256; 4]>(*values) };
        let size = |at: usize| {
            _mm256_and_si256(_mm256_castps_si256(values[at]), _mm256_set1_epi32(i32::MAX))
        };
        let most = _mm256_max_epi32(
            _mm256_max_epi32(size(0), size(1)),
            _mm256_max_epi32(size(2), size(3)),
        );
        let most = _mm_max_epi32(_mm256_castsi256_si128(most), _mm256_extracti128_si256::<1>(most));
        let most = _mm_max_epi32(most, _mm_shuffle_epi32::<0b01_00_11_10>(most));
        let most = _mm_max_epi32(most, _mm_shuffle_epi32::<0b10_11_00_01>(most));
        let [unit, inverse] = unit_for(_mm_cvtsi128_si32(most) as u32);
        let whole =
            |at: usize| _mm256_cvtps_epi32(_mm256_mul_ps(values[at], _mm256_set1_ps(inverse)));
        let codes = _mm256_packs_epi16(
            _mm256_packs_epi32(whole(0), whole(1)),
            _mm256_packs_epi32(whole(2), whole(3)),
        );
        let codes = _mm256_permutevar8x32_epi32(codes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        let sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), codes);
        let sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32::<0b01_00_11_10>(sums));
        let sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32::<0b10_11_00_01>(sums));
        // SAFETY: as above.
        let (codes, sums) = unsafe {
            (transmute::<__m256i, [i8; GROUP]>(codes), transmute::<__m256i, [[i16; 2]; 8]>(sums))
        };
        *group = Group::new(codes, unit, [sums[0], sums[4]], encoding);
    }
}

/// # Safety
/// See [`Vectors::multiply`]. The processor must have AVX2, and a vector at least [`SPAN`] groups.
pub(super) unsafe fn multiply(vectors: &Vectors, matrix: &Matrix, rows: &[u32], out: &mut [f32]) {
    macro_rules! by_format {
        ($($format:ident)*) => {
            match (vectors.format, vectors.count) {
                $((Quantization::$format, 1) => one::<{ Quantization::$format as usize }>,
                (Quantization::$format, _) => several::<{ Quantization::$format as usize }>,)*
                (other, _) => unreachable!("{other:?} is multiplied in floats"),
            }
        };
    }
    // SAFETY: the contract is the same.
    unsafe { by_format!(Q8_0 Q5_0 Q4_0 Q6_K Q5_K Q4_K)(vectors, matrix, rows, out) }
}

#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn one<const FORMAT: usize>(
    vector: &Vectors,
    matrix: &Matrix,
    rows: &[u32],
    out: &mut [f32],
) {
    let groups = vector.all;
    for (number, out) in out.chunks_mut(LANES).enumerate() {
        let (panel, mut sums) =
            (Panel::<FORMAT>::new(matrix, rows, number * LANES), [[_mm256_setzero_ps()]]);
        // SAFETY: the groups are the matrix's and the vector's.
        let sums = unsafe {
            panel.unpack(
                0..groups.len(),
                #[inline(always)]
                |at, tile| add::<FORMAT, 1, 1>(&[tile], [groups.get_unchecked(at)], &mut sums),
            );
            transmute::<__m256, [f32; LANES]>(sums[0][0])
        };
        keep(&sums, out);
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn several<const FORMAT: usize>(
    vectors: &Vectors,
    matrix: &Matrix,
    rows: &[u32],
    out: &mut [f32],
) {
    const WIDTH: usize = PANELS * LANES;
    let (count, groups, all) = (vectors.count, vectors.groups, vectors.all);
    let mut tiles = [[MaybeUninit::<Tile>::uninit(); PANELS]; DEPTH];
    let mut sums = Spare::new(count * WIDTH);
    for first in (0..rows.len()).step_by(WIDTH) {
        sums.fill(0.0);
        for start in (0..groups).step_by(DEPTH) {
            let own = start..groups.min(start + DEPTH);
            // SAFETY: the groups are the matrix's and the vectors', and their tiles are written before
            // they are read. The sums start a cache line.
            unsafe {
                for side in 0..PANELS {
                    let panel = Panel::<FORMAT>::new(matrix, rows, first + side * LANES);
                    panel.unpack(
                        own.clone(),
                        #[inline(always)]
                        |at, tile| _ = tiles.get_unchecked_mut(at - start)[side].write(tile),
                    );
                }
                let tiles = std::slice::from_raw_parts(tiles.as_ptr().cast(), own.len());
                let mut vector = 0;
                while vector < count {
                    let (first, sums) = (
                        all.as_ptr().add(vector * groups + start),
                        sums.as_mut_ptr().add(vector * WIDTH),
                    );
                    vector += match count - vector {
                        2 | 4 => meet::<FORMAT, 2>(tiles, first, groups, sums),
                        _ => meet::<FORMAT, 3>(tiles, first, groups, sums),
                    };
                }
            }
        }
        for (sums, out) in sums.as_chunks::<WIDTH>().0.iter().zip(out.chunks_mut(rows.len())) {
            keep(sums, &mut out[first..]);
        }
    }
}

/// Copies as many as there is room for.
#[inline(always)]
fn keep<const N: usize>(sums: &[f32; N], out: &mut [f32]) {
    match out.first_chunk_mut() {
        Some(whole) => *whole = *sums,
        None => out.copy_from_slice(&sums[..out.len()]),
    }
}

/// Adds to the sums of `VECTORS` vectors, whose groups are `pitch` apart, and gives their number.
#[inline]
#[target_feature(enable = "avx2,fma")]
unsafe fn meet<const FORMAT: usize, const VECTORS: usize>(
    tiles: &[[Tile; PANELS]],
    first: *const Group,
    pitch: usize,
    sums: *mut f32,
) -> usize {
    let sums = sums.cast::<[[__m256; PANELS]; VECTORS]>();
    // SAFETY: each vector has a group for each tile, and its sums.
    unsafe {
        let mut own = *sums;
        for (at, tiles) in tiles.iter().enumerate() {
            add::<FORMAT, PANELS, VECTORS>(
                tiles,
                array::from_fn(|vector| &*first.add(vector * pitch + at)),
                &mut own,
            );
        }
        *sums = own;
    }
    VECTORS
}

/// Adds the product of each tile and each group.
///
/// Products of codes are added as i16s, which may wrap on the way: the sum of the centred codes fits.
#[inline(always)]
unsafe fn add<const FORMAT: usize, const TILES: usize, const VECTORS: usize>(
    tiles: &[Tile; TILES],
    groups: [&Group; VECTORS],
    sums: &mut [[__m256; TILES]; VECTORS],
) {
    let encoding = const { Quantization::ALL[FORMAT].encoding() };
    let halves = if matches!(encoding.scales, Scales::Signed) { 2 } else { 1 };
    // SAFETY: the processor has the instructions, and a word is four bytes of its group.
    unsafe {
        let word = |at: *const i8| _mm256_castps_si256(_mm256_set1_ps(at.cast::<f32>().read()));
        let widened = |pairs| _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
        for half in 0..halves {
            let mut totals = [[_mm256_setzero_si256(); TILES]; VECTORS];
            for vector in (0..VECTORS).filter(|_| centre(encoding) != 0) {
                totals[vector] = [word(groups[vector].starts[half].as_ptr().cast()); TILES];
            }
            for place in half * 4..half * 4 + 8 / halves {
                for vector in 0..VECTORS {
                    let codes = word(groups[vector].codes.as_ptr().add(4 * place));
                    for (tile, total) in tiles.iter().zip(&mut totals[vector]) {
                        let weights = tile.codes[place];
                        *total = settled(if encoding.bits == 8 {
                            // One side must be unsigned, so the weights' signs go to the other.
                            let pairs = _mm256_maddubs_epi16(
                                _mm256_abs_epi8(weights),
                                _mm256_sign_epi8(codes, weights),
                            );
                            _mm256_add_epi32(*total, widened(pairs))
                        } else {
                            _mm256_add_epi16(*total, _mm256_maddubs_epi16(weights, codes))
                        });
                    }
                }
            }
            for vector in 0..VECTORS {
                let Group { unit, total, .. } = *groups[vector];
                for (at, tile) in tiles.iter().enumerate() {
                    let (own, sum) = (totals[vector][at], &mut sums[vector][at]);
                    let whole =
                        _mm256_cvtepi32_ps(if encoding.bits == 8 { own } else { widened(own) });
                    *sum = _mm256_fmadd_ps(
                        _mm256_mul_ps(whole, tile.scales[half]),
                        _mm256_set1_ps(unit),
                        *sum,
                    );
                    if matches!(encoding.scales, Scales::WithMinimum) {
                        *sum = _mm256_fnmadd_ps(tile.scales[1], _mm256_set1_ps(total), *sum);
                    }
                }
            }
        }
    }
}

/// Keeps the compiler from regrouping a sum into a tree, whose terms would not fit in registers.
#[inline]
#[target_feature(enable = "avx2")]
fn settled(mut total: __m256i) -> __m256i {
    // SAFETY: it does nothing.
    unsafe {
        std::arch::asm!("/* {} */", inout(ymm_reg) total, options(nomem, nostack, preserves_flags))
    };
    total
}

impl<'a, const FORMAT: usize> Panel<'a, FORMAT> {
    const ENCODING: Encoding = Quantization::ALL[FORMAT].encoding();
    const HIGH_BITS: usize = Self::ENCODING.high_bits();

    /// Those from `first` on. The last is repeated if there are too few.
    #[inline(always)]
    fn new(matrix: &'a Matrix, rows: &[u32], first: usize) -> Self {
        let rows: [u32; LANES] = array::from_fn(|lane| rows[(first + lane).min(rows.len() - 1)]);
        let ahead = AHEAD.div_ceil(LANES * matrix.parts[CODES].1) * LANES;
        Panel { matrix, rows, coming: rows[0].wrapping_add(ahead as u32) }
    }

    /// Asks for the share of the coming rows that stands for these of each row's bytes. Those rows
    /// are usually adjacent, so they are fetched as one stream.
    #[inline(always)]
    fn prefetch(&self, part: usize, offset: usize, bytes: usize) {
        let first = self.matrix.row(part, self.coming).wrapping_add(LANES * offset);
        (0..LANES * bytes)
            .step_by(prefetch::LINE)
            .for_each(|at| prefetch::line(first.wrapping_add(at)));
    }

    #[inline(always)]
    fn starts(&self, part: usize) -> [*const u8; LANES] {
        array::from_fn(|lane| self.matrix.row(part, self.rows[lane]))
    }

    /// Gives `take` the tile of each group. They start a span, and end one or the row.
    #[inline(always)]
    unsafe fn unpack(&self, groups: Range<usize>, mut take: impl FnMut(usize, Tile)) {
        let (bits, codes) = (Self::HIGH_BITS, self.starts(CODES));
        // SAFETY: the spans are within the row, and the processor has the instructions.
        unsafe {
            for next in groups.clone().step_by(SPAN) {
                // The last span overlaps the one before, rather than overhanging.
                let first = next.min(groups.end - SPAN);
                let (scales, mut high) = (self.scales(first), [[_mm256_setzero_si256(); 4]; 4]);
                self.prefetch(HIGH, 4 * bits * first, 4 * bits * SPAN);
                for (at, words) in high.iter_mut().enumerate().take(2 * bits) {
                    *words = transposed(&self.starts(HIGH), 4 * bits * first + 16 * at);
                }
                for (at, &scales) in scales.iter().enumerate().skip(next - first) {
                    let (group, high) = (first + at, &high.as_flattened()[bits * at..]);
                    let bytes = if Self::ENCODING.bits == 8 { GROUP } else { GROUP / 2 };
                    self.prefetch(CODES, bytes * group, bytes);
                    take(group, Tile { codes: Self::codes(&codes, group, high), scales });
                }
            }
        }
    }

    /// `high` starts with the group's words.
    #[inline(always)]
    unsafe fn codes(starts: &[*const u8; LANES], group: usize, high: &[__m256i]) -> [__m256i; 8] {
        // SAFETY: the group is within the rows, and the processor has the instructions.
        unsafe {
            if Self::ENCODING.bits == 8 {
                return transmute::<[[__m256i; 4]; 2], [__m256i; 8]>([
                    transposed(starts, GROUP * group),
                    transposed(starts, GROUP * group + 16),
                ]);
            }
            let (words, bits) = (transposed(starts, GROUP / 2 * group), Self::HIGH_BITS);
            let mut codes = [_mm256_setzero_si256(); 8];
            for (place, codes) in codes.iter_mut().enumerate() {
                *codes = field(words[place % 4], place / 4 * 4, 4, 0);
                if bits > 0 {
                    *codes = _mm256_or_si256(
                        *codes,
                        field(high[place * bits / 8], place * bits % 8, bits, 4),
                    );
                }
            }
            codes
        }
    }

    /// Those of a span's tiles.
    #[inline(always)]
    unsafe fn scales(&self, first: usize) -> [[__m256; 2]; SPAN] {
        let encoding = Self::ENCODING;
        // SAFETY: the span is within the rows, and the processor has the instructions.
        unsafe {
            self.prefetch(SCALES, 2 * first, 2 * SPAN);
            let words = transposed(&self.starts(SCALES), 2 * first);
            let (mut scales, mut factors) = ([[_mm256_setzero_ps(); 2]; SPAN], [0u32; LANES]);
            let (starts, block) = (self.starts(FACTORS), first / SPAN);
            for (factors, start) in factors.iter_mut().zip(starts) {
                *factors = match encoding.scales {
                    Scales::Signed => start.cast::<u16>().add(block).read_unaligned().into(),
                    Scales::WithMinimum => start.cast::<u32>().add(block).read_unaligned(),
                    Scales::Half | Scales::Row => 0,
                };
            }
            if !matches!(encoding.scales, Scales::Half) {
                let bytes = if matches!(encoding.scales, Scales::Signed) { 2 } else { 4 };
                self.prefetch(FACTORS, bytes * block, bytes);
            }
            let [factor, second] = floats(transmute::<[u32; LANES], __m256i>(factors));
            for (at, scales) in scales.iter_mut().enumerate() {
                let byte = |which: usize, factor| {
                    let raised = _mm256_sllv_epi32(
                        words[at / 2],
                        _mm256_set1_epi32(24 - 8 * (at % 2 * 2 + which) as i32),
                    );
                    let is_signed = matches!(encoding.scales, Scales::Signed);
                    let scale = if is_signed {
                        _mm256_srai_epi32::<24>(raised)
                    } else {
                        _mm256_srli_epi32::<24>(raised)
                    };
                    _mm256_mul_ps(_mm256_cvtepi32_ps(scale), factor)
                };
                *scales = match encoding.scales {
                    Scales::Signed => [byte(0, factor), byte(1, factor)],
                    Scales::WithMinimum if centre(encoding) == 0 => {
                        [byte(0, factor), byte(1, second)]
                    }
                    Scales::WithMinimum => {
                        let centre = _mm256_set1_ps(centre(encoding).into());
                        [
                            byte(0, factor),
                            _mm256_fnmadd_ps(byte(0, factor), centre, byte(1, second)),
                        ]
                    }
                    Scales::Half | Scales::Row => {
                        [floats(words[at / 2])[at % 2], _mm256_setzero_ps()]
                    }
                };
            }
            scales
        }
    }
}

/// Sixteen bytes of each row from `offset` on, as four words with a lane for each row.
#[inline(always)]
unsafe fn transposed(starts: &[*const u8; LANES], offset: usize) -> [__m256i; 4] {
    // SAFETY: the bytes are within the rows, and the processor has the instructions.
    unsafe {
        let two = |row: usize| {
            _mm256_loadu2_m128i(starts[row + 4].add(offset).cast(), starts[row].add(offset).cast())
        };
        let [a, b, c, d] = [two(0), two(1), two(2), two(3)];
        let low = [_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d)];
        let high = [_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d)];
        [
            _mm256_unpacklo_epi64(low[0], low[1]),
            _mm256_unpackhi_epi64(low[0], low[1]),
            _mm256_unpacklo_epi64(high[0], high[1]),
            _mm256_unpackhi_epi64(high[0], high[1]),
        ]
    }
}

/// So many `bits` of each byte, moved `from` one position `to` another.
#[inline]
#[target_feature(enable = "avx2")]
fn field(bytes: __m256i, from: usize, bits: usize, to: usize) -> __m256i {
    let by = _mm256_set1_epi32(from.abs_diff(to) as i32);
    let moved = if from < to { _mm256_sllv_epi32(bytes, by) } else { _mm256_srlv_epi32(bytes, by) };
    _mm256_and_si256(moved, _mm256_set1_epi8(((1 << bits) - 1) << to))
}

/// Each lane's two f16s.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn floats(pairs: __m256i) -> [__m256; 2] {
    let order = _mm256_broadcastsi128_si256(_mm_setr_epi8(
        0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15,
    ));
    let sorted = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_shuffle_epi8(pairs, order));
    [
        _mm256_cvtph_ps(_mm256_castsi256_si128(sorted)),
        _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(sorted)),
    ]
}
