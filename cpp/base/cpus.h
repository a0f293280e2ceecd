// The CPUs that this process can keep busy.
#pragma once

#include <cstdint>
#include <string>

namespace jb {

// How many CPUs' time the control groups allow, or 0 for any. `root` is where the files lie.
double CpuQuota(const std::string& root = "");

struct Cpus {
  int64_t count;
  bool has_quota;  // Waiting is then charged as work is.
};
// By the affinity and the quota, as they are at the first call.
const Cpus& UsableCpus();

}  // namespace jb
