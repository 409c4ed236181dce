// A launch deals its blocks out to its parts in order. Each part is some calls of one piece.
// Runs `block` if it is this part's, and otherwise counts it past the part.
template <class Piece, int CALLS>
TW_INLINE bool run_part(const Piece (&calls)[CALLS], int& block) {
  const int each = calls[0].blocks();
  if (block >= CALLS * each) return block -= CALLS * each, false;
  const int call = CALLS == 1 ? 0 : quotient(block, each);
  calls[call].run(block - call * each);
  return true;
}
