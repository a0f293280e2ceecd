// The shape of a convolution. Kernels are (taps..., inputs of a group, outputs).
#pragma once

#include "cpu/kernels.h"
#include "cpu/tuning.h"
#include "nn/window.h"

namespace jb::nn {

// Where a kernel holds the weight that a tap has for an input and an output of a group.
struct KernelStrides {
  int64_t At(int64_t tap_index, int64_t group_index, int64_t input_index,
             int64_t output_index) const {
    if (block) {
      const uint64_t channel = group_index * group + output_index;
      return first + tap_index * tap + input_index * input + channel / kLanes * block +
             channel % kLanes;
    }
    if (input_block)
      return input_index / kLanes * input_block + input_index % kLanes + output_index * output;
    return first + tap_index * tap + group_index * group + input_index * input +
           output_index * output;
  }

  int64_t first, tap, group, input, output;
  int64_t block = 0;        // Between the blocks of outputs, if it has those.
  int64_t input_block = 0;  // The same for inputs.
};

// Sizes and offsets count elements.
struct Conv {
  int64_t GroupInputs() const { return inputs / groups; }
  int64_t GroupOutputs() const { return outputs / groups; }
  int64_t KernelSize() const {
    return window.Taps() * CeilDiv(GroupInputs(), TermInputs()) *
           (packed ? Blocks(outputs) * kLanes : outputs);
  }
  // How many the microkernel takes at once. Their weights count as one float.
  int64_t TermInputs() const { return IsInteger() ? 4 : paired ? 2 : 1; }
  // The multiplications of blocks that the definition takes, with the fuller side in the blocks.
  double DirectOperations() const {
    return 1. * examples * window.OutPixels() * window.Taps() *
           Min(GroupInputs() * Blocks(outputs), Blocks(GroupInputs()) * outputs);
  }
  bool IsDepthwise() const {
    return !dense_input && !dense_output && groups == inputs && groups == outputs;
  }
  bool SuitsStencil() const;
  bool SuitsPointwise() const;
  // Whether a pointwise stage, and a product of patches, widen a narrow input a chunk at a time.
  bool WidensChunks() const;
  bool WidensPatches(int64_t chunk_pixels = kLeastChunkPixels,
                     int64_t span_segments = kMostSpanSegments) const;
  // A few outputs are packed in another way, which puts the inputs in the vectors.
  bool GainsByPacking() const {
    return (IsDepthwise() && groups > 1) || dense_input || GroupOutputs() >= kLanes / 2;
  }
  // Other products would meet a neighbour's input in a pair. Small groups may run as a stencil,
  // which run-time sizes can decide.
  bool MayPair() const {
    const bool may_mix =
        groups > 1 && GroupOutputs() <= kMixedOutputs && GroupInputs() <= kMixedInputs;
    return (PairsFitPatches() || (PairsFitSheets() && (groups == 1 || GroupInputs() % 2 == 0))) &&
           !may_mix && !dense_output && !IsDepthwise();
  }
  bool PairsFitPatches() const {
    return GroupInputs() % 2 == 0 && !dense_input && window.AllOnes(&WindowAxis::spread);
  }
  // Sheets sum in f32 alone, and 0 * inf would spread to the other groups of a block.
  bool PairsFitSheets() const {
    return 1. * window.Taps() * inputs <= kMostSheetInputs && (!dense_input || inputs < kLanes) &&
           (groups == 1 || GroupOutputs() % kLanes == 0);
  }
  // As in a program that was exported on another CPU.
  bool LacksPairs() const { return paired && microkernel->types.source != Number::kBf16; }
  bool SuitsSheets() const;
  bool IsInteger() const { return jb::IsInteger(kernel_type); }
  bool IsWidened() const { return stored_type != Number::kF32; }
  // Whether each term of an integer kernel is four taps, and not four inputs.
  bool IsByteStencil() const {
    return IsInteger() && IsDepthwise() && groups > 1 && window.AllOnes(&WindowAxis::spread);
  }
  // Otherwise a block of outputs has those that hold the inputs of its groups.
  Range SheetTermsOf(int64_t block) const {
    const int64_t first = block * kLanes, last = Min(first + kLanes, outputs) - 1;
    return {first / GroupOutputs() * GroupInputs() / TermInputs(),
            CeilDiv((last / GroupOutputs() + 1) * GroupInputs(), TermInputs())};
  }
  // The most that a block has, at each tap.
  int64_t SheetTerms() const;
  // The convolution that takes the gradient of this one's output to that of its input.
  Conv Adjoint() const;

  KernelStrides Strides() const;
  int64_t OutputPixelSize() const { return dense_output ? outputs : kLanes; }
  // Between an image's blocks, and its examples.
  int64_t InputPlaneSize() const {
    return kept_input_plane ? kept_input_plane : window.In().StoredPixels() * kLanes;
  }
  int64_t OutputPlaneSize() const {
    if (dense_output) return kLanes;
    return kept_output_plane ? kept_output_plane : window.Out().StoredPixels() * kLanes;
  }
  int64_t InputExampleSize() const {
    if (kept_input_plane || input_example) return input_example;
    return window.In().StoredPixels() * (dense_input ? inputs : Blocks(inputs) * kLanes);
  }
  int64_t OutputExampleSize() const {
    if (kept_output_plane || output_example) return output_example;
    return window.Out().StoredPixels() * (dense_output ? outputs : Blocks(outputs) * kLanes);
  }
  // Where a channel has its first pixel.
  int64_t InputAt(int64_t example, int64_t channel) const {
    return example * InputExampleSize() + channel / kLanes * InputPlaneSize() + channel % kLanes;
  }
  int64_t OutputAt(int64_t example, int64_t channel) const {
    return example * OutputExampleSize() + channel / kLanes * OutputPlaneSize() + channel % kLanes;
  }
  // Whether test(offset, pixels) holds for the runs of one block in every example.
  template <class Test>
  bool AllOutputRuns(int64_t block, int64_t most, const Test& test) const {
    for (int64_t example = 0; example < examples; ++example) {
      const int64_t plane = OutputAt(example, block * kLanes);
      const auto holds = [&](int64_t at, int64_t count) {
        return test(plane + at * kLanes, count);
      };
      if (!window.Out().AllRuns({0, window.OutPixels()}, most, holds)) return false;
    }
    return true;
  }

  Window window;
  int64_t examples, inputs, outputs, groups;
  // These are stored as (examples, pixels..., channels), as a photo is. A dense output takes no
  // post-ops.
  bool dense_input = false, dense_output = false;
  // The kernel is stored for the convolution that this is the adjoint of. If it is packed, just
  // the order of its taps is.
  bool is_adjoint = false;
  // It is stored as the microkernel reads it: (blocks of outputs, taps..., inputs of a group, 16).
  bool packed = false;
  // The same in bf16, with the weights of two inputs together.
  bool paired = false;
  // It is packed for the dense layer that this is the adjoint of.
  bool packed_forward = false;
  // The identity takes and gives any float, and so do convolutions and their gradients, which widen
  // what a method cannot take. Products of integers, and the identity, give integers too.
  Number input_type = Number::kF32, output_type = Number::kF32;
  Number kernel_type = Number::kF32;  // Unless it is paired.
  bool small_inputs = false;          // The caller promises integers from 0 to 127.
  // Of a dense layer's packed kernel, which is widened to f32 a span at a time.
  Number stored_type = Number::kF32;
  bool stored_in_pairs = false;
  // Winograd's algorithm is allowed.
  bool may_transform = false;
  // Unless 0, only a few rows of one example are kept of that image, with this between their
  // blocks.
  int64_t kept_input_plane = 0, kept_output_plane = 0;
  // Unless 0, the examples lie so far apart. Only for a convolution in f32.
  int64_t input_example = 0, output_example = 0;
  // The inputs have yet to be shuffled in so many groups. Only for a pointwise stage.
  int64_t shuffled_groups = 1;
  const Kernels* kernels = &ActiveKernels();
  const Microkernel* microkernel = nullptr;
};

}  // namespace jb::nn
