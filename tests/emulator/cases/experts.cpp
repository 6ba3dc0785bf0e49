#include <algorithm>
#include <numeric>

#include "harness.h"

using namespace safeops;

namespace {

RouteExperts routing(Trial& trial, const Integers& ids, DType dtype, int32_t experts, int32_t top_k) {
  const int64_t pairs = ids.size(), blocks = RouteExperts::blocks(pairs);
  const auto words = [&](int64_t count) { return trial.output<int32_t>(count); };
  void* histogram = blocks > 1 ? trial.scratch(blocks * (experts + 1) * sizeof(int32_t)) : nullptr;
  return {trial.rule(ids, dtype, experts),
          experts,
          top_k,
          words(pairs),
          words(pairs),
          words(pairs),
          words(experts),
          words(experts),
          static_cast<int32_t*>(histogram),
          {}};
}

void route_and_check(Integers ids, int32_t experts, int32_t top_k, bool spoiled) {
  Trial trial;
  const DType dtype = one_of(kIndices);
  if (spoiled) spoil(ids, experts, dtype);
  const RouteExperts work = routing(trial, ids, dtype, experts, top_k);
  check_record(trial.check_both(work).get(), ids, experts);

  const auto bucket = [&](int64_t pair) { return ids[pair] >= 0 && ids[pair] < experts ? ids[pair] : experts; };
  Integers order(ids.size()), counts(experts + 1);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return bucket(a) < bucket(b); });
  for (int32_t row = 0; row < int32_t(order.size()); ++row) {
    const int64_t pair = order[row];
    const bool kept = bucket(pair) < experts;
    CHECK(work.places[pair] == (kept ? row : ~row));
    CHECK(work.row_tokens[row] == (kept ? pair / top_k : -1) && work.row_experts[row] == (kept ? ids[pair] : -1));
    ++counts[bucket(pair)];
  }
  CHECK(std::equal(work.counts, work.counts + experts, counts.begin()));
  std::partial_sum(counts.begin(), counts.end(), counts.begin());
  CHECK(std::equal(work.offsets, work.offsets + experts, counts.begin()));
}

// Rows, weights and gradients of small whole numbers, so that every sum is exact until it is stored.
struct Mixture {
  Trial trial;
  Integers places, rows, weights;
  Routed routed;

  Mixture(DType dtype, int64_t top_k, int64_t width, bool weighted) {
    const int64_t tokens = draw(0, 7), pairs = tokens * top_k;
    for (int64_t row = pairs - 1; row >= 0; --row) places.push_back(draw(0, 5) ? row : ~row);
    rows = draw_many(pairs * width, -8, 9), weights = draw_many(pairs, 1, weighted ? 4 : 2);
    const DType weight_dtype = one_of(kReals);
    routed = {trial.input(rows, dtype, shift(dtype)),
              dtype,
              tokens,
              top_k,
              width,
              static_cast<int32_t*>(trial.input(places, DType::kInt32)),
              weighted ? trial.input(weights, weight_dtype) : nullptr,
              weight_dtype};
  }

  static int shift(DType dtype) { return one_of({0, 0, 0, 0, size_of(dtype)}); }
  void* output(int64_t count, DType dtype) { return trial.output(count * size_of(dtype), shift(dtype)); }
  bool holds(const void* data, DType dtype, const Integers& expected) {
    return memcmp(data, trial.input(expected, dtype), expected.size() * size_of(dtype)) == 0;
  }
};

void for_many_mixtures(void (*visit)(Mixture&)) {
  for (const DType dtype : kReals) {
    for (const int64_t top_k : {1, 2, 4, 5, 16}) {
      for (const int64_t width : {0, 1, 8, 35, 264, 520, 1100}) {
        Mixture mixture(dtype, top_k, width, draw(0, 4));
        visit(mixture);
      }
    }
  }
}

}  // namespace

CASE(routing_is_a_stable_sort_with_bad_ids_last) {
  for (const int32_t experts : {1, 8, 255, 256, 1024}) {
    for (const int64_t tokens : {0, 1, 33, 512, 513, 1500}) {
      route_and_check(draw_many(tokens * 4, 0, experts), experts, 4, draw(0, 2));
    }
  }
}

CASE(routing_takes_every_token_on_one_expert) { route_and_check(Integers(5001, 6), 8, 1, false); }

CASE(routing_takes_more_pairs_than_its_blocks_hold_at_first) {
  const int64_t pairs = RouteExperts::kMaxBlocks * RouteExperts::kPairsPerBlock + 48;
  route_and_check(draw_many(pairs, 0, 16), 16, 16, true);
}

CASE(routing_leaves_out_declared_sentinels_without_a_fault) {
  Trial trial;
  RouteExperts work = routing(trial, {1, -1, 4, 0, 9, 1}, DType::kInt64, 4, 2);
  work.rule.ignored[work.rule.ignored_count++] = -1, work.rule.ignore_above = true;
  CHECK(!trial.check_both(work));
  CHECK(Integers(work.places, work.places + 6) == Integers({1, ~3, ~4, 0, ~5, 2}));
}

CASE(combine_sums_the_kept_rows_by_weight) {
  for_many_mixtures([](Mixture& m) {
    const Routed& routed = m.routed;
    Integers expected(routed.tokens * routed.width);
    for (size_t pair = 0; pair < m.places.size(); ++pair) {
      for (int64_t i = 0; i < routed.width && m.places[pair] >= 0; ++i) {
        expected[pair / routed.top_k * routed.width + i] += m.weights[pair] * m.rows[m.places[pair] * routed.width + i];
      }
    }
    const CombineRows work = {routed, m.output(expected.size(), routed.dtype)};
    m.trial.run_both(work);
    CHECK(m.holds(work.out, routed.dtype, expected));
  });
}

CASE(combine_gradient_is_zero_for_pairs_that_were_left_out) {
  for_many_mixtures([](Mixture& m) {
    const Routed& routed = m.routed;
    const Integers grad = draw_many(routed.tokens * routed.width, -4, 5);
    Integers to_rows(m.rows.size()), to_weights(m.places.size());
    for (size_t pair = 0; pair < m.places.size(); ++pair) {
      for (int64_t i = 0; i < routed.width && m.places[pair] >= 0; ++i) {
        const int64_t g = grad[pair / routed.top_k * routed.width + i], at = m.places[pair] * routed.width + i;
        to_rows[at] = g * m.weights[pair], to_weights[pair] += g * m.rows[at];
      }
    }
    const CombineGradient work = {routed, m.trial.input(grad, routed.dtype, m.shift(routed.dtype)),
                                  m.output(to_rows.size(), routed.dtype),
                                  m.output(to_weights.size(), routed.weight_dtype)};
    m.trial.run_both(work);
    CHECK(m.holds(work.grad_rows, routed.dtype, to_rows) &&
          m.holds(work.grad_weights, routed.weight_dtype, to_weights));
  });
}
