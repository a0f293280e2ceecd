#include "cpu/kernels.h"

#include "cpu/tuning.h"

#define JB_DECLARATION(result, name, ...) result name(__VA_ARGS__);
#define JB_ADDRESS(result, name, ...) name,
// Declares what cpp/CMakeLists.txt compiles into one namespace.
#define JB_INSTRUCTION_SET(isa, needs)                                \
  namespace isa {                                                     \
  JB_KERNELS(JB_DECLARATION)                                          \
  constexpr Kernels kKernels = {#isa, needs, JB_KERNELS(JB_ADDRESS)}; \
  void Pack(const nn::Packing&);                                      \
  void Multiply(const nn::PatchProduct&);                             \
  void MultiplyAdjacent(const nn::PixelProduct&);                     \
  void MultiplyPairs(const nn::PatchProduct&);                        \
  void MultiplyAdjacentPairs(const nn::PixelProduct&);                \
  void MultiplyPairSheets(const nn::SheetProduct&);                   \
  void MultiplyQuadBytes(const nn::SheetProduct&);                    \
  void ConvolveQuadBytes(const nn::SheetProduct&);                    \
  void MultiplyPairedBytes(const nn::SheetProduct&);                  \
  void ConvolvePairedBytes(const nn::SheetProduct&);                  \
  void MultiplyInt16Sheets(const nn::SheetProduct&);                  \
  void MultiplyDotInt16Sheets(const nn::SheetProduct&);               \
  void MultiplyRows(const nn::RowProduct&);                           \
  void MultiplyPairRows(const nn::RowProduct&);                       \
  void MultiplyFewRows(const nn::FewRows&);                           \
  void MultiplyFewPairRows(const nn::FewRows&);                       \
  void MultiplyOuter(const nn::OuterProduct&);                        \
  void MultiplyPoints(const nn::PointProduct&);                       \
  void CorrelatePoints(const nn::PointProduct&);                      \
  }
#define JB_PRODUCTS_OF(isa)                                                                 \
  isa::Pack, isa::Multiply, isa::MultiplyAdjacent, isa::MultiplyOuter, isa::MultiplyPoints, \
      isa::CorrelatePoints, isa::MultiplyFewRows, isa::MultiplyRows
#define JB_PAIRS_OF(isa)                                                                    \
  {}, isa::MultiplyPairs, isa::MultiplyAdjacentPairs, {}, {}, {}, isa::MultiplyFewPairRows, \
      isa::MultiplyPairRows, isa::MultiplyPairSheets
#define JB_QUADS_OF(isa)                                                          \
  {}, {}, {}, {}, {}, {}, {}, {}, isa::MultiplyQuadBytes, isa::ConvolveQuadBytes, \
      isa::MultiplyDotInt16Sheets
#define JB_DOTS_BY(multiply) \
  {}, {}, {}, {}, {}, {}, {}, {}, baseline::multiply, baseline::ConvolveQuadBytes, {}, false, true
#define JB_BYTES_OF(isa)                                                              \
  {}, {}, {}, {}, {}, {}, {}, {}, isa::MultiplyPairedBytes, isa::ConvolvePairedBytes, \
      isa::MultiplyInt16Sheets, true

namespace jb {

JB_INSTRUCTION_SET(baseline, 0)
#if defined(__x86_64__)
JB_INSTRUCTION_SET(avx2, kAvx2 | kFma | kF16c)
JB_INSTRUCTION_SET(avx512, kAvx2 | kFma | kF16c | kAvx512)
#elif defined(__aarch64__)
// NEON is its baseline, in which this has its instruction written out.
namespace baseline {
void MultiplyOctetBytes(const nn::SheetProduct&);
}  // namespace baseline
#endif

namespace {

// In both tables, the fastest come first.
constexpr const Kernels* kAllKernels[] = {
#if defined(__x86_64__)
    &avx512::kKernels, &avx2::kKernels,
#endif
    &baseline::kKernels};

constexpr ProductTypes kAllF32 = {Number::kF32, Number::kF32},
                       kAllBf16 = {Number::kBf16, Number::kBf16},
                       kBytes = {Number::kU8, Number::kS8};

// Name, types, features, vector lanes, tile pixels, channels and squares, packed block,
// rounding, functions.
constexpr Microkernel kMicrokernels[] = {
#if defined(__x86_64__)
    {"f32_avx512", kAllF32, avx512::kKernels.needs, 16, 24, 64, 6, 16, false,
     JB_PRODUCTS_OF(avx512)},
    {"f32_avx2", kAllF32, avx2::kKernels.needs, 8, 24, 64, 6, 16, true, JB_PRODUCTS_OF(avx2)},
    {"bf16_avx512", kAllBf16, avx512::kKernels.needs | kAvx512Bf16, 16, 24, 64, 6, 16, true,
     JB_PAIRS_OF(avx512)},
    {"int8_avx512_vnni", kBytes, avx512::kKernels.needs | kAvx512Vnni, 16, 24, 48, 0, 16, false,
     JB_QUADS_OF(avx512)},
    {"int8_avx512", kBytes, avx512::kKernels.needs, 16, 24, 48, 0, 16, false, JB_BYTES_OF(avx512)},
    {"int8_avx_vnni", kBytes, avx2::kKernels.needs | kAvxVnni, 8, 24, 16, 0, 16, false,
     JB_QUADS_OF(avx2)},
    {"int8_avx2", kBytes, avx2::kKernels.needs, 8, 24, 16, 0, 16, false, JB_BYTES_OF(avx2)},
#elif defined(__aarch64__)
    {"bf16_arm_bf16", kAllBf16, kArmBf16, 4, 24, 64, 6, 16, false, JB_PAIRS_OF(baseline)},
    {"int8_arm_i8mm", kBytes, kArmDotProduct | kArmI8mm, 4, 24, 16, 0, 16, false,
     JB_DOTS_BY(MultiplyOctetBytes)},
    {"int8_arm_dot_product", kBytes, kArmDotProduct, 4, 24, 16, 0, 16, false,
     JB_DOTS_BY(MultiplyQuadBytes)},
#endif
    {"f32_baseline", kAllF32, 0, 4, 24, 64, 6, 16, false, JB_PRODUCTS_OF(baseline)},
    {"int8_baseline", kBytes, 0, 4, 24, 16, 0, 16, false, JB_BYTES_OF(baseline)},
};

constexpr bool RowsSuitPlanners() {
  for (const Microkernel& row : kMicrokernels) {
    // Planners address packed weights only in blocks of 16.
    if (row.packed_block != 16 || row.tile_channels % row.packed_block != 0 ||
        row.tile_channels > kMostTileChannels || row.tile_pixels > kMostChunkPixels ||
        row.tile_squares > kMostSquares)
      return false;
  }
  return true;
}
static_assert(RowsSuitPlanners());

}  // namespace

const Kernels& ActiveKernels() {
  const Features missing = ~ActiveFeatures();
  const Kernels* const* kernels = kAllKernels;
  while ((*kernels)->needs & missing) ++kernels;
  return **kernels;
}

std::vector<Microkernel> AllMicrokernels() {
  return {std::begin(kMicrokernels), std::end(kMicrokernels)};
}

const Microkernel* FindMicrokernel(ProductTypes types) {
  const Features missing = ~ActiveFeatures();
  for (const Microkernel& row : kMicrokernels) {
    if (row.types.source == types.source && row.types.weights == types.weights &&
        !(row.needs & missing))
      return &row;
  }
  return nullptr;
}

}  // namespace jb
