// The choice of kernels and microkernels, with each feature switched off in turn.
#include <string>

#include "testing.h"

namespace jb::testing {
namespace {

constexpr ProductTypes kF32Product = {Number::kF32, Number::kF32};

void ExpectRows(Features allowed) {
  AllowFeatures(allowed);
  const Features active = SupportedFeatures() & allowed;
  Expect(ActiveFeatures() == active, "the active features are ", ActiveFeatures());
  const bool has_avx2 = (active & kAvx2) && (active & kFma) && (active & kF16c);
  const std::string isa = !has_avx2 ? "baseline" : active & kAvx512 ? "avx512" : "avx2";
  Expect(ActiveKernels().isa == isa, "the features ", active, " should choose ", isa);
  const bool permutes_bytes =
      ActiveKernels().SupportedSwizzles(active).count > int(Swizzle::kBytes);
  Expect(permutes_bytes == (isa == "avx512" && (active & kAvx512Vbmi)), "the features ", active,
         " have the wrong swizzles");
  const Microkernel* const row = FindMicrokernel(kF32Product);
  Expect(row && row->name == "f32_" + isa, "the features ", active, " should choose f32_", isa);
  const bool has_dots = active & kArmDotProduct;
  const std::string bytes = FindMicrokernel({Number::kU8, Number::kS8})->name;
  Expect((bytes == "int8_arm_i8mm") == (has_dots && (active & kArmI8mm)) &&
             (bytes.find("arm") != bytes.npos) == has_dots,
         "the features ", active, " should not choose ", bytes);
  const bool has_pairs = (active & kArmBf16) || (isa == "avx512" && (active & kAvx512Bf16));
  Expect(has_pairs == bool(FindMicrokernel({Number::kBf16, Number::kBf16})), "the features ",
         active, " have the wrong row for bf16");
}

const bool kFeaturesAdded = AddSuite("features", [] {
  ExpectRows(~Features{0});
  for (const char* name : kFeatureNames) {
    ExpectRows(~ParseFeature(name));
    ExpectRows(ParseFeature(name));
  }
  // Rows differ in their code, and not only in their names.
  const Microkernel* before = nullptr;
  ForEachIsa([&] {
    const Microkernel* const row = FindMicrokernel(kF32Product);
    Expect(!before || before == row || before->Multiply != row->Multiply, row->name,
           " runs the row before it");
    before = row;
  });
  Expect(!FindMicrokernel({Number::kU8, Number::kF16}), "a row takes any types");
});

}  // namespace
}  // namespace jb::testing
