// The products of rows in f32.
#include "nn/kernels/rows.h"

namespace jb::JB_ISA {

void MultiplyRows(const RowProduct& p) { MultiplyRowsOf<FloatTerms>(p); }

void MultiplyFewRows(const FewRows& p) {
  WithConstant<kNumbers>(int(p.type) + 1, [&](auto number) {
    MultiplyFewRowsOf<FloatTerms, Number(decltype(number)::value - 1)>(p);
  });
}

}  // namespace jb::JB_ISA
