// The adapter between XLA's call frames and ours.
#include "ffi/xla.h"

#include "base/huge_pages.h"
#include "ffi/call.h"

namespace jb {
namespace {

static_assert(kS32 == static_cast<int>(ffi::S32) && kF32 == static_cast<int>(ffi::F32) &&
              kS8 == static_cast<int>(ffi::S8) && kU8 == static_cast<int>(ffi::U8) &&
              kF16 == static_cast<int>(ffi::F16) && kBf16 == static_cast<int>(ffi::BF16));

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

// It reads the C structures, since XLA's wrappers would add a third to the cost of a tiny call.
class XlaFrame final : public Frame {
 public:
  XlaFrame(const XLA_FFI_CallFrame& frame, KeptPlan& plan) : frame_(frame) {
    kept = &plan;
    operand_count = frame.args.size;
    result_count = frame.rets.size;
    attribute_count = frame.attrs.size;
  }

  TypedBuffer Operand(int64_t i) const override {
    Require(frame_.args.types[i] == XLA_FFI_ArgType_BUFFER, "an operand is not a buffer");
    return ToBuffer(frame_.args.args[i]);
  }
  TypedBuffer Result(int64_t i) const override {
    Require(frame_.rets.types[i] == XLA_FFI_RetType_BUFFER, "a result is not a buffer");
    return ToBuffer(frame_.rets.rets[i]);
  }
  std::optional<int64_t> Scalar(std::string_view name) const override {
    const auto* scalar = Find<XLA_FFI_Scalar>(name, XLA_FFI_AttrType_SCALAR);
    if (!scalar) return std::nullopt;
    return *static_cast<const int64_t*>(scalar->value);
  }
  std::optional<Ints> Array(std::string_view name) const override {
    const auto* array = Find<XLA_FFI_Array>(name, XLA_FFI_AttrType_ARRAY);
    if (!array) return std::nullopt;
    return Ints(static_cast<const int64_t*>(array->data), array->size);
  }

 private:
  static TypedBuffer ToBuffer(const void* raw) {
    const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(raw);
    const int64_t width = WidthOf(static_cast<ffi::DataType>(buffer.dtype));
    return {{static_cast<char*>(buffer.data), Ints(buffer.dims, buffer.rank), width}, buffer.dtype};
  }

  // Null unless there is such an attribute of int64.
  template <class Attribute>
  const Attribute* Find(std::string_view name, XLA_FFI_AttrType type) const {
    const XLA_FFI_Attrs& all = frame_.attrs;
    for (int64_t i = 0; i < all.size; ++i) {
      if (all.types[i] != type || name != std::string_view(all.names[i]->ptr, all.names[i]->len))
        continue;
      const auto* attribute = static_cast<const Attribute*>(all.attrs[i]);
      return attribute->dtype == XLA_FFI_DataType_S64 ? attribute : nullptr;
    }
    return nullptr;
  }

  const XLA_FFI_CallFrame& frame_;
};

// What XLA keeps for each call in a compiled program.
struct CallSite {
  static inline ffi::TypeId id = {};
  std::shared_ptr<Reach> reach = std::make_shared<Reach>();  // Of its first result.
  KeptPlan plan;
};

Range AddressesOf(const void* raw) {
  const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(raw);
  int64_t bytes = WidthOf(static_cast<ffi::DataType>(buffer.dtype));
  for (int64_t axis = 0; axis < buffer.rank; ++axis) bytes *= buffer.dims[axis];
  const int64_t first = reinterpret_cast<intptr_t>(buffer.data);
  return {first, first + bytes};
}

void PrepareMemory(const XLA_FFI_CallFrame& frame, const CallSite& site) {
  if (frame.rets.size == 0 || AddressesOf(frame.rets.rets[0]).size() < kHugePageBytes) return;
  ffi::DiagnosticEngine errors;
  const auto run = ffi::CtxDecoding<ffi::RunId>::Decode(frame.api, frame.ctx, errors);
  if (!run) return;
  for (int64_t i = 0; i < frame.rets.size; ++i) {
    const Range bytes = AddressesOf(frame.rets.rets[i]);
    const std::shared_ptr<Reach> reach = i == 0 ? site.reach : nullptr;
    if (bytes.size() >= kHugePageBytes) NoteBuffer(run->run_id, bytes, reach);
    AdviseHugePages(run->run_id, reach ? Range{bytes.begin - reach->before,
                                               Max(bytes.end, bytes.begin + reach->after)}
                                       : bytes);
  }
  for (int64_t i = 0; i < frame.args.size; ++i) {
    const bool is_buffer = frame.args.types[i] == XLA_FFI_ArgType_BUFFER;
    if (const Range bytes = is_buffer ? AddressesOf(frame.args.args[i]) : Range{};
        bytes.size() >= kHugePageBytes)
      NoteBuffer(run->run_id, bytes);
  }
}

XLA_FFI_Error* RunTarget(const CallTarget& target, XLA_FFI_CallFrame* frame) {
  // XLA's own handler answers questions about versions and checks the frame. It then calls back on
  // this thread, but has no way to pass the frame on.
  thread_local std::pair<const CallTarget*, const XLA_FFI_CallFrame*> current;
  const auto handle = [](ffi::ThreadPool threads, CallSite* site, ffi::RemainingArgs,
                         ffi::RemainingRets) {
    PrepareMemory(*current.second, *site);
    XlaWorkers workers(threads);
    auto failure = Execute(*current.first, XlaFrame(*current.second, site->plan), workers);
    if (!failure) return ffi::Error::Success();
    using Code = ffi::ErrorCode;
    return ffi::Error(failure->out_of_memory ? Code::kResourceExhausted : Code::kInvalidArgument,
                      std::move(failure->message));
  };
  static const ffi::Ffi* const handler = ffi::Ffi::Bind()
                                             .Ctx<ffi::ThreadPool>()
                                             .Ctx<ffi::State<CallSite>>()
                                             .RemainingArgs()
                                             .RemainingRets()
                                             .To(handle)
                                             .release();
  current = {&target, frame};
  return handler->Call(frame);
}

// XLA takes plain functions, so each target needs its own.
template <size_t kTarget>
XLA_FFI_Error* Enter(XLA_FFI_CallFrame* frame) {
  return RunTarget(CallTargets()[kTarget], frame);
}

template <size_t... kEach>
XLA_FFI_Handler* EntryOf(size_t target, std::index_sequence<kEach...>) {
  XLA_FFI_Handler* const entries[] = {Enter<kEach>...};
  return entries[target];
}

}  // namespace

XLA_FFI_Error* Instantiate(XLA_FFI_CallFrame* frame) {
  // XLA wants the type before the handlers, but JAX passes handlers on first. The first call here
  // is XLA's question about the handler, which is still in time.
  static constexpr ffi::TypeInfo kInfo = ffi::MakeTypeInfo<CallSite>();
  static XLA_FFI_Error* const error =
      ffi::Ffi::RegisterTypeId(frame->api, "jax_blocked_call_site", &CallSite::id, &kInfo);
  const auto make = [] {
    return ffi::ErrorOr<std::unique_ptr<CallSite>>(std::make_unique<CallSite>());
  };
  static const ffi::Ffi* const handler = ffi::Ffi::BindInstantiate().To(make).release();
  return error ? error : handler->Call(frame);
}

XLA_FFI_Handler* XlaHandler(size_t target) {
  constexpr size_t kMostTargets = 40;
  Require(target < kMostTargets, "there are more targets than entries");
  return EntryOf(target, std::make_index_sequence<kMostTargets>());
}

}  // namespace jb
