// Each line of corpus.txt is a call, " => ", and either "ok" or words that its refusal must have.
// The lines also seed the fuzzer, and an input that it finds a fault with is added there.
#include <atomic>
#include <fstream>

#include "encoded_call.h"

namespace {

// One allocation fails when this reaches 0.
std::atomic<int64_t> allocations_left{-1};

void CountAllocation() {
  if (allocations_left.fetch_sub(1) == 0) throw std::bad_alloc();
}

}  // namespace

// The linker sends operator new here. The sanitizers define it, so it cannot be replaced.
extern "C" {
void* __real__Znwm(size_t);
void* __real__Znam(size_t);
void* __real__ZnwmSt11align_val_t(size_t, size_t);
void* __wrap__Znwm(size_t bytes) { return CountAllocation(), __real__Znwm(bytes); }
void* __wrap__Znam(size_t bytes) { return CountAllocation(), __real__Znam(bytes); }
void* __wrap__ZnwmSt11align_val_t(size_t bytes, size_t alignment) {
  return CountAllocation(), __real__ZnwmSt11align_val_t(bytes, alignment);
}
}

namespace jb::testing {
namespace {

std::string Outcome(const std::string& line) {
  try {
    const auto failure = EncodedCall(line).Run(CallingThread());
    return failure ? failure->message : "ok";
  } catch (const InvalidInput& error) {
    return std::string("unusable line: ") + error.what();
  }
}

// Fails each allocation in turn, and later ones ever more sparsely, since a plan makes thousands.
// New threads have to allocate their scratch inside a task.
void ExpectErrorsWithoutMemory(const std::string& line) {
  const EncodedCall call(line);
  for (int64_t allowed = 0, left = -1; left < 0; allowed += 1 + allowed / 32) {
    ThreadPool workers(2);
    std::optional<Failure> failure;
    std::thread([&] {
      allocations_left = allowed;
      failure = call.Run(workers);
      left = allocations_left.exchange(-1);
    }).join();
    Expect(!failure || (failure->out_of_memory && left < 0), line,
           "\nwithout memory gave: ", failure ? failure->message : "");
  }
}

const bool kCorpusAdded = AddSuite("corpus", [] {
  std::ifstream corpus(CORPUS);
  Expect(corpus.good(), "cannot read ", CORPUS);
  std::vector<std::string> valid;
  for (std::string line; std::getline(corpus, line);) {
    const size_t arrow = line.find(" => ");
    const std::string call = line.substr(0, arrow), expected = line.substr(arrow + 4);
    if (expected == "ok") valid.push_back(call);
    ForEachIsa([&] {
      const std::string outcome = Outcome(call);
      Expect(expected == "ok" ? outcome == "ok" : outcome.find(expected) != std::string::npos, line,
             "\ngave: ", outcome);
    });
  }
  for (const char* name : {"threaded_bytes", "task_bytes", "thread_operations"}) SetTuning(name, 1);
  for (const std::string& call : valid) ExpectErrorsWithoutMemory(call);
});

}  // namespace
}  // namespace jb::testing
