// The adapter between XLA's call frames and ours.
#include "ffi/xla.h"

#include <iterator>

#include "ffi/targets.h"

namespace jb {
namespace {

static_assert(kS32 == static_cast<int>(ffi::S32) && kF32 == static_cast<int>(ffi::F32));

// Types narrower than a byte arrive packed, and are not listed.
int64_t WidthOf(ffi::DataType type) {
  using T = ffi::DataType;
  for (T whole_bytes :
       {T::F32,        T::BF16,          T::S8,         T::U8,     T::F16,      T::S32,
        T::PRED,       T::S16,           T::S64,        T::U16,    T::U32,      T::U64,
        T::F64,        T::C64,           T::C128,       T::F8E5M2, T::F8E4M3,   T::F8E4M3FN,
        T::F8E5M2FNUZ, T::F8E4M3B11FNUZ, T::F8E4M3FNUZ, T::F8E3M4, T::F8E8M0FNU}) {
    if (type == whole_bytes) return static_cast<int64_t>(ffi::ByteWidth(type));
  }
  return 0;
}

Ints ToInts(ffi::Span<const int64_t> values) { return Ints(values.begin(), values.size()); }

TypedBuffer ToBuffer(const ffi::AnyBuffer& buffer) {
  const ffi::DataType type = buffer.element_type();
  return {{static_cast<char*>(buffer.untyped_data()), ToInts(buffer.dimensions()), WidthOf(type)},
          static_cast<int>(type)};
}

class XlaFrame final : public Frame {
 public:
  XlaFrame(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
      : operands_(operands), results_(results), attributes_(attributes) {
    operand_count = operands.size();
    result_count = results.size();
    attribute_count = attributes.size();
  }

  TypedBuffer Operand(int64_t i) const override {
    return ToBuffer(operands_.get<ffi::AnyBuffer>(i).value());
  }
  TypedBuffer Result(int64_t i) const override {
    return ToBuffer(*results_.get<ffi::AnyBuffer>(i).value());
  }
  std::optional<int64_t> Scalar(const char* name) const override {
    const auto value = attributes_.get<int64_t>(name);
    return value.has_value() ? std::optional(*value) : std::nullopt;
  }
  std::optional<Ints> Array(const char* name) const override {
    const auto values = attributes_.get<ffi::Span<const int64_t>>(name);
    return values.has_value() ? std::optional(ToInts(*values)) : std::nullopt;
  }

 private:
  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
};

const ffi::Ffi* BindTarget(const Target& target) {
  const auto handle = [&target](ffi::ThreadPool threads, ffi::RemainingArgs operands,
                                ffi::RemainingRets results, ffi::Dictionary attributes) {
    XlaWorkers workers(threads);
    auto failure = Execute(target, XlaFrame(operands, results, attributes), workers);
    if (!failure) return ffi::Error::Success();
    using Code = ffi::ErrorCode;
    return ffi::Error(failure->out_of_memory ? Code::kResourceExhausted : Code::kInvalidArgument,
                      std::move(failure->message));
  };
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs()
      .To(handle)
      .release();
}

// XLA takes plain functions, so each target needs its own.
template <size_t kTarget>
XLA_FFI_Error* Enter(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* const handler = BindTarget(kTargets[kTarget]);
  return handler->Call(frame);
}

template <size_t... kEach>
XLA_FFI_Handler* EntryOf(size_t target, std::index_sequence<kEach...>) {
  XLA_FFI_Handler* const entries[] = {Enter<kEach>...};
  return entries[target];
}

}  // namespace

XLA_FFI_Handler* XlaHandler(size_t target) {
  return EntryOf(target, std::make_index_sequence<std::size(kTargets)>());
}

}  // namespace jb
