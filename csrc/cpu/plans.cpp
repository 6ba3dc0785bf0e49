// The CPU twins of cuda/unpad.cu, sequences.cu and route_experts.cu. They touch a word for each row that is then
// moved whole, so one thread is enough.
#include <vector>

#include "common/work.h"
#include "errors/report.h"

namespace safeops {

void run(const PlanUnpad& work, Cpu) {
  int32_t placed = 0, longest = 0;
  work.cu_seqlens[0] = 0;
  for (int64_t row = 0; row < work.batch; ++row) {
    int32_t used_count = 0;
    for (int64_t token = row * work.length; token < (row + 1) * work.length; ++token) {
      const bool used = work.mask.integer(token) != 0;
      const bool kept = used || (work.unused.data && work.unused.integer(token) != 0);
      work.inverse[token] = kept ? placed : -1;
      if (kept) work.indices[placed++] = token;
      used_count += used;
    }
    work.cu_seqlens[row + 1] = placed;
    work.seqused[row] = used_count;
    longest = greater(longest, placed - work.cu_seqlens[row]);
  }
  work.summary[0] = placed, work.summary[1] = longest;
}

void run(const InvertIndex& work, Cpu) {
  const IndexRule& rule = work.rule;
  for (int64_t v = 0; v < rule.high; ++v) work.inverse[v] = -1;
  bool saw_bad = false;
  for (int64_t j = 0; j < rule.count(); ++j) {
    const int64_t v = rule.value(j);
    if (rule.inside(v)) work.inverse[v] = int32_t(j);
    saw_bad |= rule.bad(j, v);
  }
  report_on_host(saw_bad, rule, work.sink);
}

void run(const ChooseSequences& work, Cpu) {
  const IndexRule& rule = work.rule;
  bool saw_bad = false;
  work.chosen[0] = 0;
  for (int64_t j = 0; j < rule.count(); ++j) {
    const int64_t v = rule.value(j);
    work.starts[j] = rule.inside(v) ? work.offsets.integer(v) : 0;
    work.chosen[j + 1] = work.chosen[j] + (rule.inside(v) ? work.offsets.integer(v + 1) - work.starts[j] : 0);
    saw_bad |= rule.bad(j, v);
  }
  report_on_host(saw_bad, rule, work.sink);
}

void run(const ExpandSequences& work, Cpu) {
  for (int64_t j = 0, row = 0; row < work.total; ++row) {
    while (j + 1 < work.count && work.chosen[j + 1] <= row) ++j;
    work.sources[row] = work.starts[j] + row - work.chosen[j];
  }
}

void run(const RouteExperts& work, Cpu) {
  const IndexRule& rule = work.rule;
  // Each id is read once, so another thread's write to them cannot make the two passes disagree.
  std::vector<int32_t> next(work.experts + 1);
  bool saw_bad = false;
  for (int64_t pair = 0; pair < rule.count(); ++pair) {
    const int64_t id = rule.value(pair);
    ++next[work.places[pair] = work.bucket(id)];
    saw_bad |= rule.bad(pair, id);
  }
  for (int32_t bucket = 0, placed = 0; bucket <= work.experts; ++bucket) {
    const int32_t count = next[bucket];
    next[bucket] = placed;
    placed += count;
    if (bucket < work.experts) work.counts[bucket] = count, work.offsets[bucket] = placed;
  }
  for (int32_t pair = 0; pair < rule.count(); ++pair) {
    const int32_t bucket = work.places[pair];
    work.place(pair, bucket, next[bucket]++);
  }
  report_on_host(saw_bad, rule, work.sink);
}

}  // namespace safeops
