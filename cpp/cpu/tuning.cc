#include "cpu/tuning.h"

#include <unistd.h>
#if defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include <algorithm>
#include <atomic>
#include <cstring>
#include <forward_list>
#include <fstream>
#include <mutex>

#include "base/error.h"

namespace jb {
namespace {

constexpr int64_t kNever = INT64_MAX;

// Larger caches count as these: the last level is then shared among so many cores that no one call
// can count on more.
struct Caches {
  int64_t first = 32 << 10, second = 1 << 20, last = 32 << 20;
};

Caches CachesOfThisCpu() {
  Caches caches;
  [[maybe_unused]] const auto lower = [](int64_t& bytes, int64_t reported) {
    if (reported >= 4096) bytes = std::min(bytes, reported);
  };
#if defined(__APPLE__)
  const auto of_fast_cores = [](const char* name) {
    int64_t bytes = 0;
    size_t size = sizeof bytes;
    return sysctlbyname(name, &bytes, &size, nullptr, 0) == 0 ? bytes : 0;
  };
  // Their second level is shared, and is the last that they report.
  lower(caches.first, of_fast_cores("hw.perflevel0.l1dcachesize"));
  lower(caches.last, of_fast_cores("hw.perflevel0.l2cachesize"));
#elif defined(__aarch64__)
  // Here `sysconf` knows none. The entry between the first two is the cache of instructions.
  const auto listed = [](const char* index) {
    int64_t kilobytes = 0;
    std::ifstream(std::string("/sys/devices/system/cpu/cpu0/cache/index") + index + "/size") >>
        kilobytes;
    return kilobytes << 10;
  };
  lower(caches.first, listed("0")), lower(caches.second, listed("2")),
      lower(caches.last, listed("3"));
#elif defined(_SC_LEVEL3_CACHE_SIZE)
  lower(caches.first, sysconf(_SC_LEVEL1_DCACHE_SIZE));
  lower(caches.second, sysconf(_SC_LEVEL2_CACHE_SIZE));
  lower(caches.last, sysconf(_SC_LEVEL3_CACHE_SIZE));
#endif
  return caches;
}

// On Skylake servers, streaming stores are slower than prefetched plain ones at every size.
bool StreamingPays() {
#if defined(__x86_64__)
  return !__builtin_cpu_is("skylake-avx512") && !__builtin_cpu_is("cascadelake") &&
         !__builtin_cpu_is("cooperlake");
#else
  return false;
#endif
}

// AMD's last level feeds a core almost as fast as the second does, so prefetches from it only take
// the place of loads. Intel's is several times slower.
bool LastCacheIsFast() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

Tuning TuningForThisCpu() {
  const Caches caches = CachesOfThisCpu();
  Tuning tuning;
  tuning.box_bytes = caches.second / 8;
  tuning.chunk_floats = caches.first / 2 / sizeof(float);
  tuning.mixed_floats = caches.second / 4 / sizeof(float);
  tuning.strip_floats =
      std::max<int64_t>(caches.second, LastCacheIsFast() ? 1 << 20 : 0) / 3 / sizeof(float);
  tuning.task_pixels = std::min<int64_t>(caches.second / (8 * kLineBytes), 1024);
  tuning.prefetch_bytes = caches.last / (LastCacheIsFast() ? 4 : 16);
  tuning.streamed_box_bytes = caches.first;
  tuning.converted_bytes = caches.second / 2;
  tuning.streaming_bytes = StreamingPays() ? caches.last / 2 : kNever;
  return tuning;
}

// Every tuning that has been active, the latest first.
struct TuningHistory {
  std::recursive_mutex mutex;
  std::forward_list<Tuning> all = {TuningForThisCpu()};
  std::atomic<const Tuning*> active{&all.front()};
};

TuningHistory& History() {
  // Never destroyed, because XLA's threads may still be running at exit.
  static TuningHistory& history = *new TuningHistory;
  return history;
}

}  // namespace

#define JB_FIELD(name, least, most) {#name, &Tuning::name, least, most}
constexpr TuningField kTuningFields[] = {
    JB_FIELD(most_threads, 0, 1024),
    JB_FIELD(modelled_threads, 0, 1024),
    JB_FIELD(threaded_bytes, 0, kNever),
    JB_FIELD(task_bytes, 1, kNever),
    JB_FIELD(examples_per_thread, 0, 1024),
    JB_FIELD(box_bytes, 64, 1 << 24),
    // A box may come out half as large again, and has to fit the scratch.
    JB_FIELD(streamed_box_bytes, 64, kScratchBytes / 2),
    JB_FIELD(prefetch_bytes, 0, kNever),
    JB_FIELD(lead_bytes, 0, 1 << 20),
    JB_FIELD(streaming_bytes, 0, kNever),
    JB_FIELD(streamed_run_bytes, 0, kNever),
    JB_FIELD(converted_bytes, 1, 1 << 24),
    JB_FIELD(gather_setup_bytes, 0, kNever),
    JB_FIELD(table_transfers, 1, 1 << 20),
    JB_FIELD(burst_bytes, 1, 1 << 16),
    JB_FIELD(portion_bytes, 0, 4 << 10),
    JB_FIELD(tiled_table_bytes, 0, kNever),
    JB_FIELD(cached_plan_bytes, 0, kNever),
    JB_FIELD(thread_operations, 1, kNever),
    JB_FIELD(float_sum_terms, 1, 1024),
    JB_FIELD(float_sum_partials, 1, 1024),
    JB_FIELD(band_columns, 1, 1 << 28),
    JB_FIELD(mixed_floats, 1, 1 << 28),
    JB_FIELD(widened_floats, 1, 1 << 28),
    JB_FIELD(span_segments, 1, kMostSpanSegments),
    JB_FIELD(chunk_floats, 1, 1 << 20),
    JB_FIELD(task_pixels, 1, 1 << 20),
    JB_FIELD(gradient_pixels, 1, kMostChunkPixels),
    JB_FIELD(winograd_percent, 0, kNever),
    JB_FIELD(winograd_squares, 1, kMostSquares),
    JB_FIELD(kept_weight_floats, 0, 1 << 20),
    JB_FIELD(gradient_squares, 1, kMostSquares),
    JB_FIELD(sheet_pixels, 1, 1 << 12),
    JB_FIELD(sheet_bytes, 0, 1 << 20),
    JB_FIELD(least_sheet_pixels, 0, kNever),
    JB_FIELD(least_few_row_inputs, 0, kNever),
    JB_FIELD(attention_queries, 1, 1 << 10),
    JB_FIELD(strip_floats, 0, 1 << 28),
    JB_FIELD(chained_image_floats, 0, kNever),
    JB_FIELD(chained_image_percent, 0, kNever),
    JB_FIELD(shared_block_operations, 0, kNever),
};
static_assert(std::end(kTuningFields)[-1].name != nullptr, "a field of Tuning is not listed");

const Tuning& ActiveTuning() { return *History().active.load(std::memory_order_acquire); }

void SetTuning(const Tuning& tuning) {
  for (const auto& [name, value, least, most] : kTuningFields) {
    Require(tuning.*value >= least && tuning.*value <= most, name, " is ", tuning.*value,
            ", outside ", least, "..", most);
  }
  TuningHistory& history = History();
  const std::lock_guard lock(history.mutex);
  history.active.store(&history.all.emplace_front(tuning), std::memory_order_release);
}

void SetTuning(const char* name, int64_t value) {
  const std::lock_guard lock(History().mutex);
  for (const TuningField& field : kTuningFields) {
    if (std::strcmp(field.name, name) != 0) continue;
    Tuning tuning = ActiveTuning();
    tuning.*field.value = value;
    return SetTuning(tuning);
  }
  std::ostringstream names;
  for (const TuningField& field : kTuningFields) names << ' ' << field.name;
  Refuse("no threshold is called '", name, "'; the names are", names.str());
}

}  // namespace jb
