// A forward stage once it is planned.
#pragma once

#include <memory>

#include "base/even_cut.h"
#include "cpu/workload.h"
#include "nn/stage.h"

namespace jb::nn {

// The stage must outlive it.
class Writer {
 public:
  explicit Writer(const Stage& stage) : stage_(stage), epilogue_(stage.post_ops, stage.conv) {}
  virtual ~Writer() = default;

  // For one example of a chain. Several threads may call it at once.
  virtual void WriteRows(int64_t example, Range rows, const float* x, float* y) const = 0;

 protected:
  // Takes consecutive pixels of a block through all post-ops, to `at` in the result.
  void Finish(int64_t block, int64_t pixels, const float* values, Number type, float* y, int64_t at,
              int64_t example = 0) const {
    const Conv& conv = stage_.conv;
    conv.kernels->ApplyEpilogue(epilogue_.At(block, at, example), LanesOf(block, conv.outputs),
                                pixels, values, type, Advanced(y, at, conv.output_type));
  }

  const Stage& stage_;
  const PackedEpilogue epilogue_;
};

// One that can also run alone.
class ImageWriter : public Writer {
 public:
  using Writer::Writer;
  virtual void WriteAll(Workers& workers) const = 0;
};

// The channels start at a block, and end at one or with the last.
std::unique_ptr<ImageWriter> ProductWriter(const Stage& stage, Range channels);
std::unique_ptr<ImageWriter> PointwiseWriter(const Stage& stage);
std::unique_ptr<ImageWriter> StencilWriter(const Stage& stage);
std::unique_ptr<Writer> SheetRowsWriter(const Stage& stage);
std::unique_ptr<Writer> BytePoolWriter(const Stage& stage);

}  // namespace jb::nn
