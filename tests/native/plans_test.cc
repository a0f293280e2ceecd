// The plans that compiled calls keep.
#include "nn/stage.h"
#include "test_call.h"
#include "testing.h"

namespace jb::testing {
namespace {

constexpr int64_t kImage[] = {1, 1, 2, nn::kLanes}, kVector[] = {nn::kLanes};

// Adds a bias to an image, in buffers of its own.
struct Addition {
  Addition(KeptPlan& plan, float value) : x(2 * nn::kLanes, value), bias(nn::kLanes, 2 * value) {
    const auto buffer = [](std::vector<float>& floats, Ints shape) {
      return TypedBuffer{{reinterpret_cast<char*>(floats.data()), shape, sizeof(float)}, kF32};
    };
    call.scalars = {{"rank", 1}};
    call.arrays = {{"channels", {nn::kLanes, nn::kLanes, 1}}, {"post_ops", {0, 0, 0}}};
    call.EndStage(nn::Stage::kIdentity);
    call.operands = {buffer(x, Ints(kImage, 4)), buffer(bias, Ints(kVector, 1))};
    call.results = {buffer(y, Ints(kImage, 4))};
    call.kept = &plan;
  }

  bool IsRight() {
    return !call.Run("stages_v3", CallingThread()) && y == std::vector(y.size(), 3 * x[0]);
  }
  // Only a kept plan can do without its record.
  bool IsRightUnplanned() { return call.arrays.clear(), IsRight(); }

  std::vector<float> x, bias, y = std::vector<float>(x.size());
  TestCall call;
};

const bool kPlansAdded = AddSuite("plans", [] {
  KeptPlan plan;
  Expect(!Addition(plan, 1).IsRightUnplanned(), "a call ran without a record or a plan");
  Expect(Addition(plan, 2).IsRight(), "the first run is wrong");
  Expect(Addition(plan, 3).IsRightUnplanned(), "the second run is wrong, or was planned again");

  SetTuning("thread_operations", 7);
  Expect(!Addition(plan, 4).IsRightUnplanned(), "a plan outlived its tuning");
  Expect(Addition(plan, 5).IsRight(), "the run after that is wrong");
  if (const Features before = ActiveFeatures()) {
    AllowFeatures(0);
    Expect(!Addition(plan, 6).IsRightUnplanned(), "a plan outlived its features");
    AllowFeatures(before);
  }

  ThreadPool pool(4);
  ParallelFor(pool, {4, 400}, [&](int64_t run) {
    Expect(Addition(plan, run).IsRight(), "runs that share a plan disturb one another");
  });
});

}  // namespace
}  // namespace jb::testing
