// Any convolution, as a product: y[pixel][channel] = sum of patch[pixel][i] * kernel[i][channel].
#include "nn/conv/methods.h"
#include "nn/conv/patches.h"

namespace jb::nn {
namespace {

// The segments of an average phase.
int64_t SegmentsOf(const Conv& conv, int64_t phases) {
  const int64_t taps = CeilDiv(conv.window.Taps(), phases);
  return conv.dense_input ? Blocks(taps * conv.inputs) : taps * Blocks(conv.GroupInputs());
}

// Compares the vector operations that one pixel of one group takes.
bool SuitsDots(const Conv& conv, int64_t phases) {
  if (conv.dense_input || conv.packed || conv.GroupOutputs() >= kLanes) return false;
  const int64_t vector = conv.microkernel->vector_lanes, outputs = conv.GroupOutputs();
  const int64_t dots = SegmentsOf(conv, phases) * kLanes / vector * outputs +
                       CeilDiv(outputs, kDotLanes) * kDotSumOperations;
  return dots < CeilDiv(conv.window.Taps(), phases) * conv.GroupInputs() * CeilDiv(outputs, vector);
}

class PatchWriter final : public ImageWriter {
 public:
  PatchWriter(const Stage& stage, Range channels) : ImageWriter(stage), channels_(channels) {
    const int64_t segments =
        EvenCut::AtMost(SegmentsOf(conv_, window_.Phases()), tuning_.span_segments)[0].size();
    // Neighbouring taps read the same lines.
    const int64_t depth = Max(segments * kLanes / Min(conv_.window[kWidth].taps, 3), 1);
    chunk_pixels_ = std::clamp(tuning_.chunk_floats / depth, kLeastChunkPixels, kMostChunkPixels);
  }

  void WriteAll(Workers& workers) const override {
    const ProductTasks tasks(workers, conv_, window_.Phases(), channels_);
    ParallelFor(workers, tasks.workload(), [&, held = Held()](int64_t task) mutable {
      const Patches patches(conv_, window_, task % tasks.phases, stage_.x);
      Write(patches, tasks.ChannelsOf(task), tasks.PixelsOf(task, patches.Pixels()), stage_.y,
            held);
    });
  }

  void WriteRows(int64_t example, Range rows, const float* x, float* y) const override {
    const int64_t first = example * conv_.window.OutPixels(),
                  width = stage_.conv.window[kWidth].out;
    Held held;
    Write(Patches(conv_, window_, 0, x), channels_,
          {first + rows.begin * width, first + rows.end * width}, y, held);
  }

 private:
  // What a thread's scratch holds.
  struct Held {
    const float* first_packed = nullptr;
    int64_t first_pixel = -1;
  };

  // Where sums go. In the scratch, the pixels from `first_pixel` on adjoin.
  struct Target {
    float* data;
    int64_t plane, first_pixel;
    bool is_scratch = false;
  };

  void Write(const Patches& patches, Range channels, Range pixels, float* y, Held& held) const {
    if (pixels.size() == 0) return;
    held.first_pixel = -1;
    const int64_t tile = conv_.microkernel->tile_pixels, outputs = conv_.GroupOutputs();
    const EvenCut chunks = pixels.size() <= Min(chunk_pixels_ + tile, kMostChunkPixels)
                               ? EvenCut::Into(pixels, 1)
                               : EvenCut::AtMost(pixels, chunk_pixels_, tile);
    const auto write = [&](const EvenCut& some, const Target& target) {
      ForEachPart(channels, outputs, [&](int64_t group, Range part) {
        const Range own = {group * outputs + part.begin, group * outputs + part.end};
        WriteGroup(patches, group, own, some, target, held);
      });
    };
    if (conv_.output_type == Number::kF32 || rounds_)
      return write(chunks, {y, conv_.OutputPlaneSize(), 0});
    // Sums wait in the scratch until they are complete, which with one span is after each chunk.
    const bool at_once = conv_.groups == 1 && patches.SegmentCount(0) <= tuning_.span_segments;
    const int64_t first = channels.begin / kLanes;
    for (const Range some : at_once ? chunks : EvenCut::Into(pixels, 1)) {
      const int64_t plane = (some.size() | 1) * kLanes;
      float* const sums = ThreadScratch().wide.Room((Blocks(channels.end) - first) * plane);
      write(at_once ? EvenCut::Into(some, 1) : chunks,
            {Advanced(sums, -first * plane, Number::kF32), plane, some.begin, true});
      Round({first, Blocks(channels.end)}, some, sums, plane, y);
    }
  }

  void Round(Range blocks, Range pixels, const float* sums, int64_t plane, float* y) const {
    const Area area = conv_.window.Out();
    for (int64_t block = blocks.begin; block < blocks.end; ++block, sums += plane) {
      const float* from = sums;
      ForEachPart(pixels, area.Pixels(), [&](int64_t example, Range part) {
        area.AllRuns(part, INT64_MAX, [&](int64_t at, int64_t count) {
          Finish(block, count, from, Number::kF32, y,
                 conv_.OutputAt(example, block * kLanes) + at * kLanes);
          return from += count * kLanes, true;
        });
      });
    }
  }

  void WriteGroup(const Patches& patches, int64_t group, Range channels, const EvenCut& chunks,
                  const Target& target, Held& held) const {
    Scratch& scratch = ThreadScratch();
    Chunk& chunk = scratch.chunk;
    // A single chunk serves all spans and groups.
    const auto locate = [&](Range pixels) {
      if (std::exchange(held.first_pixel, pixels.begin) == pixels.begin) return;
      patches.FindChunk(pixels, chunk);
      patches.LocatePixels(chunk);
      for (int64_t i = 0; target.is_scratch && i < chunk.pixels; ++i)
        chunk.targets[i] = (pixels.begin - target.first_pixel + i) * kLanes;
    };
    const int64_t block = channels.begin / kLanes, plane = target.plane;
    const Epilogue epilogue = epilogue_.At(block, block * plane);
    Terms terms[kMostSpanSegments];
    PatchProduct product{};
    product.terms = terms;
    product.target =
        Advanced(target.data, block * plane, target.is_scratch ? Number::kF32 : conv_.output_type);
    product.targets = chunk.targets;
    product.target_step = patches.TargetStep();
    product.target_plane = plane;
    product.lanes = {channels.begin - block * kLanes, channels.end - block * kLanes};
    product.dots = dots_;
    product.dense = conv_.dense_output;
    // What a chain keeps is in the cache already.
    product.lead_bytes = conv_.kept_input_plane ? 0 : patches.LeadBytes();

    Totals totals;
    const auto for_each_sum = [&](const auto& visit) {
      for (const Range pixels : chunks) {
        locate(pixels);
        for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
          float* const sums =
              product.target + (channel / kLanes - block) * plane + channel % kLanes;
          for (int64_t i = 0; i < chunk.pixels; ++i) visit(sums[chunk.targets[i]]);
        }
      }
    };
    // A phase without taps has one empty span.
    const EvenCut spans = EvenCut::AtMost(patches.SegmentCount(group), tuning_.span_segments);
    for (int64_t span = 0; span < Max(spans.pieces(), 1); ++span) {
      const bool last = span + 1 >= spans.pieces();
      if (last) {
        totals.Restore(for_each_sum);
      } else if (span > 0 && span % tuning_.float_sum_partials == 0) {
        totals.Drain(for_each_sum);
      }
      product.terms_count = spans[span].size();
      product.accumulates = span > 0;
      product.pads = last && !product.dense && channels.end == conv_.outputs;
      product.epilogue = last && !product.dense && !target.is_scratch ? &epilogue : nullptr;
      patches.FindSegments(group, spans[span], scratch.segments);
      if (!conv_.packed || product.terms_count == 0) {
        Pack(scratch, product, channels.begin - group * conv_.GroupOutputs(), held);
      } else if (conv_.IsWidened()) {
        Widen(scratch, product, block, held);
      } else {
        product.weights_plane = conv_.Strides().block;
        product.weights = stage_.kernel + block * product.weights_plane;
        Segment next;
        const int64_t index = last ? 0 : spans[span].end;
        patches.FindSegments(group, {index, index + 1}, &next);
        product.next_weights = next.weights - scratch.segments->weights +
                               (last ? Blocks(product.lanes.end) * product.weights_plane : 0);
      }
      for (const Range pixels : chunks) {
        locate(pixels);
        patches.Widen(chunk, scratch.segments, product.terms_count);
        patches.Locate(chunk, scratch.segments, product.terms_count, terms);
        product.pixels = chunk.pixels;
        conv_.microkernel->Multiply(product);
      }
    }
  }

  void Pack(Scratch& scratch, PatchProduct& product, int64_t first_output, Held& held) const {
    product.weights = scratch.matrix;
    product.weights_plane = 0;
    WeightRows rows[kMostSpanSegments];
    for (int64_t i = 0; i < product.terms_count; ++i) {
      rows[i] = {scratch.segments[i].weights, scratch.segments[i].lane, scratch.segments[i].count};
      product.weights_plane += rows[i].count * kLanes;
    }
    if (product.terms_count == 0) return;
    const KernelStrides strides = conv_.Strides();
    const float* const weights = stage_.kernel + first_output * strides.output;
    const float* const first = weights + rows[0].offset;
    if (std::exchange(held.first_packed, first) == first) return;
    conv_.microkernel->Pack({rows, product.terms_count, weights, strides.input, strides.output,
                             product.lanes, dots_, scratch.matrix});
  }

  void Widen(Scratch& scratch, PatchProduct& product, int64_t block, Held& held) const {
    const Segment& last = scratch.segments[product.terms_count - 1];
    const int64_t start = scratch.segments->weights, plane = conv_.Strides().block;
    product.weights_plane = last.weights + last.count * kLanes - start;
    product.weights = Advanced(scratch.matrix + 0, -start, Number::kF32);
    const float* const first = Advanced(stage_.kernel, block * plane + start, conv_.stored_type);
    if (std::exchange(held.first_packed, first) == first) return;
    for (int64_t i = 0; i < Blocks(product.lanes.end); ++i) {
      const float* const from = Advanced(first, i * plane, conv_.stored_type);
      float* const to = scratch.matrix + i * product.weights_plane;
      conv_.stored_in_pairs
          ? conv_.kernels->WidenPairs(from, product.weights_plane, to)
          : conv_.kernels->WidenWeights(from, conv_.stored_type, product.weights_plane, to);
    }
  }

  static Conv WithRowsJoined(Conv conv) { return conv.window = WithLongRows(conv.window), conv; }

  const Tuning& tuning_ = ActiveTuning();
  const Conv conv_ = WithRowsJoined(stage_.conv);
  const PhasedWindow window_{conv_.window};
  const bool dots_ = SuitsDots(conv_, window_.Phases());
  const bool rounds_ = RoundsPatches(conv_) && !epilogue_.HasRest();
  const Range channels_;
  int64_t chunk_pixels_;
};

}  // namespace

bool RoundsPatches(const Conv& conv) {
  if (!conv.microkernel->rounds_to_bf16 || conv.output_type != Number::kBf16 || conv.paired)
    return false;
  const PhasedWindow window(conv.window);
  for (int64_t phase = 0; phase < window.Phases(); ++phase) {
    const Patches patches(conv, window, phase, nullptr);
    for (int64_t group = 0; group < conv.groups; ++group) {
      if (patches.SegmentCount(group) > ActiveTuning().span_segments) return false;
    }
  }
  return !SuitsDots(conv, window.Phases());
}

ProductTasks::ProductTasks(const Workers& workers, const Conv& conv, int64_t phases, Range outputs)
    : phases(phases), tile(conv.microkernel->tile_pixels) {
  const Tuning& tuning = ActiveTuning();
  const int64_t pixels = CeilDiv(conv.examples * conv.window.OutPixels(), phases);
  const int64_t segments = SegmentsOf(conv, phases), panel = conv.microkernel->tile_channels;
  threads =
      ThreadsFor(workers, 1. * pixels * phases * Blocks(outputs.size()) * segments * kLanes / 2);
  const bool mostly_weights = pixels < outputs.size();

  // Only the plainest case has a span of known size.
  const bool alike = phases == 1 && conv.groups == 1 && !conv.dense_input;
  const EvenCut spans = EvenCut::AtMost(segments, tuning.span_segments);
  const int64_t longest = alike ? spans[0].size() : tuning.span_segments;
  channels = EvenCut::AtMost(outputs, kMatrixFloats / kLanes / longest, panel);
  if (mostly_weights && threads > 1) {
    // Whole tiles come out even only if there are many.
    const bool few = outputs.size() < threads * kWeightTasksPerThread * 4 * panel;
    const int64_t round = CeilDiv(threads * (few ? 1 : kWeightTasksPerThread), phases);
    channels =
        EvenCut::Into(outputs, CeilDiv(channels.pieces(), round) * round, few ? kLanes : panel);
  }

  // Where tasks cannot share packed weights, there are no more than caches and threads need.
  const bool repacks = phases > 1 || conv.groups > 1 || spans.pieces() > 1;
  const int64_t for_cache = CeilDiv(pixels, CeilDiv(tuning.task_pixels, 1 + repacks));
  const int64_t tasks = threads * (repacks || mostly_weights ? 1 : kProductTasksPerThread);
  const int64_t for_threads = CeilDiv(tasks, channels.pieces() * (mostly_weights ? phases : 1));
  shares = Min(Max(for_cache, for_threads), CeilDiv(pixels, tile));
  // A few long tasks must come out even.
  if (channels.pieces() % threads != 0 && shares > threads)
    shares = CeilDiv(shares, threads) * threads;
}

std::unique_ptr<ImageWriter> ProductWriter(const Stage& stage, Range channels) {
  return std::make_unique<PatchWriter>(stage, channels);
}

}  // namespace jb::nn
