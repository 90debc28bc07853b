// Row k of `words` takes the k-th operation with `operands`, and `old` gets what was there.
template <class Word, Atomic... kAtomics>
void apply(Word* words, const Word* operands, Word* old) {
  constexpr auto kOrder = Order::acq_rel;
  constexpr auto kScope = Scope::device;
  const Word operand =
      load_ordered<sizeof(Word), Order::acquire, kScope>(operands + thread_index());
  const auto step = [&](Word seen) {
    store_ordered<sizeof(Word), Order::release, kScope>(old + thread_index(), seen);
    words += 128;
    old += 128;
  };
  (step(atomic_word<kAtomics, kOrder, kScope>(words + thread_index(), operand)), ...);
  step(compare_and_swap_word<kOrder, kScope>(words + thread_index(), operand, Word(7)));
}

extern "C" __global__ void __launch_bounds__(128)
    test(WORD* words, const WORD* operands, WORD* old) {
  apply<WORD, ATOMICS>(words, operands, old);
}
