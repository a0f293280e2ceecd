// Runs one suite. `list` names them all, and `isas` says which instruction sets they run on.
#include <cstdio>
#include <cstring>

#include "cpu/isa.h"
#include "suites.h"

namespace {

struct Suite {
  const char* name;
  void (*run)();
  Suite* next;
};
Suite *suites = nullptr, **last_next = &suites;

void PrintIsas(const char* title, bool supported) {
  std::printf("%s:", title);
  int count = 0;
  for (jb::Isa isa : jb::kCompiledIsas) {
    if ((isa <= jb::SupportedIsa()) == supported) count += std::printf(" %s", jb::IsaName(isa));
  }
  std::puts(count ? "" : " none");
}

}  // namespace

bool jb::testing::AddSuite(const char* name, void (*run)()) {
  *last_next = new Suite{name, run, nullptr};
  last_next = &(*last_next)->next;
  return true;
}

int main(int count, char** arguments) {
  const auto asks = [&](const char* name) {
    return count == 2 && !std::strcmp(arguments[1], name);
  };
  for (const Suite* suite = suites; suite; suite = suite->next) {
    if (asks("list")) std::puts(suite->name);
    if (!asks(suite->name)) continue;
    suite->run();
    std::printf("%s passed\n", suite->name);
    return 0;
  }
  if (asks("isas")) {
    PrintIsas("instruction sets that ran", true);
    PrintIsas("instruction sets that this CPU lacks", false);
  }
  return asks("list") || asks("isas") ? 0 : 2;
}
