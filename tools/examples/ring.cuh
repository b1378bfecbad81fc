// An all-reduce in place, round a ring. Each rank deals only with its two neighbours.
// It rounds at every hop, so its bits are the same on all ranks but not those of all_reduce.

template <class T, int World>
JITCCL_ENTRY void ring_all_reduce(Ranks<World>& ranks, Peers<T> data) {
  const int me = ranks.rank();
  const int next = (me + 1) % World;
  const int previous = (me + World - 1) % World;

  // One chunk a rank, of whole packs. The last may be short, or empty.
  const i64 length = (data.on(me).packs() + World - 1) / World * Tensor<T>::kPerPack;
  const auto chunk = [&](int rank, int number) {
    return data.on(rank).slice((number + World) % World * length, length);
  };

  // Each chunk goes round once, and every rank adds its own to it.
  for (int step = 0; step < World - 1; ++step) {
    const Tensor<T> theirs = chunk(previous, previous - step);
    const Output<T> mine = chunk(me, previous - step);
    ranks.each(mine.packs(),
               [&](i64 i) { mine.set_pack(i, combine<T>(theirs.pack(i), mine.pack(i))); });
    ranks.signal(next);
    // The next step reads what the previous rank has just added up.
    if (!ranks.wait(previous)) return;
  }

  // This rank now has the total of chunk `next`. The totals go round too.
  for (int step = 0; step < World - 1; ++step) {
    ranks.put(chunk(next, next - step), chunk(me, next - step));
    ranks.signal(next);
    // The next step passes on what the previous rank has just put here.
    if (!ranks.wait(previous)) return;
  }
}
