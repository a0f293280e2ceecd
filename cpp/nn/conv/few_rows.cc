// A dense layer of a few rows, whose time is that of reading its packed weights. Each thread reads
// its share of them once and in order, which memory serves best.
#include "nn/conv/methods.h"
#include "nn/conv/patches.h"

namespace jb::nn {

bool HasFewRows(const Stage& stage) {
  const Conv& conv = stage.conv;
  const int64_t rows = conv.examples * conv.window.OutPixels();
  return conv.packed && !conv.IsInteger() && !conv.dense_input && conv.groups == 1 &&
         !stage.ragged && rows <= kFewRows && conv.inputs >= ActiveTuning().least_few_row_inputs &&
         conv.inputs <= kMostFewRowInputs &&
         std::all_of(conv.window.axes.begin(), conv.window.axes.end(), IsIdentity);
}

void ConvolveFewRows(Workers& workers, const Stage& stage) {
  const Conv& conv = stage.conv;
  const PackedEpilogue epilogue(stage.post_ops, conv);
  const int64_t pixels = conv.window.OutPixels(), blocks = Blocks(conv.outputs);
  const int64_t terms = CeilDiv(conv.inputs, conv.TermInputs()), line = Blocks(terms) * kLanes;
  const int64_t threads = ThreadsFor(workers, 4. * terms * blocks);
  const EvenCut cut = EvenCut::Into(blocks, TasksFor(threads, kProductTasksPerThread));
  float* rows = nullptr;
  ParallelFor(workers, {threads, cut.pieces()}, [&, rows](int64_t task) mutable {
    if (!rows) {
      rows = ThreadScratch().inputs.Room(conv.examples * pixels * line);
      for (int64_t n = 0; n < conv.examples; ++n) {
        const HeadRows tokens = {Advanced(stage.x, conv.InputAt(n, 0), conv.input_type),
                                 conv.input_type,
                                 pixels,
                                 conv.inputs,
                                 kLanes,
                                 pixels * kLanes};
        conv.kernels->PackRows(tokens, conv.paired, rows + n * pixels * line, line);
      }
    }
    for (int64_t block = cut[task].begin; block < cut[task].end; ++block) {
      alignas(kLineBytes) float sums[kFewRows * kLanes];
      const float* weights = Advanced(stage.kernel, block * terms * kLanes, conv.stored_type);
      Number type = conv.stored_type;
      if (conv.stored_in_pairs) {
        float* const wide = ThreadScratch().weights.Room(terms * kLanes);
        conv.kernels->WidenPairs(weights, terms * kLanes, wide);
        weights = wide, type = Number::kF32;
      }
      conv.microkernel->MultiplyFewRows(
          {rows, line, conv.examples * pixels, terms, weights, type, sums});
      for (int64_t n = 0; n < conv.examples; ++n) {
        const int64_t at = conv.OutputAt(n, block * kLanes);
        conv.kernels->ApplyEpilogue(epilogue.At(block, at, n), LanesOf(block, conv.outputs), pixels,
                                    sums + n * pixels * kLanes, Number::kF32,
                                    Advanced(stage.y, at, conv.output_type));
      }
    }
  });
}

}  // namespace jb::nn
