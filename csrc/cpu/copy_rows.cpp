// The CPU twin of cuda/copy_rows.cu.
#include "common/work.h"
#include "cpu/host.h"
#include "errors/report.h"

namespace safeops {
namespace {

// A size known at compile time turns the copy of a single element into one move. 0 stands for any size.
template <int kBytes>
bool copy_range(const CopyRows& work, int64_t begin, int64_t end) {
  const int64_t bytes = kBytes ? kBytes : work.row_bytes;
  bool saw_bad = false;
  for (int64_t r = begin; r < end; ++r) {
    const CopyRows::Row row = work.locate(r);
    if (row.from) {
      memcpy(row.to, row.from, bytes);
    } else if (row.to) {
      memset(row.to, 0, bytes);
    }
    saw_bad |= row.bad;
  }
  return saw_bad;
}

// Rows of one element, as when the last axis is indexed: locate only the first row of each pass over the index.
template <int kBytes>
bool gather_elements(const CopyRows& work, int64_t begin, int64_t end) {
  const IndexRule& rule = work.rule;
  const int64_t count = rule.count(), high = rule.high;
  const int64_t to_stride = work.to_strides[work.axis], from_stride = work.from_strides[work.axis];
  const auto* index = static_cast<const int64_t*>(rule.index.data);
  bool saw_bad = false;
  for (int64_t r = begin; r < end;) {
    int64_t j = r % count;
    const CopyRows::Row first = work.locate(r);
    if (!first.from || index[j] < 0) {
      saw_bad |= copy_range<kBytes>(work, r, r + 1);
      ++r;
      continue;
    }
    const char* from = first.from - index[j] * from_stride;
    char* to = first.to;
    for (; j < count && r < end && uint64_t(index[j]) < uint64_t(high); ++j, ++r, to += to_stride) {
      memcpy(to, from + index[j] * from_stride, kBytes);
    }
  }
  return saw_bad;
}

template <int kBytes>
bool copy_small(const CopyRows& work, int64_t begin, int64_t end) {
  const Strided& index = work.rule.index;
  const bool plain = index.dtype == DType::kInt64 && index.rank == 1 && index.strides[0] == 1;
  if (plain && !work.scatter && work.axis == work.rank - 1) return gather_elements<kBytes>(work, begin, end);
  return copy_range<kBytes>(work, begin, end);
}

}  // namespace

void run(const CopyRows& work, Cpu) {
  const auto copy = work.row_bytes == 2   ? copy_small<2>
                    : work.row_bytes == 4 ? copy_small<4>
                    : work.row_bytes == 8 ? copy_small<8>
                                          : copy_range<0>;
  if (!work.scatter) ask_for_huge_pages(work.to, work.rows * work.row_bytes);
  parallel_for(work.rows, work.row_bytes,
               [&](int64_t begin, int64_t end) { report_on_host(copy(work, begin, end), work.rule, work.sink); });
}

}  // namespace safeops
