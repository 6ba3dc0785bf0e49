// The CPU twin of report.cuh.
#pragma once

#include "errors/describe.h"

namespace safeops {

struct Alone {
  static constexpr int kSize = 1;
  static int lane() { return 0; }
  static uint32_t vote(bool yes) { return yes; }
  static int count(uint32_t lanes) { return lanes; }
  static int lowest(uint32_t) { return 0; }
  static int highest(uint32_t) { return 0; }
  template <class T>
  static T read(T value, int) {
    return value;
  }
};

template <class Rule>
void report_on_host(bool saw_bad, const Rule& rule, const Sink& sink) {
  if (!saw_bad || !sink.claim || __atomic_exchange_n(sink.claim, 1u, __ATOMIC_ACQUIRE)) return;
  describe<Alone>(rule, sink.origin, sink.mailbox->record);
  __atomic_store_n(&sink.mailbox->full, 1u, __ATOMIC_RELEASE);
}

}  // namespace safeops
