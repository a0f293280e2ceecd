#include "ffi/targets.h"

#include <exception>
#include <new>

namespace jb {

std::optional<Failure> Execute(const CallTarget& target, const Frame& frame, Workers& workers) {
  const auto describe = [&](const char* problem) {
    return std::string("jax_blocked ") + target.operation + ": " + problem;
  };
  try {
    Call call(frame, target.Version(), workers);
    target.handler(call);
    return std::nullopt;
  } catch (const std::bad_alloc&) {
    return Failure{true, describe("out of memory")};
  } catch (const std::exception& error) {
    return Failure{false, describe(error.what())};
  }
}

}  // namespace jb
