#include <algorithm>
#include <cfloat>
#include <cmath>

#include "harness.h"

using namespace safeops;

CASE(index_guard_replaces_bad_entries_and_keeps_ignored_ones) {
  for (const int64_t count : {1, 33, 256, 1024, 1025, 2500}) {
    for (const DType dtype : {DType::kInt8, DType::kInt16, DType::kInt32, DType::kInt64}) {
      Trial trial;
      Integers index = draw_many(count, 0, draw(0, 2) ? 50 : 53);
      index[draw(0, count)] = -100;
      const DType safe_dtype = one_of({dtype, DType::kInt64});
      GuardIndices work = {
          trial.rule(index, dtype, 50), {}, trial.output(count * size_of(safe_dtype)), safe_dtype, 7, {}};
      work.distinct = work.rule.index, work.rule.ignored[work.rule.ignored_count++] = -100;
      const auto record = trial.check_both(work);
      for (int64_t i = 0; i < count; ++i)
        CHECK(load_integer(work.safe, safe_dtype, i) == (index[i] < 50 ? index[i] : 7));
      CHECK((record ? record->count : 0) ==
            std::count_if(index.begin(), index.end(), [](int64_t v) { return v >= 50; }));
    }
  }
}

CASE(index_guard_copies_an_expanded_index_once_and_counts_every_repeat) {
  Trial trial;
  const void* data = trial.input({1, 9, 2}, DType::kInt64);
  const IndexRule rule = {{data, DType::kInt64, 2, 300, {3, 100}, {1, 0}}, 0, 5, {}, 0, false};
  int64_t* safe = trial.output<int64_t>(3);
  const auto record =
      trial.check_both(GuardIndices{rule, {data, DType::kInt64, 1, 3, {3}, {1}}, safe, DType::kInt64, 0, {}}, 3);
  CHECK(Integers(safe, safe + 3) == Integers({1, 0, 2}));
  CHECK(record->count == 100 && record->positions[0] == 100 && record->row_count == 1 && record->rows[0] == 1);
}

CASE(value_guard_catches_nan_and_infinity_in_every_dtype) {
  for (const DType dtype : kReals) {
    for (const double high : {1.0, dtype == DType::kDouble ? DBL_MAX : double(FLT_MAX)}) {
      for (const double odd : {0.5, -0.0, -0.25, double(NAN), double(INFINITY)}) {
        Trial trial;
        const int64_t count = one_of({1, 300, 1100}), at = draw(0, count);
        const Integers values = draw_many(count, 0, 2);
        const GuardValues work = {
            {trial.strided(values, dtype), 0, high}, trial.output(count * size_of(dtype)), 0.25, {}};
        store_real(const_cast<void*>(work.rule.values.data), dtype, work.rule.values.offset(at), odd);
        const auto record = trial.check_both(work);
        const bool valid = odd == 0.5 || odd == 0;
        CHECK(valid ? !record : record && record->count == 1 && record->positions[0] == at);
        for (int64_t i = 0; i < count; ++i) {
          CHECK(load_real<double>(work.safe, dtype, i) == (i != at ? values[i] : valid ? odd : 0.25));
        }
      }
    }
  }
}

CASE(mass_guard_gives_each_empty_row_one_weight) {
  for (const int64_t columns : {1, 31, 33, 1024, 8193}) {
    for (const int64_t empty_from : {3, 1}) {
      Trial trial;
      const DType dtype = one_of(kReals);
      Integers weights(3 * columns);
      for (int64_t row = 0; row < empty_from; ++row)
        weights[row * columns + one_of({columns - 1, draw(0, columns)})] = 2;
      const int64_t bytes = weights.size() * size_of(dtype);
      void* safe = memcpy(trial.output(bytes), trial.input(weights, dtype), bytes);
      const auto record = trial.check_both(GuardMass{{trial.strided(weights, dtype), 3, columns}, safe, {}});
      CHECK(empty_from == 3 ? !record : record && record->count == 2 && record->positions[0] == 1);
      for (int64_t row = empty_from; row < 3; ++row) weights[row * columns] = 1;
      CHECK(memcmp(safe, trial.input(weights, dtype), bytes) == 0);
    }
  }
}

CASE(safe_offsets_start_at_zero_never_decrease_and_stay_within_the_total) {
  for (const int64_t count : {1, 2, 255, 256, 257, 1500}) {
    for (const bool spoiled : {false, true, true}) {
      Trial trial;
      const DType dtype = one_of(kIndices);
      const int64_t total = 5000;
      Integers offsets = draw_many(count, 0, total + 1);
      std::sort(offsets.begin(), offsets.end());
      offsets[0] = 0;
      if (spoiled) offsets[draw(0, count)] = one_of({int64_t{-1}, total + 1, draw(0, total)});
      const GuardOffsets work = {
          {trial.strided(offsets, dtype), total, true}, trial.output(count * size_of(dtype)), {}};
      const auto record = trial.check_both(work);
      CHECK(!record == (offsets[0] == 0 && offsets.back() <= total && std::is_sorted(offsets.begin(), offsets.end())));
      for (int64_t i = 0, highest = 0; i < count; ++i) {
        if (i) highest = std::clamp(offsets[i], highest, total);
        CHECK(load_integer(work.safe, dtype, i) == highest);
      }
    }
  }
}
