#include "move/gather/teams.h"

#include <algorithm>
#include <cstdlib>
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
  std::vector<const Burst*> TakeTeam(int first) {
    std::vector<const Burst*> team;
    for (std::map<int, double> shared = {{first, 0}}; !shared.empty();) {
      const auto most = std::max_element(shared.begin(), shared.end(),
                                         [](auto a, auto b) { return a.second < b.second; });
      const int next = most->first;
      team.push_back(&bursts_[next]);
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
    parts.push_back({readable, table.loops[0].strides[i]});
  }
  return parts;
}

int64_t PortionSteps(const std::vector<const Burst*>& team, int64_t stride,
                     const PassPlanner& planner, bool prefetches, bool streaming) {
  const Tuning& tuning = planner.tuning;
  const int64_t bytes = team[0]->bytes, unrolled = team[0]->unrolled;
  // The prefetches run a portion ahead, and streamed runs must be long.
  if (!unrolled)
    return Max(tuning.lead_bytes * (streaming ? kLeadRange : 1) / bytes,
               team[0]->shortest < kLongCopyBytes ? kGatheredSteps : 1);
  // What is prefetched needs room in the cache too.
  int64_t most = tuning.portion_bytes / (planner.support.vector_bytes << prefetches);
  // Lines that are a multiple of a page apart share a set of the cache, which has room for few.
  most = Min(most, kGatheredSteps * kSetBytes / std::gcd(stride * unrolled, kSetBytes));
  // A short burst has to fit the scratch.
  for (const Burst* burst : team)
    most = Min(most, kScratchBytes * 2 / 3 / (burst->bytes * unrolled));
  return std::clamp<int64_t>(most, 2, kMostGatheredSteps) * unrolled;
}

Place PlaceIn(const Table& table, int part, int64_t offset) {
  if (part == kPadding) return {part, 0, 0, 0};
  return {part, offset, table.loops[0].strides[part], table.loops[1].strides[part]};
}

}  // namespace

// The lines and the parts that a team meets.
struct Teams::Uses {
  const Team& team;
  int64_t vector_bytes;
  std::vector<Access> lines = {};
  std::map<int, int> anchors = {};
  std::set<std::pair<int, int64_t>> seen = {};
};

Teams::Teams(const Kernels& kernels, const Tuning& tuning, const Mapping& mapping,
             const Table& table, bool streaming)
    : prefetches_(mapping.result_bytes >= tuning.prefetch_bytes) {
  std::vector<Burst> all;
  std::vector<Transfer> transfers;
  const std::vector<int64_t>& strides = table.loops[0].strides;
  int64_t bytes = 0;
  for (const auto& [target, offset, transfer] : table.entries) {
    const int64_t next = transfers.size();
    if (all.empty() || all.back().target != target ||
        all.back().offset + all.back().bytes != offset ||
        all.back().bytes + transfer.bytes > tuning.burst_bytes)
      all.push_back({{}, target, offset, 0, {next, next}});
    Burst& burst = all.back();
    burst.bytes += transfer.bytes, bytes += transfer.bytes, ++burst.transfers.end;
    burst.shortest = Min(burst.shortest, transfer.bytes);
    burst.one_run = burst.transfers.size() == 1 && strides[target] == burst.bytes &&
                    (transfer.source == kPadding || strides[transfer.source] == burst.bytes);
    transfers.push_back(transfer);
  }
  for (const Table::Loop& loop : table.loops) bytes *= loop.extent;
  const PassPlanner planner = {kernels.SupportedSwizzles(ActiveFeatures()), tuning,
                               PartsOf(mapping, table), transfers, table.loops[0].extent};
  planner.Plan(all, bytes >= tuning.tiled_table_bytes);
  burst_count = all.size(), first_target = all[0].target;

  Sharing sharing(all, transfers, table.loops[0]);
  for (size_t first = 0; first < all.size(); first += all[first].planes) {
    if (!sharing.IsTaken(first)) AddTeam(sharing.TakeTeam(first), table, planner, streaming);
  }
  control_indices_.clear();
}

void Teams::AddTeam(const std::vector<const Burst*>& bursts, const Table& table,
                    const PassPlanner& planner, bool streaming) {
  const int64_t stride = table.loops[0].strides[bursts[0]->target], unrolled = bursts[0]->unrolled;
  Team& team = teams.emplace_back();
  team.steps = PortionSteps(bursts, stride, planner, prefetches_, streaming);
  const int64_t steps = Min(team.steps + team.steps / 2, table.loops[0].extent);
  team.rows = unrolled ? 1 : Max(team.steps / steps, 1), team.unrolled = Max(unrolled, 1);
  team.passes.begin = passes_.size(), team.anchors.begin = anchors_.size();
  team.first_vector = vectors_.size(), team.first_access = accesses_.size();
  Uses uses = {team, planner.support.vector_bytes};
  written_.push_back(written_.back());
  for (const Burst* burst : bursts) {
    const int64_t planes = burst->planes, bytes = burst->bytes;
    written_.back() += planes * bytes;
    Place to = PlaceIn(table, burst->target, burst->offset);
    int64_t plane_stride = burst[planes > 1].offset - burst->offset;
    const bool adjoins = to.step_stride == bytes;
    const int64_t row_bytes = steps * bytes, plane_bytes = team.rows * row_bytes;
    // Long runs stream by themselves.
    const bool streams = streaming && adjoins && !burst->one_run && row_bytes >= kLongCopyBytes &&
                         bytes < burst->transfers.size() * kLongCopyBytes &&
                         planes * plane_bytes <= kScratchBytes;
    const bool buffered = streams || (unrolled && planner.IsShort(*burst));
    if (buffered) to = {kScratchPart, 0, bytes, row_bytes}, plane_stride = plane_bytes;
    const auto place_of = [&](int64_t index) {
      const int64_t offset = burst->drafts[index].offset, each = unrolled * bytes;
      Place place = to;
      return place.offset += offset / each * plane_stride + offset % each, place;
    };
    for (int64_t i = 0, count = 1; i < int64_t(burst->drafts.size()); i += count) {
      const int shape = i < burst->tiled ? burst->shape : 0, before = vectors_.size();
      count = kTileShapes[shape].vectors;
      for (int64_t row = 0; row < count; ++row) {
        const Place held = {kScratchPart, kScratchBytes + row * kTileRowBytes, 0, 0};
        AddVector(burst->drafts[i + row], shape ? held : place_of(i), table, uses);
      }
      for (int64_t row = 0; shape && row < count; ++row)
        Use(place_of(i + row), uses.vector_bytes, nullptr, uses);
      const bool joins = int64_t(passes_.size()) > team.passes.begin && passes_.back().vectors &&
                         !passes_.back().tile_shape && !shape;
      (joins ? passes_.back() : passes_.emplace_back(Pass{0, shape})).vectors +=
          vectors_.size() - before;
    }
    Place at = to;
    for (int64_t i = burst->transfers.begin; !unrolled && i < burst->transfers.end; ++i) {
      const auto [source, offset, length] = planner.transfers[i];
      passes_.push_back({0, 0, at, PlaceIn(table, source, offset), length, streaming && !buffered});
      at.offset += length;
    }
    for (int64_t plane = 0; buffered && plane < planes; ++plane, to.offset += plane_bytes) {
      const Place target = PlaceIn(table, burst->target, burst[plane].offset);
      passes_.push_back({0, 0, target, to, bytes, streams});
    }
  }
  team.passes.end = passes_.size(), team.anchors.end = anchors_.size();
  team.first_prefetch = accesses_.size();
  AddPrefetches(team, uses.lines, planner.tuning);
}

// Picks that are too many, or that have another stride, are added to those before.
void Teams::AddVector(const Draft& draft, const Place& to, const Table& table, Uses& uses) {
  const std::vector<int64_t>& strides = table.loops[0].strides;
  const int loaded = draft.swizzle == Swizzle::kBytesOfGranule ? kGranuleBytes : uses.vector_bytes;
  auto load = draft.loads.begin();
  do {
    const auto first = load;
    for (; load != draft.loads.end() && load - first < kMostPicks &&
           strides[load->source] == strides[first->source];
         ++load)
      Use(PlaceIn(table, load->source, load->offset), loaded, &load->control, uses);
    vectors_.push_back({draft.swizzle, 0, int(load - first), first != draft.loads.begin()});
    Use(to, uses.vector_bytes, nullptr, uses);
  } while (load != draft.loads.end());
}

void Teams::Use(const Place& place, int64_t bytes, const Control* control, Uses& uses) {
  const int64_t stride = place.step_stride * uses.team.unrolled;
  Access& access = accesses_.emplace_back(Access{place.offset, stride, 0, 0});
  if (control) {
    const std::string key(std::begin(control->bytes), std::end(control->bytes));
    access.control = control_indices_.try_emplace(key, controls_.size()).first->second;
    if (access.control == int(controls_.size())) controls_.push_back(*control);
  }
  if (place.part == kScratchPart) return void(access.stride = stride ? stride : uses.vector_bytes);
  const auto [anchor, is_new] = uses.anchors.try_emplace(place.part, uses.anchors.size());
  if (is_new) anchors_.push_back(place);
  access.base = 2 * anchor->second + 1;
  access.offset -= anchors_[uses.team.anchors.begin + anchor->second].offset;
  for (const int64_t at : {int64_t{0}, Min(bytes, ShareOfLine(stride)) - 1}) {
    if (prefetches_ &&
        uses.seen.insert({place.part, (place.offset + at) / ShareOfLine(stride)}).second)
      uses.lines.emplace_back(access).offset += at;
  }
}

// Each vector prefetches its share of the team's lines, which are first used a little later.
void Teams::AddPrefetches(const Team& team, const std::vector<Access>& lines,
                          const Tuning& tuning) {
  const int64_t count = lines.size(), total = vectors_.size() - team.first_vector;
  int64_t lead = 0;
  for (int64_t i = 0; i < total; ++i) {
    PickedVector& vector = vectors_[team.first_vector + i];
    vector.prefetches = (i + 1) * count / total - i * count / total;
    lead = Max(lead, vector.picks);
  }
  lead = Min(lead + CeilDiv(tuning.lead_bytes * team.unrolled, team.steps * kLineBytes), count);
  for (int64_t i = lead; i < lead + count; ++i)
    accesses_.emplace_back(lines[i % count]).base += i >= count;
}

int64_t Teams::held_bytes() const {
  const auto bytes_of = [](const auto&... lists) {
    return ((lists.size() * sizeof lists[0]) + ...);
  };
  return bytes_of(teams, passes_, vectors_, accesses_, controls_, anchors_, written_);
}

}  // namespace jb
