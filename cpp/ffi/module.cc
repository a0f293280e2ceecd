// The Python extension, as jax_blocked/_native.pyi declares it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include "ffi/records.h"
#include "ffi/xla.h"
#include "move/reorder.h"

namespace nb = nanobind;

using jb::List;
template <class Byte>
using Bytes = const nb::ndarray<Byte, nb::c_contig, nb::device::cpu>&;

static void ReorderArrays(Bytes<const uint8_t> x, Bytes<uint8_t> y, int64_t width, List from,
                          List to) {
  const nb::gil_scoped_release unlocked;
  jb::ReorderBytes({x.data(), x.size(), from}, {y.data(), y.size(), to}, width);
}

NB_MODULE(_native, module) {
  module.def("targets", [] {
    nb::dict targets;
    for (size_t i = 0; i < jb::CallTargets().size(); ++i) {
      nb::dict handlers;
      handlers["instantiate"] = nb::capsule(reinterpret_cast<void*>(jb::Instantiate));
      handlers["execute"] = nb::capsule(reinterpret_cast<void*>(jb::XlaHandler(i)));
      targets[jb::CallTargets()[i].FullName().c_str()] = handlers;
    }
    return targets;
  });
  module.def("chain_length", [](List stages, List size, bool is_narrow) {
    return jb::ChainLength(stages, size, is_narrow);
  });
  module.def("packed_block", [](List stage) {
    const jb::nn::Conv conv = jb::ConvOfRecord(stage);
    return conv.GainsByPacking() ? conv.microkernel->packed_block : 0;
  });
  module.def("pairs_inputs", [](List stage) {
    const jb::nn::Conv conv = jb::ConvOfRecord(stage);
    return conv.GainsByPacking() && conv.MayPair() &&
           jb::FindMicrokernel({jb::Number::kBf16, jb::Number::kBf16});
  });
  module.def("reorder", ReorderArrays, nb::arg("source"), nb::arg("target").noconvert(),
             nb::arg("width"), nb::arg("source_descriptor"), nb::arg("target_descriptor"));
  module.def("cpus", [] { return jb::UsableCpus().count; });
  module.def("take_records", jb::TakeRecords);
  module.def("isa", [] { return jb::ActiveKernels().isa; });
  module.def("cap_isa", [](const char* name) { jb::AllowFeatures(jb::FeaturesUpTo(name)); });
  module.def("features", [] {
    nb::list names;
    for (const char* name : jb::kFeatureNames) {
      if (jb::ActiveFeatures() & jb::ParseFeature(name)) names.append(name);
    }
    return names;
  });
  module.def("disable_feature", [](const char* name) {
    jb::AllowFeatures(jb::ActiveFeatures() & ~jb::ParseFeature(name));
  });
  module.def("microkernel", [](List stage) { return jb::ConvOfRecord(stage).microkernel->name; });
  module.def("tuning", [] {
    const jb::Tuning& tuning = jb::ActiveTuning();
    nb::dict values;
    for (const jb::TuningField& field : jb::kTuningFields) values[field.name] = tuning.*field.value;
    return values;
  });
  module.def(
      "set_tuning", [](const char* name, int64_t value) { jb::SetTuning(name, value); },
      nb::arg("name"), nb::arg("value"));
}
