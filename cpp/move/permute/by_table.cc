#include "move/permute/by_table.h"

#include <algorithm>
#include <list>
#include <memory>
#include <mutex>

#include "move/permute/transfer_plan.h"

namespace jb {
namespace {

// A 64-bit division takes longer than all the rest of a table entry.
struct Quotient {
  Quotient(int64_t a, int64_t b) {
    whole = (b & (b - 1)) == 0   ? a >> __builtin_ctzll(b)
            : (a | b) >> 32 == 0 ? static_cast<uint32_t>(a) / static_cast<uint32_t>(b)
                                 : a / b;
    rest = a - whole * b;
  }
  int64_t whole, rest;
};

// Every part is stored as [outers][blocks of the axis][pixels][cell]. A cell starts at the axis's
// outermost block, and consists of units: the runs inside its innermost block.
struct PartStorage {
  PartStorage(const View& view, int axis, int64_t looped_pixels) {
    int position = 0;
    for (; view.digits[position].axis != axis; ++position) outers *= view.digits[position].extent;
    block = view.digits[position].weight;
    block_stride = cell_bytes = unit_bytes = view.digits[position].stride;
    for (++position; position < view.digits.size(); ++position) {
      const Digit& digit = view.digits[position];
      if (digit.axis != axis || digit.extent == 1) continue;
      if (digits.empty()) cell_bytes = digit.stride * digit.extent;
      unit_bytes = digit.stride;
      digits.push_back(digit);
    }
    if (block_stride / cell_bytes < looped_pixels) cell_bytes = block_stride;
    pixels = block_stride / cell_bytes;
  }

  // The index within its block of the unit at `offset` in a cell.
  int64_t LaneAt(int64_t offset) const {
    int64_t lane = 0;
    for (const Digit& digit : digits) {
      lane += Quotient(Quotient(offset, digit.stride).whole, digit.extent).rest * digit.weight;
    }
    return lane;
  }
  int64_t OffsetOf(int64_t lane) const {
    int64_t offset = 0;
    for (const Digit& digit : digits) {
      offset += Quotient(Quotient(lane, digit.weight).whole, digit.extent).rest * digit.stride;
    }
    return offset;
  }

  int64_t outers = 1, pixels;
  int64_t block, block_stride, cell_bytes, unit_bytes;
  SmallVector<Digit, kMaxBlocks> digits;
};

// Calls take(table) for each piece of at most `longest` transfers. Buffers are numbered from 1,
// inputs first.
template <class Take>
void BuildTable(const PartStorage& storage, int64_t groups, const std::vector<Part>& inputs,
                const std::vector<Part>& outputs, size_t longest, const Take& take) {
  const int64_t total = inputs.back().first + inputs.back().size, group_size = total / groups;
  // Without pixels, the outer loop takes their place, and a pixel is all of a part's blocks.
  const bool flat = storage.pixels == 1;
  TransferTable table;
  table.outers = flat ? 1 : storage.outers;
  table.pixels = flat ? storage.outers : storage.pixels;
  table.unit_bytes = storage.unit_bytes;
  table.strides.push_back({0, 0});
  for (const std::vector<Part>* parts : {&inputs, &outputs}) {
    for (const Part& part : *parts) {
      const int64_t stride = part.blocks * storage.block_stride;
      const int64_t pixel = flat ? stride : storage.cell_bytes;
      table.strides.push_back({stride, part.blocks ? pixel : 0});
    }
  }
  for (const Part& output : outputs) table.result_bytes += output.bytes;

  const auto place = [&](int64_t buffer, int64_t block, int64_t offset) {
    const int64_t position = block * storage.block_stride + offset;
    return Place{buffer, position, table.strides[buffer].pixel, flat ? position : offset};
  };
  const auto source_of = [&](int64_t index, int64_t rest_of_offset) {
    const Quotient group(index, groups);
    const int64_t from = group.rest * group_size + group.whole;
    const auto input =
        std::partition_point(inputs.begin(), inputs.end() - 1,
                             [&](const Part& part) { return part.first + part.size <= from; });
    const Quotient block(from - input->first, storage.block);
    return place(1 + (input - inputs.begin()), block.whole,
                 rest_of_offset + storage.OffsetOf(block.rest));
  };
  int64_t buffer = inputs.size();
  for (const Part& output : outputs) {
    ++buffer;
    for (int64_t block = 0; block < output.blocks; ++block) {
      for (int64_t offset = 0; offset < storage.cell_bytes; offset += storage.unit_bytes) {
        if (table.transfers.size() == longest) {
          take(table);
          table.transfers.clear();
        }
        const int64_t lane = storage.LaneAt(offset), index = block * storage.block + lane;
        const Place from = index < output.size
                               ? source_of(output.first + index, offset - storage.OffsetOf(lane))
                               : Place{kPadding, 0, 0, 0};
        table.transfers.push_back({from, place(buffer, block, offset)});
      }
    }
  }
  take(std::move(table));
}

// Everything that a plan depends on.
std::vector<int64_t> KeyOf(const Kernels& kernels, const Tuning& tuning, const PartStorage& storage,
                           int64_t groups, const std::vector<Part>& inputs,
                           const std::vector<Part>& outputs) {
  const std::initializer_list<int64_t> fixed = {groups,
                                                storage.outers,
                                                storage.block_stride,
                                                storage.unit_bytes,
                                                storage.digits.size(),
                                                static_cast<int64_t>(inputs.size()),
                                                reinterpret_cast<intptr_t>(&kernels),
                                                reinterpret_cast<intptr_t>(&tuning)};
  std::vector<int64_t> key;
  key.reserve(fixed.size() + 2 * storage.digits.size() + inputs.size() + outputs.size());
  key.assign(fixed);
  for (const Digit& digit : storage.digits) {
    key.push_back(digit.extent);
    key.push_back(digit.stride);
  }
  for (const Part& part : inputs) key.push_back(part.size);
  for (const Part& part : outputs) key.push_back(part.size);
  return key;
}

// Planning a few hundred channels takes as long as moving half a megabyte.
class PlanCache {
 public:
  std::shared_ptr<const TransferPlan> Find(const std::vector<int64_t>& key) {
    const std::lock_guard lock(mutex_);
    const auto found = std::find_if(entries_.begin(), entries_.end(),
                                    [&](const Entry& entry) { return entry.first == key; });
    if (found == entries_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found);
    return found->second;
  }

  void Add(std::vector<int64_t> key, std::shared_ptr<const TransferPlan> plan, size_t most) {
    const std::lock_guard lock(mutex_);
    entries_.emplace_front(std::move(key), std::move(plan));
    while (entries_.size() > most) entries_.pop_back();
  }

 private:
  using Entry = std::pair<std::vector<int64_t>, std::shared_ptr<const TransferPlan>>;
  std::mutex mutex_;
  std::list<Entry> entries_;  // The most recently used first.
};

}  // namespace

void PermuteByTable(Workers& workers, const View& like, int axis, int64_t groups,
                    const std::vector<Part>& inputs, const std::vector<Part>& outputs) {
  const Kernels& kernels = ActiveKernels();
  const Tuning& tuning = ActiveTuning();
  const PartStorage storage(like, axis, tuning.looped_pixels);
  std::vector<char*> buffers(1 + inputs.size() + outputs.size());
  auto buffer = buffers.begin();
  int64_t blocks = 0;
  for (const Part& input : inputs) *++buffer = input.data;
  for (const Part& output : outputs) *++buffer = output.data, blocks += output.blocks;
  if (blocks > tuning.table_transfers / (storage.cell_bytes / storage.unit_bytes)) {
    return BuildTable(storage, groups, inputs, outputs, tuning.table_transfers,
                      [&](TransferTable table) {
                        TransferPlan(kernels, tuning, std::move(table)).Run(workers, buffers);
                      });
  }
  // Never destroyed, because XLA's threads may still be running at exit.
  static PlanCache& cache = *new PlanCache;
  std::vector<int64_t> key = KeyOf(kernels, tuning, storage, groups, inputs, outputs);
  std::shared_ptr<const TransferPlan> plan = cache.Find(key);
  if (!plan) {
    BuildTable(storage, groups, inputs, outputs, tuning.table_transfers, [&](TransferTable table) {
      plan = std::make_shared<TransferPlan>(kernels, tuning, std::move(table));
    });
    cache.Add(std::move(key), plan, tuning.cached_plans);
  }
  plan->Run(workers, buffers);
}

}  // namespace jb
