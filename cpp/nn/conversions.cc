#include "nn/conversions.h"

#include "nn/stencil.h"

namespace jb::nn {
namespace {

// Of an image that has these extents and channels.
Stage IdentityOf(const Conv& conv, int64_t WindowAxis::* extent, int64_t channels) {
  Stage stage = {Stage::kIdentity, {conv.window, conv.examples, channels, channels, 1}};
  for (WindowAxis& axis : stage.conv.window.axes) axis = {axis.*extent, axis.*extent};
  return stage;
}

bool Slides(const Stage& stage) {
  return stage.Convolves() && stage.is_stencil && SlidesInBf16(stage.conv);
}

Number TypeReadBy(const Stage& stage) {
  return stage.conv.IsInteger() ? stage.conv.input_type
         : stage.conv.paired    ? Number::kBf16
                                : Number::kF32;
}

bool GivesAnyType(const Stage& stage) {
  return stage.kind == Stage::kIdentity || stage.conv.IsInteger() ||
         (stage.kind == Stage::kConv && !stage.conv.SuitsStencil());
}

// Whether a stage that computes in f32 takes this type as well.
bool Widens(const Stage& stage, Number type) {
  const Conv& conv = stage.conv;
  if (conv.dense_input) return !conv.paired && conv.WidensPatches();
  return stage.kind == Stage::kIdentity || (stage.kind == Stage::kConv && conv.WidensChunks()) ||
         (type == Number::kBf16 && Slides(stage));
}

}  // namespace

std::vector<Stage> WithConversions(std::vector<Stage> stages, Number from, Number to,
                                   Widened& widened) {
  std::vector<Stage> all;
  all.reserve(2 * stages.size() + 1);
  const auto add = [&](Stage stage, Number type) {
    stage.conv.input_type = std::exchange(from, type), stage.conv.output_type = type;
    all.push_back(std::move(stage));
  };
  for (size_t i = 0; i < stages.size(); ++i) {
    Stage& stage = stages[i];
    const Number type = i + 1 < stages.size() ? TypeReadBy(stages[i + 1]) : to;
    if (stage.conv.LacksPairs()) widened.Unpair(stage);
    if (from != TypeReadBy(stage) && !Widens(stage, from)) {
      stage.conv.dense_input
          ? widened.AddInput(stage)
          : add(IdentityOf(stage.conv, &WindowAxis::in, stage.conv.inputs), TypeReadBy(stage));
      from = TypeReadBy(stage);
    }
    const bool slides = type == Number::kBf16 && AreInRegisters(stage.post_ops) && Slides(stage);
    if (type != Number::kF32 && !GivesAnyType(stage) && !slides) {
      Stage rounding = IdentityOf(stage.conv, &WindowAxis::out, stage.conv.outputs);
      if (Takes(stage.post_ops, PostOp::kImage)) std::swap(rounding.post_ops, stage.post_ops);
      add(std::exchange(stage, rounding), Number::kF32);
    }
    add(std::move(stage), type);
  }
  return all;
}

}  // namespace jb::nn
