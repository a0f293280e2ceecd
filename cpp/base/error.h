// Refusals of bad input. Handlers turn them into XLA errors.
#pragma once

#include <sstream>
#include <stdexcept>

namespace jb {

struct InvalidInput : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

template <class... Words>
[[noreturn, gnu::cold, gnu::noinline]] void Refuse(const Words&... words) {
  std::ostringstream message;
  (message << ... << words);
  throw InvalidInput(message.str());
}

template <class... Words>
inline void Require(bool holds, const Words&... words) {
  if (!holds) Refuse(words...);
}

}  // namespace jb
