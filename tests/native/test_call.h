// Runs a custom call through its handler, as XLA would.
#pragma once

#include <iterator>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ffi/call.h"

namespace jb::testing {

struct TestCall final : Frame {
  // `target` is a name without its prefix, such as "conv_v2". It may leave out "_v1".
  std::optional<Failure> Run(const std::string& target, Workers& workers) {
    return Execute(Prepare(target), *this, workers);
  }

  // Turns the attributes that have the names of fields into a record at the end of `stages`.
  void EndStage(int64_t kind) {
    const char* const names[] = {"types",    "rank",    "channels",  "window",     "post_ops",
                                 "winograd", "packed",  "epsilon",   "centered",   "counts",
                                 "sources",  "weights", "dense",     "zero_point", "widened",
                                 "heads",    "orders",  "score_ops", "matrices",   "small_inputs"};
    std::vector<int64_t> record = {0, kind};
    for (size_t key = 0; key < std::size(names); ++key) {
      if (const auto scalar = scalars.extract(names[key])) arrays[names[key]] = {scalar.mapped()};
      const auto field = arrays.extract(names[key]);
      if (!field) continue;
      record.push_back(key);
      record.push_back(field.mapped().size());
      for (int64_t value : field.mapped()) record.push_back(value);
    }
    record[0] = record.size();
    for (int64_t value : record) arrays["stages"].push_back(value);
  }

  const CallTarget& Prepare(const std::string& target) {
    operand_count = operands.size();
    result_count = results.size();
    for (const CallTarget& known : CallTargets()) {
      const std::string name = "jax_blocked_" + target;
      if (known.FullName() != name && known.FullName() != name + "_v1") continue;
      scalars.emplace("version", known.version);
      attribute_count = scalars.size() + arrays.size();
      return known;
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

  std::map<std::string, int64_t> scalars;
  std::map<std::string, std::vector<int64_t>> arrays;
  std::vector<TypedBuffer> operands, results;
  std::vector<int32_t> sizes;  // Of each example, if the call is ragged.
};

}  // namespace jb::testing
