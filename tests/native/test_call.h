// Runs a custom call through its handler, as XLA would.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "ffi/targets.h"

namespace jb::testing {

struct TestCall final : Frame {
  // `target` is a name without its prefix and version, such as "conv".
  std::optional<Failure> Run(const std::string& target, Workers& workers) {
    return Execute(Prepare(target), *this, workers);
  }

  const CallTarget& Prepare(const std::string& target) {
    operand_count = operands.size();
    result_count = results.size();
    attribute_count = scalars.size() + arrays.size();
    for (const CallTarget& known : kCallTargets) {
      if (known.name == "jax_blocked_" + target + "_v1") return known;
    }
    Refuse("no target is called ", target);
  }

  TypedBuffer Operand(int64_t i) const override { return operands.at(i); }
  TypedBuffer Result(int64_t i) const override { return results.at(i); }
  std::optional<int64_t> Scalar(std::string_view name) const override {
    const auto found = scalars.find(std::string(name));
    return found == scalars.end() ? std::nullopt : std::optional(found->second);
  }
  std::optional<Ints> Array(std::string_view name) const override {
    const auto found = arrays.find(std::string(name));
    return found == arrays.end() ? std::nullopt : std::optional(Ints(found->second));
  }

  std::map<std::string, int64_t> scalars = {{"version", 1}};
  std::map<std::string, std::vector<int64_t>> arrays;
  std::vector<TypedBuffer> operands, results;
};

}  // namespace jb::testing
