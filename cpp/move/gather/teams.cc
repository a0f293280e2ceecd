#include "move/gather/teams.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <numeric>
#include <set>

namespace jb {
namespace {

// Short steps go on in the same line, so each has only its share of it.
int64_t ShareOfLine(int64_t stride) {
  return stride ? Min(std::abs(stride), kLineBytes) : kLineBytes;
}

// Finds the bursts that read the same lines. It knows each by its index, and a tile by its first.
class Sharing {
 public:
  Sharing(const std::vector<Burst>& bursts, const std::vector<Transfer>& transfers,
          const Table::Loop& steps)
      : bursts_(bursts), lines_of_(bursts.size()), taken_(bursts.size()) {
    std::map<std::pair<int, int64_t>, int> indices;
    for (size_t i = 0; i < bursts.size(); i += bursts[i].planes) {
      for (int64_t j = bursts[i].transfers.begin;
           j < bursts[i + bursts[i].planes - 1].transfers.end; ++j) {
        const auto [source, offset, bytes] = transfers[j];
        if (source == kPadding) continue;
        const int64_t share = ShareOfLine(steps.strides[source]);
        for (int64_t at : {offset / share, (offset + bytes - 1) / share}) {
          const auto [found, added] = indices.try_emplace({source, at}, readers_.size());
          if (added) readers_.emplace_back();
          std::vector<int>& readers = readers_[found->second];
          if (!readers.empty() && readers.back() == int(i)) continue;
          readers.push_back(i), lines_of_[i].push_back(found->second);
        }
      }
    }
  }

  // All that are connected with `first`. Each shares the most with those just before it.
  std::vector<int> TakeTeam(int first) {
    std::vector<int> team;
    for (std::map<int, double> shared = {{first, 0}}; !shared.empty();) {
      const auto most = std::max_element(shared.begin(), shared.end(),
                                         [](auto a, auto b) { return a.second < b.second; });
      const int next = team.emplace_back(most->first);
      shared.erase(most);
      taken_[next] = true;
      for (auto entry = shared.begin(); entry != shared.end();)
        entry = (entry->second /= 2) < 0x1p-16 ? shared.erase(entry) : std::next(entry);
      for (int line : lines_of_[next]) {
        for (int reader : readers_[line]) {
          if (!taken_[reader] && bursts_[reader].unrolled == bursts_[first].unrolled)
            ++shared[reader];
        }
      }
    }
    return team;
  }

  bool IsTaken(int burst) const { return taken_[burst]; }

 private:
  const std::vector<Burst>& bursts_;
  std::vector<std::vector<int>> readers_, lines_of_;
  std::vector<bool> taken_;
};

std::vector<PickedPart> PartsOf(const Mapping& mapping, const Table& table) {
  std::vector<PickedPart> parts;
  for (size_t i = 0; i < table.parts.size(); ++i) {
    Range readable = {0, BytesOf(mapping.ViewOf(table.parts[i]))};
    for (const auto& [extent, strides] : table.loops)
      (strides[i] < 0 ? readable.begin : readable.end) -= (extent - 1) * strides[i];
    parts.push_back({readable, table.loops[0].strides[i], table.loops[1].strides[i]});
  }
  return parts;
}

}  // namespace

Teams::Teams(const Kernels& kernels, const Tuning& tuning, const Mapping& mapping,
             const Table& table, bool streaming)
    : prefetches_(mapping.result_bytes >= tuning.prefetch_bytes) {
  std::vector<Burst> all;
  int64_t bytes = 0;
  for (const auto& [target, offset, transfer] : table.entries) {
    const int64_t next = transfers.size();
    if (all.empty() || all.back().target != target ||
        all.back().offset + all.back().bytes != offset ||
        all.back().bytes + transfer.bytes > tuning.burst_bytes)
      all.push_back({target, offset, 0, {next, next}});
    Burst& burst = all.back();
    burst.bytes += transfer.bytes, bytes += transfer.bytes, ++burst.transfers.end;
    const std::vector<int64_t>& strides = table.loops[0].strides;
    burst.one_run = burst.transfers.size() == 1 && strides[target] == burst.bytes &&
                    (transfer.source == kPadding || strides[transfer.source] == burst.bytes);
    transfers.push_back(transfer);
  }
  for (const Table::Loop& loop : table.loops) bytes *= loop.extent;
  const SwizzleSupport support = kernels.SupportedSwizzles(ActiveFeatures());
  PassPlanner planner(support, tuning, PartsOf(mapping, table), transfers, table.loops[0].extent,
                      list_);
  planner.Plan(all, bytes >= tuning.tiled_table_bytes);

  Sharing sharing(all, transfers, table.loops[0]);
  for (size_t first = 0; first < all.size(); first += all[first].planes) {
    if (sharing.IsTaken(first)) continue;
    for (int i : sharing.TakeTeam(first))
      bursts.insert(bursts.end(), &all[i], &all[i] + all[i].planes);
    AddTeam(table, planner, tuning, streaming);
    if (prefetches_) AddStreams(teams.back(), table.loops[0], support.vector_bytes);
  }
  list_.passes = {};
}

// For the bursts that have no team yet.
int64_t Teams::PortionSteps(const Table& table, const Tuning& tuning, bool streaming) const {
  const Burst& leader = bursts[starts_.back()];
  // The prefetches run a portion ahead, and streamed runs must be long.
  if (!leader.unrolled)
    return Max(tuning.lead_bytes * (streaming ? kLeadRange : 1) / leader.bytes, 2);
  // A pass writes a line or less at a time.
  int64_t most = tuning.portion_bytes / Min(leader.bytes * leader.unrolled, kLineBytes);
  // Lines that are a multiple of a page apart share a set of the cache, which has room for few.
  const int64_t stride = table.loops[0].strides[leader.target] * leader.unrolled;
  most = Min(most, kGatheredSteps * kSetBytes / std::gcd(stride, kSetBytes));
  // A short burst has to fit the scratch.
  for (size_t i = starts_.back(); i < bursts.size(); ++i)
    most = Min(most, kScratchBytes * 2 / 3 / (bursts[i].bytes * leader.unrolled));
  return Max(most, 2) * leader.unrolled;
}

// Of the bursts that have none yet.
void Teams::AddTeam(const Table& table, const PassPlanner& planner, const Tuning& tuning,
                    bool streaming) {
  const auto place_in = [&](int part, int64_t offset) {
    return part == kPadding
               ? Place{part, 0, 0, 0}
               : Place{part, offset, table.loops[0].strides[part], table.loops[1].strides[part]};
  };
  const auto fill = [&](const Filling& filling) {
    passes_.push_back({filling.to, 0, 0, 1, int(fillings_.size()), 0, kFills, 0, 0});
    fillings_.push_back(filling);
  };
  const int64_t most = PortionSteps(table, tuning, streaming);
  const int64_t steps = Min(most + most / 2, table.loops[0].extent);
  Team team = {{int64_t(passes_.size()), 0}, most, Max(most / steps, 1), {}, {}};
  for (size_t i = starts_.back(); i < bursts.size(); i += bursts[i].planes) {
    const Burst& burst = bursts[i];
    Place to = place_in(burst.target, burst.offset);
    int64_t plane_stride = bursts[i + (burst.planes > 1)].offset - burst.offset;
    const bool adjoins = to.step_stride == burst.bytes;
    const int64_t row_bytes = steps * burst.bytes, plane_bytes = team.rows * row_bytes;
    // Long runs stream by themselves.
    const bool streams = streaming && adjoins && !burst.one_run && row_bytes >= kLongCopyBytes &&
                         burst.bytes < burst.transfers.size() * kLongCopyBytes &&
                         burst.planes * plane_bytes <= kScratchBytes;
    const bool buffered = streams || (burst.unrolled && planner.IsShort(burst));
    if (buffered) to = {kScratchPart, 0, burst.bytes, row_bytes}, plane_stride = plane_bytes;
    for (int64_t j = burst.passes.begin; j < burst.passes.end; ++j) {
      Pass& pass = passes_.emplace_back(list_.passes[j]);
      const auto placed = [&, bytes = burst.unrolled * burst.bytes](int64_t offset) {
        return to.offset + offset / bytes * plane_stride + offset % bytes;
      };
      const int64_t offset = pass.to.offset;
      pass.to = {to.part, placed(offset), to.step_stride, to.row_stride},
      pass.unrolled = burst.unrolled;
      const auto [vectors, adds, tile_width] = kPassShapes[pass.kind % kPassShapeCount];
      for (int v = 0; tile_width && v < vectors; ++v) {
        int64_t& store = list_.picks[pass.first_pick + pass.picks + v].offset;
        store = placed(offset + store) - pass.to.offset;
      }
    }
    const bool apart = planner.CopiesApart(burst) && (buffered || !streaming);
    Place at = to;
    for (int64_t j = burst.transfers.begin; !burst.unrolled && j < burst.transfers.end;) {
      const auto [source, offset, bytes] = transfers[j];
      const Range some = apart ? Range{j, j + 1} : burst.transfers;
      fill({at, place_in(source, offset), apart ? bytes : burst.bytes, some, burst.one_run,
            streaming && !buffered});
      at.offset += bytes, j = some.end;
    }
    for (int64_t plane = 0; buffered && plane < burst.planes; ++plane, to.offset += plane_bytes)
      fill({place_in(burst.target, bursts[i + plane].offset),
            to,
            burst.bytes,
            {},
            adjoins,
            streams});
  }
  team.passes.end = passes_.size();
  teams.push_back(team);
  starts_.push_back(bursts.size());
}

// Each vector or filling prefetches a stream of either side that is first used a little later.
void Teams::AddStreams(Team& team, const Table::Loop& steps, int64_t vector_bytes) {
  std::vector<Stream> sources, targets;
  std::set<std::pair<int, int64_t>> seen;
  int64_t vectors = 0, most_picks = 1, most_vectors = 1;
  Pass *const first = &passes_[team.passes.begin], *const last = first + team.passes.size();
  for (Pass* pass = first; pass != last; ++pass) {
    const auto add = [&](std::vector<Stream>& streams, int part, int64_t offset) {
      if (part >= 0 &&
          seen.insert({part, offset / ShareOfLine(steps.strides[part] * pass->unrolled)}).second)
        streams.push_back({part, offset});
    };
    const bool fills = pass->kind == kFills;
    const auto [picks, adds, tile_width] = kPassShapes[fills ? 0 : pass->kind % kPassShapeCount];
    const Filling* const filling = fills ? &fillings_[pass->first_pick] : nullptr;
    const int64_t count = tile_width ? picks : !adds;
    if (fills) add(sources, filling->from.part, filling->from.offset);
    for (int i = 0; i < pass->picks; ++i)
      add(sources, list_.picks[pass->first_pick + i].source,
          list_.picks[pass->first_pick + i].offset);
    const bool is_cached = pass->to.part >= 0 && !(fills && filling->streaming);
    pass->first_source = vectors, pass->first_target = is_cached ? targets.size() : -1;
    for (int v = 0; is_cached && v < count; ++v)
      targets.push_back(
          {pass->to.part,
           pass->to.offset +
               (tile_width ? list_.picks[pass->first_pick + pass->picks + v].offset : 0)});
    if (!fills || filling->from.part != kScratchPart) vectors += count;
    most_picks = Max(most_picks, pass->picks), most_vectors = Max(most_vectors, count);
  }
  const int64_t count = sources.size();
  for (Pass* pass = first; pass != last; ++pass) {
    pass->first_source = pass->first_source * count / vectors + Min(most_picks + 1, count);
    if (pass->first_target >= 0)
      pass->first_target += Min(Max(most_vectors, 2 * kLineBytes / vector_bytes), targets.size());
  }
  for (auto [range, streams] :
       {std::pair(&team.sources, &sources), std::pair(&team.targets, &targets)}) {
    *range = {int64_t(streams_.size()), int64_t(streams_.size() + streams->size())};
    streams_.insert(streams_.end(), streams->begin(), streams->end());
  }
}

int64_t Teams::BytesOf(Range some) const {
  int64_t bytes = 0;
  for (int64_t i = starts_[some.begin]; i < starts_[some.end]; ++i) bytes += bursts[i].bytes;
  return bytes;
}

int64_t Teams::held_bytes() const {
  const auto bytes_of = [](const auto&... lists) {
    return ((lists.size() * sizeof lists[0]) + ...);
  };
  return bytes_of(teams, bursts, transfers, list_.picks, list_.controls, passes_, fillings_,
                  streams_, starts_);
}

}  // namespace jb
