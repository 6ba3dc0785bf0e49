// The gradient of a row gather: rows with the same key are summed, in float32 and in a fixed order, with no atomics.
// Bound by memory: the table is zeroed, each gradient row is read once and each sum is written once.
// A thread owns 128 bits of one key's sum. A batch that is mostly one pad id would leave it a very long loop, so
// aligned spans of 32 and of 1,024 sorted rows that hold a single key are summed first, in parallel.
#include "cuda/launch.cuh"
#include "cuda/vectors.cuh"

namespace safeops {
namespace {

constexpr int kFan = SumRows::kFan;
constexpr int kInFlight = 4;

template <class T, int N>
struct Column {
  using Sum = Pack<Wide<T>, N>;
  const SumRows& work;
  int64_t column;
  Sum sum = {};

  template <class Load>
  __device__ __forceinline__ void add_range(int64_t begin, int64_t end, Load load) {
#pragma unroll 1
    for (; begin + kInFlight <= end; begin += kInFlight) {
      decltype(load(begin)) held[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) held[i] = load(begin + i);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) sum.add(held[i]);
    }
#pragma unroll 1
    for (; begin < end; ++begin) sum.add(load(begin));
  }

  __device__ __forceinline__ void add_rows(int64_t begin, int64_t end) {
    add_range(begin, end, [&](int64_t p) { return Pack<T, N>::load(work.rows, work.order[p] * work.width + column); });
  }

  // The partials of the short spans come first, then those of the long ones.
  __device__ __forceinline__ void add_partials(int64_t begin, int64_t end) {
    add_range(begin, end, [&](int64_t p) { return Sum::load(work.partials, p * work.width + column); });
  }
};

template <class T, int N, bool kLong>
__global__ void __launch_bounds__(kBlock, kResidentBlocks) sum_spans_kernel(const __grid_constant__ SumRows work) {
  constexpr int kSpan = kLong ? kFan * kFan : kFan;
  const Quotient at = divide(thread_number(), work.width / N);
  const int64_t span = at.whole, begin = span * kSpan;
  if (begin + kSpan > work.count) return;
  const int64_t key = work.key(begin);
  if (!work.wanted(key) || work.key(begin + kSpan - 1) != key) return;

  Column<T, N> column = {work, at.rest * N};
  if constexpr (kLong) {
    column.add_partials(span * kFan, (span + 1) * kFan);
  } else {
    column.add_rows(begin, begin + kSpan);
  }
  column.sum.store(work.partials, ((kLong ? work.count / kFan : 0) + span) * work.width + column.column);
}

struct Range {
  int64_t begin, end;

  // The whole spans inside, numbered as spans. With none, it is an empty range that splits nothing off.
  __device__ __forceinline__ Range spans() const { return {ceil_div(begin, kFan), end / kFan}; }
  __device__ __forceinline__ bool empty() const { return begin >= end; }
};

template <class T, int N>
__global__ void __launch_bounds__(kBlock, kResidentBlocks) sum_runs_kernel(const __grid_constant__ SumRows work) {
  const Quotient at = divide(thread_number(), work.width / N);
  if (at.whole >= work.count) return;
  const int64_t p = at.whole, first = at.rest * N;
  // Most keys occur once. These four loads fly together, and then such a row is one load and one store away.
  const int64_t source = work.order[p], key = work.key(p);
  const int64_t before = work.key(greater<int64_t>(p - 1, 0)), after = work.key(lesser(p + 1, work.count - 1));
  // Testing `source` only keeps the compiler from delaying its load.
  if (work.wanted(key) & (before != key) & (after != key) & (source >= 0)) {
    return Pack<T, N>::load(work.rows, source * work.width + first).store(work.sums, key * work.width + first);
  }
  const Range rows = {p, work.run_end(p)};
  if (rows.empty()) return;

  Column<T, N> column = {work, first};
  const Range shorts = rows.spans();
  column.add_rows(rows.begin, shorts.empty() ? rows.end : shorts.begin * kFan);
  if (!shorts.empty()) {
    const Range longs = shorts.spans();
    const int64_t first_long = work.count / kFan;
    // One loop, not three calls, keeps a single copy of the unrolled body in registers and in the cache.
#pragma unroll 1
    for (int part = 0; part < (longs.empty() ? 1 : 3); ++part) {
      const Range range = part == 0   ? Range{shorts.begin, longs.empty() ? shorts.end : longs.begin * kFan}
                          : part == 1 ? Range{first_long + longs.begin, first_long + longs.end}
                                      : Range{longs.end * kFan, shorts.end};
      column.add_partials(range.begin, range.end);
    }
    column.add_rows(shorts.end * kFan, rows.end);
  }
  const Wide<T> scale = work.mean ? 1 / Wide<T>(rows.end - rows.begin) : 1;
  column.sum.template rounded<T>(scale).store(work.sums, key * work.width + first);
}

}  // namespace

void run(const SumRows& work, Gpu gpu) {
  const auto sum = [&](auto type, auto n) {
    using T = decltype(type);
    constexpr int N = decltype(n)::value;
    const auto blocks = [&](int64_t rows) { return ceil_div(rows * (work.width / N), kBlock); };
    fill_bytes(work.sums, 0, work.sum_count * work.width * sizeof(T), gpu);
    launch(sum_spans_kernel<T, N, false>, blocks(work.count / kFan), kBlock, gpu, work);
    launch(sum_spans_kernel<T, N, true>, blocks(work.count / (kFan * kFan)), kBlock, gpu, work);
    launch(sum_runs_kernel<T, N>, blocks(work.count), kBlock, gpu, work);
  };
  with_pack(work.dtype, work.width, sum, work.rows, work.sums, work.partials);
}

}  // namespace safeops
