// A launch deals its blocks out to its parts in order. Each part is some calls of one piece.
// Runs `block` if it is this part's, and otherwise counts it past the part. `begin` waits until
// the kernel before has ended.
template <class Piece, int CALLS, class Begin>
TW_INLINE bool run_part(const Piece (&calls)[CALLS], int& block, Begin begin) {
  const int each = calls[0].blocks();
  if (block >= CALLS * each) return block -= CALLS * each, false;
  const int call = CALLS == 1 ? 0 : quotient(block, each);
  if constexpr (Piece::STARTS_EARLY) calls[call].run(block - call * each, begin);
  else begin(), calls[call].run(block - call * each);
  return true;
}
