// The operations that a warp's lanes do together, as the PTX manual defines them. This follows
// block.cpp in one translation unit.
namespace tw {
namespace {

constexpr unsigned ALL_LANES = ~0u;

template <class Request>
Request& request_of(Thread* warp, unsigned lane) {
  return *(Request*)warp[lane].request;
}

float from_bits(unsigned bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

struct Shuffle {
  unsigned long long given, taken;
  unsigned source;
};

struct Rows {
  const unsigned short* row;
  unsigned* registers;
  bool transposed;
};

struct Fragments {
  Format format;
  float* c;
  const unsigned* a;
  unsigned b[2];
};

void resolve_rows(Thread* warp, unsigned mask) {
  if (mask != ALL_LANES) return reject("ldmatrix needs all 32 lanes");
  for (unsigned lane = 0; lane < WARP; lane++) {
    const Rows& mine = request_of<Rows>(warp, lane);
    for (unsigned matrix = 0; matrix < 4; matrix++) {
      auto element = [&](unsigned row, unsigned column) -> unsigned {
        if (mine.transposed) std::swap(row, column);
        return request_of<Rows>(warp, 8 * matrix + row).row[column];
      };
      mine.registers[matrix] = element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
    }
  }
}

void resolve_product(Thread* warp, unsigned mask) {
  if (mask != ALL_LANES) return reject("mma needs all 32 lanes");
  Format format = request_of<Fragments>(warp, 0).format;
  unsigned packed = format == Format::tf32 ? 1 : 2;
  auto element = [&](unsigned bits, unsigned half) {
    if (format == Format::tf32) return from_bits(bits & ~0x1FFFu);
    return format == Format::f16 ? from_f16(bits >> 16 * half) : from_bits(bits >> 16 * half << 16);
  };
  float a[16][16], b[16][8], product[16][8] = {};
  for (unsigned lane = 0; lane < WARP; lane++) {
    const Fragments& mine = request_of<Fragments>(warp, lane);
    for (unsigned half = 0; half < packed; half++) {
      auto k = [&](unsigned upper) { return (lane % 4 + 4 * upper) * packed + half; };
      for (unsigned i = 0; i < 4; i++) a[lane / 4 + i % 2 * 8][k(i / 2)] = element(mine.a[i], half);
      for (unsigned i = 0; i < 2; i++) b[k(i)][lane / 4] = element(mine.b[i], half);
    }
  }
  for (unsigned row = 0; row < 16; row++)
    for (unsigned k = 0; k < 8 * packed; k++)
      for (unsigned column = 0; column < 8; column++) product[row][column] += a[row][k] * b[k][column];
  for (unsigned lane = 0; lane < WARP; lane++)
    for (unsigned i = 0; i < 4; i++) request_of<Fragments>(warp, lane).c[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

}  // namespace

void sync_warp(unsigned mask) {
  meet(mask, [](Thread* warp, unsigned) { active->warp_synced[(warp - active->threads) / WARP] = ++active->clock; }, nullptr);
}

unsigned ballot(unsigned mask, bool vote) {
  unsigned votes = vote;
  meet(mask, [](Thread* warp, unsigned mask) {
    unsigned all = 0;
    for (unsigned lane = 0; lane < WARP; lane++)
      if (mask >> lane & 1) all |= request_of<unsigned>(warp, lane) << lane;
    for (unsigned lane = 0; lane < WARP; lane++)
      if (mask >> lane & 1) request_of<unsigned>(warp, lane) = all;
  }, &votes);
  return votes;
}

// A lane that takes no part gives poison.
unsigned long long shuffle(unsigned mask, unsigned long long bits, unsigned source_lane) {
  Shuffle mine = {bits, ~0ull, source_lane};
  meet(mask, [](Thread* warp, unsigned mask) {
    for (unsigned lane = 0; lane < WARP; lane++) {
      if (!(mask >> lane & 1)) continue;
      Shuffle& taker = request_of<Shuffle>(warp, lane);
      if (mask >> taker.source & 1) taker.taken = request_of<Shuffle>(warp, taker.source).given;
    }
  }, &mine);
  return mine.taken;
}

void load_matrices(unsigned* registers, const void* row, bool transposed) {
  if ((size_t)row % 16) fail("misaligned: a row of ldmatrix needs 16 bytes");
  if (!shadow_of(*active, (size_t)row, 16)) fail("out of bounds: a row of ldmatrix misses shared memory");
  check(row, 16, false);
  Rows mine = {(const unsigned short*)row, registers, transposed};
  meet(ALL_LANES, resolve_rows, &mine);
}

void mma(Format format, float* c, const unsigned* a, unsigned b0, unsigned b1) {
  Fragments mine = {format, c, a, {b0, b1}};
  meet(ALL_LANES, resolve_product, &mine);
}

unsigned short to_bf16(float value) {
  unsigned bits;
  memcpy(&bits, &value, 4);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

unsigned short to_f16(float value) {
  if (value != value) return 0x7FFF;
  float size = std::fabs(value);
  unsigned sign = std::signbit(value) << 15;
  if (size >= 65520) return sign | 0x7C00;
  int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
  // A significand that rounds up to two carries into the exponent.
  return sign | (((exponent + 14) << 10) + (unsigned)std::nearbyint(std::ldexp(size, 10 - exponent)));
}

float from_f16(unsigned short bits) {
  unsigned sign = (bits & 0x8000u) << 16, rest = (bits & 0x7FFFu) << 13;
  if ((bits & 0x7C00) == 0x7C00) return from_bits(sign | 0x7F800000 | rest);
  return from_bits(sign | rest) * 0x1p112f;
}

}  // namespace tw
