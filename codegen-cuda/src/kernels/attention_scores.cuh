// What a model does to attention's scores. A kernel has a function for each modifier, which is given a
// head among those of all batches, a query and a key, and changes a float. One that it lacks does nothing.

#define TW_MODIFIER(name, initial)                                                                 \
  TW_INLINE float name(Index query, Index key, float product = 0) const {                          \
    float value = initial;                                                                         \
    kernel.name(head, query, key, value, product);                                                 \
    return value;                                                                                  \
  }

template <class Kernel>
struct Modifiers {
  using Index = typename Kernel::Index;
  const Kernel& kernel;
  Index head;

  TW_MODIFIER(score, product)
  TW_MODIFIER(slope, 1)
  TW_MODIFIER(mask, 1)
  TW_MODIFIER(tiles, 1)
  TW_MODIFIER(factor, 1)
  TW_MODIFIER(sink, 0)
  TW_MODIFIER(page, 0)

  // What a score is multiplied by on its way into an exponential. A plain one is the unscaled product.
  static constexpr float UNIT = Kernel::HAS_SCORE ? 1 : Kernel::SCALE;
  // The largest of no scores. A model's own may be any finite number.
  static constexpr float LOWEST = Kernel::HAS_SCORE ? -0x1.fffffep127f : -0x1p100f;

  // Adds the sink to a query's softmax, and gives the factor that normalises its result. `total` is relative
  // to `peak`, which is in natural units.
  TW_INLINE float finish(Index query, float& peak, float& total) const {
    float share = 1;
    if constexpr (Kernel::HAS_SINK) {
      const float own = sink(least<Index>(query, kernel.queries() - 1), 0), higher = Max::of(peak, own);
      share = exponential(peak - higher), total = fmaf(total, share, exponential(own - higher)), peak = higher;
    }
    return total != 0 ? (is_half<typename Kernel::Element> ? share * ptx::reciprocal_approx(total) : share / total) : Kernel::IS_STRICT && kernel.keys() > 0 ? TW_INFINITY : 0;
  }

  TW_INLINE void write_lse(Index query, float peak, float total) const {
    float* lse = kernel.lse(head) + query * (1 + Kernel::HAS_SCORE);
    const float rest = is_half<typename Kernel::Element> ? ptx::log2_approx(total) * (1 / LOG2_E) : logf(total);
    if constexpr (Kernel::HAS_SCORE) *(float2*)lse = total == 0 ? make_float2(0, 0) : make_float2(peak, rest);
    else *lse = total == 0 ? 0 : peak + rest;
  }
};

// The keys or the values that a query head attends to, which may lie in pages.
template <class Kernel>
struct Attended : Rows<const typename Kernel::Element, typename Kernel::Index> {
  using Index = typename Kernel::Index;
  Modifiers<Kernel> modifiers;
  Index per_page;

  static TW_INLINE Attended of(const Kernel& kernel, Index batch, int head, bool values) {
    const int own = head / (Kernel::HEADS / Kernel::KV_HEADS);
    return {values ? kernel.v(batch, own) : kernel.k(batch, own), {kernel, batch * Kernel::HEADS + head},
            values ? kernel.per_value_page() : kernel.per_key_page()};
  }

  TW_INLINE auto row(Index key) const {
    if constexpr (!Kernel::HAS_PAGE) return this->first + key * this->pitch;
    const Index page = modifiers.page(0, quotient<Index>(least<Index>(key, modifiers.kernel.keys() - 1), Kernel::PAGE));
    return this->first + page * per_page + remainder_of<Index>(key, Kernel::PAGE) * this->pitch;
  }
};

// A thread's share of one tile of scores.
template <class Kernel>
struct Patch : Modifiers<Kernel> {
  using Index = typename Kernel::Index;
  static constexpr int GROUPS = Kernel::STREAMED / 8;
  Index top, streamed;
  // A bit for each score.
  unsigned hidden = 0;

  // Calls `visit(j, r, query, key)` for each. Places past the end are those of the last query or key.
  template <class Visit>
  TW_INLINE void each(Visit visit) const {
    EACH(j, GROUPS) EACH(r, 4) {
      const Index own = top + own_row(r / 2), other = streamed + own_col(j, r);
      const Index query = Kernel::OWNS_KEYS ? other : own, key = Kernel::OWNS_KEYS ? own : other;
      visit(j, r, Kernel::RAGGED_QUERIES ? least<Index>(query, this->kernel.queries() - 1) : query,
            Kernel::RAGGED_KEYS ? least<Index>(key, this->kernel.keys() - 1) : key);
    }
  }

  template <class IsHidden>
  TW_INLINE void hide_where(IsHidden is_hidden) {
    static_assert(GROUPS <= 8, "`hidden` has 32 bits");
    each([&](int j, int r, Index query, Index key) { hidden |= (unsigned)is_hidden(j, r, query, key) << 4 * j + r; });
  }

  TW_INLINE void apply_mask() { hide_where([&](int, int, Index query, Index key) { return this->mask(query, key) == 0; }); }

  TW_INLINE void hide(float (&scores)[GROUPS][4], float fill) const {
    if constexpr (GROUPS <= 8) if (hidden) EACH(j, GROUPS) EACH(r, 4) if (hidden >> 4 * j + r & 1) scores[j][r] = fill;
  }
};
