#include "base/cpus.h"

#include <sched.h>
#include <unistd.h>

#include <cmath>
#include <fstream>
#include <thread>

#include "base/integers.h"

namespace jb {

double CpuQuota(const std::string& root) {
  double least = 0;
  const auto lower = [&](std::istream& times, std::istream& periods) {
    double time, period;  // No limit is "max", or -1.
    if (times >> time && periods >> period && time > 0 && period > 0 &&
        (!least || time / period < least))
      least = time / period;
  };
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    // Any group above its own may have a quota too.
    for (size_t first = line.find('/'), end = line.size(); first != line.npos;
         end = line.rfind('/', end - 1)) {
      const std::string group = line.substr(first, end - first), all = root + "/sys/fs/cgroup";
      if (line.find("::/") != line.npos) {
        std::ifstream both(all + group + "/cpu.max");
        lower(both, both);
      } else if (line.find("cpu,") < first || line.find("cpu:") < first) {
        std::ifstream time(all + "/cpu" + group + "/cpu.cfs_quota_us"),
            period(all + "/cpu" + group + "/cpu.cfs_period_us");
        lower(time, period);
      }
      if (end == first) break;
    }
  }
  return least;
}

const Cpus& UsableCpus() {
  static const Cpus cpus = [] {
    int64_t count = Max(std::thread::hardware_concurrency(), 1);
#if defined(CPU_COUNT)
    // The main thread's, since the first caller may be pinned.
    if (cpu_set_t set; sched_getaffinity(getpid(), sizeof set, &set) == 0) count = CPU_COUNT(&set);
#endif
    const double quota = CpuQuota();
    const bool has_quota = quota > 0 && quota < count;
    return Cpus{has_quota ? int64_t(std::ceil(quota)) : count, has_quota};
  }();
  return cpus;
}

}  // namespace jb
