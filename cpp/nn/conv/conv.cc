// Chooses the method for each convolution.
#include <cmath>

#include "nn/conv/methods.h"
#include "nn/widened.h"

namespace jb::nn {

KernelStrides Conv::Strides() const {
  const int64_t tap = GroupInputs() * outputs, row = kLanes / TermInputs(),
                rows = GroupInputs() * row;
  if (packed) {
    return {is_adjoint ? (window.Taps() - 1) * rows : 0,
            is_adjoint ? -rows : rows,
            GroupOutputs(),
            row,
            1,
            window.Taps() * rows};
  }
  if (packed_forward) return {0, 0, 0, 1, kLanes, 0, outputs * kLanes};
  if (is_adjoint) return {(window.Taps() - 1) * tap, -tap, GroupInputs(), 1, inputs};
  return {0, tap, GroupOutputs(), outputs, 1};
}

int64_t Conv::SheetTerms() const {
  if (IsByteStencil()) return CeilDiv(window.Taps(), 4);
  int64_t most = 0;
  for (int64_t block = 0; block < (groups > 1 ? Blocks(outputs) : 1); ++block)
    most = Max(most, SheetTermsOf(block).size());
  return most;
}

Conv Conv::Adjoint() const {
  Conv adjoint = *this;
  // It connects the same positions from outputs to inputs, with its taps in reverse.
  for (WindowAxis& axis : adjoint.window.axes) {
    std::swap(axis.in, axis.out);
    std::swap(axis.in_gap, axis.out_gap);
    std::swap(axis.stride, axis.spread);
    axis.pad = (axis.taps - 1) * axis.dilation - axis.pad;
  }
  std::swap(adjoint.inputs, adjoint.outputs);
  std::swap(adjoint.dense_input, adjoint.dense_output);
  adjoint.is_adjoint = !is_adjoint;
  return adjoint;
}

// A product's vectors hold the outputs of one group, and a stencil's those of any.
bool Conv::SuitsStencil() const {
  // Fewer outputs than inputs would read each copy too seldom to pay for it.
  const bool shrinks = window.InPixels() > 2 * window.OutPixels();
  return IsDepthwise() || (groups > 1 && GroupOutputs() <= kMixedOutputs / (1 + shrinks) &&
                           GroupInputs() <= kMixedInputs);
}

bool Conv::SuitsPointwise() const {
  const Tuning& tuning = ActiveTuning();

  const int64_t terms = tuning.span_segments * kLanes * (paired ? 1 : tuning.float_sum_partials);
  return packed && !dense_input && !IsWidened() && !SuitsStencil() &&
         GroupInputs() <= terms * TermInputs() &&
         std::all_of(window.axes.begin(), window.axes.end(), IsIdentity);
}

// More inputs make several spans, each of which would be widened again for every few outputs.
bool Conv::WidensChunks() const {
  return SuitsPointwise() && TermInputs() == 1 && shuffled_groups == 1 &&
         GroupInputs() <= ActiveTuning().span_segments * kLanes;
}

// A chunk's copy has all that lies between its window's taps, and each span makes it again.
bool Conv::WidensPatches(int64_t chunk_pixels, int64_t span_segments) const {
  double reach = 0, pixels = 1, taps = 1;  // Those of a phase.
  for (int axis = kWidth; axis >= 0; pixels *= window.In().room[axis--]) {
    reach += pixels * ((window[axis].taps - 1) * window[axis].dilation / window[axis].spread);
    taps *= CeilDiv(window[axis].taps, window[axis].spread);
  }
  const WindowAxis& across = window[kWidth];
  const double spans = std::ceil((dense_input ? taps * inputs / kLanes : taps) / span_segments);
  const double copies = spans * window.OutPixels() * (reach / chunk_pixels + across.stride);
  const double rows = kMostChunkPixels / Max(across.out / across.spread, 1) + 2;
  const double blocks = std::min(Blocks(GroupInputs()) + 1., span_segments / taps + 2);
  const double floats = (rows * reach + 1. * kMostChunkPixels * across.stride) *
                        (dense_input ? inputs : blocks * kLanes);
  return (!dense_input || inputs < kLanes) && floats <= kMostChunkCopyFloats &&
         copies <= kMostWidenings * window.InPixels();
}

// A chunk of sheets has one example, so small images would leave its tiles empty.
bool Conv::SuitsSheets() const {
  if (IsInteger() || (paired && !PairsFitPatches())) return true;
  return paired && PairsFitSheets() && !SuitsPointwise() &&
         window.OutPixels() >= ActiveTuning().least_sheet_pixels;
}

namespace {

// Only a product's tiles can hold several examples.
bool RunsPointwise(const Stage& stage) {
  const Conv& conv = stage.conv;
  const bool is_tiny = conv.examples > 1 && conv.window.OutPixels() < kLeastPointwisePixels;
  return conv.SuitsPointwise() && (!is_tiny || stage.ragged);
}

// By a stencil, or a product of patches.
void ConvolveDirectly(Workers& workers, Stage& stage) {
  Conv& conv = stage.conv;
  const bool spreads = !conv.window.AllOnes(&WindowAxis::spread);
  const bool multiplies_zeros = MultipliesZeros(conv), stencil = conv.SuitsStencil();
  conv.window = WithLongRows(conv.window);
  // Without zeros between its inputs, a product multiplies just the zeros that lax does.
  const bool exact = conv.paired || conv.IsWidened() || conv.packed_forward ||
                     (!stencil && multiplies_zeros && !spreads);
  const bool mends = !exact && stage.kernel && !AllFinite(workers, stage.kernel, conv.KernelSize());
  const bool reads = conv.paired || (stencil ? conv.IsDepthwise() : conv.WidensPatches());
  const bool writes =
      !conv.dense_output &&
      (stencil || !spreads || (RoundsPatches(conv) && AreInRegisters(stage.post_ops)));
  WithCopies(workers, stage, mends || !reads, mends || !writes, [&](Stage& some) {
    PostOps later;
    if (mends) std::swap(later, some.post_ops);
    (stencil ? StencilWriter(some) : ProductWriter(some, {0, conv.outputs}))->WriteAll(workers);
    if (!mends) return;
    MendOutputs(workers, some, multiplies_zeros);
    some.x = some.y, some.post_ops = later;
    if (!conv.dense_output) ApplyPostOps(workers, some);
  });
}

// The adjoint has the same kernel, and fills its vectors with the inputs instead.
bool CorrelatesAdjoint(const Conv& conv) {
  return !conv.dense_input && conv.GroupOutputs() < kLanes &&
         conv.GroupInputs() >= 2 * conv.GroupOutputs();
}

// Whether a kernel gradient's method should take narrow images as they are.
bool CorrelatesNarrow(const Conv& conv, int winograd_rank) {
  if (winograd_rank) return conv.output_type == Number::kBf16;
  const Conv chosen = CorrelatesAdjoint(conv) ? conv.Adjoint() : conv;
  if (chosen.SuitsStencil()) return chosen.IsDepthwise();
  // Each phase widens the others' columns of dy too.
  return chosen.WidensPatches(ActiveTuning().gradient_pixels, kMostGradientSegments) &&
         chosen.window[kWidth].spread <= kMostWidenings;
}

void CorrelateCopies(Workers& workers, const Stage& stage) {
  const auto for_each_sum = [&](const auto& visit) {
    std::for_each_n(stage.kernel, stage.conv.KernelSize(), visit);
  };
  Totals totals;
  for (const Range examples : RunsOfExamples(stage.conv)) {
    if (examples.begin > 0) totals.Drain(for_each_sum);
    Stage some = ExamplesOf(stage, examples);
    Widened widened(workers);
    widened.AddInput(some), widened.AddGradient(some);
    KernelGradient(workers, some);
  }
  totals.Restore(for_each_sum);
}

}  // namespace

void Convolve(Workers& workers, Stage& stage) {
  Conv& conv = stage.conv;
  if (conv.window.OutPixels() == 0) return;
  conv.window = WithSomeInput(conv.window);
  Widened weights(workers);
  if (conv.LacksPairs() && conv.window.Taps() == 1 && conv.groups == 1 && conv.PairsFitPatches()) {
    // A dense layer would take longer to copy its weights than to use them.
    conv.paired = false, conv.stored_type = Number::kBf16, conv.stored_in_pairs = true;
  } else if (conv.LacksPairs() ||
             (conv.paired && !conv.window.AllOnes(&WindowAxis::spread) &&
              !AllFinite(workers, stage.kernel, conv.KernelSize(), Number::kBf16))) {
    weights.Unpair(stage);  // Only in f32 can we mend what is not finite.
  }
  if (HasFewRows(stage)) return ConvolveFewRows(workers, stage);
  if (conv.SuitsSheets()) return ConvolveSheets(workers, stage);
  if (RunsPointwise(stage)) {
    return WithCopies(workers, stage, !conv.paired && !conv.WidensChunks(), false,
                      [&](Stage& some) { PointwiseWriter(some)->WriteAll(workers); });
  }
  // How many neighbours share an example's sizes must not choose its method, and so its rounding.
  Conv judged = conv;
  if (stage.ragged) judged.examples = 1;
  const int rank = WinogradRank(judged);
  if (!rank) return ConvolveDirectly(workers, stage);
  WithCopies(workers, stage, conv.input_type != Number::kBf16, false,
             [&](Stage& some) { ConvolveByWinograd(workers, some, rank); });
}

void InputGradient(Workers& workers, Stage& stage) {
  stage.conv = stage.conv.Adjoint(), stage.x = stage.dy, stage.y = stage.dx;
  Convolve(workers, stage);
}

void KernelGradient(Workers& workers, Stage& stage) {
  Conv& conv = stage.conv;
  const int64_t size = conv.KernelSize();
  if (conv.examples * conv.window.OutPixels() == 0)
    return void(std::fill_n(stage.kernel, size, 0.f));
  conv.window = WithSomeInput(conv.window);
  const int rank = WinogradGradientRank(conv);
  if (conv.output_type != Number::kF32 && !CorrelatesNarrow(conv, rank))
    return CorrelateCopies(workers, stage);
  if (rank) {
    KernelGradientByWinograd(workers, stage, rank);
    if (KeepGradientSigns(workers, stage)) return;
    // What is not finite has spread among its taps.
    std::vector<float> direct(size);
    float* const sums = std::exchange(stage.kernel, direct.data());
    conv.may_transform = false;
    KernelGradient(workers, stage);
    for (int64_t i = 0; i < size; ++i) sums[i] = std::isfinite(sums[i]) ? sums[i] : direct[i];
    return;
  }
  const bool multiplies_zeros = GradientMultipliesZeros(conv);
  conv.window = WithLongRows(conv.window);
  Stage chosen = stage;
  if (CorrelatesAdjoint(conv)) chosen.conv = conv.Adjoint(), std::swap(chosen.x, chosen.dy);
  (chosen.conv.SuitsStencil() ? KernelGradientAsStencil : KernelGradientAsProduct)(workers, chosen);
  if (multiplies_zeros) MendKernelGradient(workers, stage);
}

void SumShares(Workers& workers, const Stage& stage, Workload pieces, int64_t tasks_per_thread,
               int64_t most_shares, const std::function<void(int64_t, Share, float*)>& sum) {
  const int64_t size = stage.conv.KernelSize(), tasks = TasksFor(pieces.threads, tasks_per_thread);
  const int64_t count = Min(CeilDiv(tasks, Max(pieces.tasks, 1)), most_shares);
  const std::unique_ptr<float[]> others(new float[(count - 1) * size]);
  // Taps that meet only the zeros between the inputs may be in no piece.
  if (!stage.conv.window.AllOnes(&WindowAxis::spread)) {
    std::fill_n(stage.kernel, size, 0.f);
    std::fill_n(others.get(), (count - 1) * size, 0.f);
  }
  ParallelFor(workers, {pieces.threads, count * pieces.tasks}, [&, sum](int64_t task) {
    const int64_t share = task / pieces.tasks;
    sum(task % pieces.tasks, {share, count}, share ? &others[(share - 1) * size] : stage.kernel);
  });
  const EvenCut cut = EvenCut::Into(size, ThreadsFor(workers, (count - 1) * size / 4));
  ParallelFor(workers, {cut.pieces(), cut.pieces()}, [&, total = stage.kernel](int64_t task) {
    const auto [first, end] = cut[task];
    for (int64_t share = 0; share + 1 < count; ++share) {
      for (int64_t i = first; i < end; ++i) total[i] += others[share * size + i];
    }
  });
}

}  // namespace jb::nn
