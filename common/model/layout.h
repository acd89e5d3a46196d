// How a job is spread over ranks. The job reference describes each field.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

namespace muster {

// Each is a row of kSchedules, in schedule.h.
enum class ScheduleKind { kGPipe, kOneForwardOneBackward, kInterleaved, kZeroBubble };

// Each is a row of kMeshAxes, below.
enum class Axis { kTensor, kContext, kData, kPipeline };

struct Layout {
  int data = 1;
  int tensor = 1;
  int pipeline = 1;
  int expert = 1;
  int zero = 0;
  // 0: all replicas.
  int zero_group = 0;
  // 0: as many as `data`.
  int logical_data = 0;
  int64_t keep_gathered = 0;
  bool offload = false;
  bool sequence = false;
  bool replicate_embedding = false;
  ScheduleKind schedule = ScheduleKind::kOneForwardOneBackward;
  int virtual_stages = 1;
  std::vector<int> stage_layers;
  int micro_batch_pieces = 1;
  int context = 1;

  int SizeOf(Axis axis) const;
  // How far apart neighbours along the axis are.
  int StrideOf(Axis axis) const;
  int IndexOf(Axis axis, int rank) const { return rank / StrideOf(axis) % SizeOf(axis); }
  int world_size() const;

  // The ranks that hold the same parameters and sum their gradients, and how far apart they are.
  struct Replicas {
    int count = 1;
    int stride = 1;
  };
  Replicas replicas() const;

  // Fewer data ranks may do the work of the logical ones. They then form one ZeRO group. A group includes the
  // context ranks of each of its data ranks.
  int logical_ranks() const { return logical_data > 0 ? logical_data : data; }
  int logical_shards() const { return zero == 0 ? 1 : (zero_group > 0 ? zero_group : logical_ranks()) * context; }
  int shards() const { return logical_ranks() > data && logical_shards() > 1 ? data * context : logical_shards(); }

  // Stage s runs on pipeline rank s % pipeline.
  int stages() const { return pipeline * virtual_stages; }

  bool operator==(const Layout&) const = default;
};

struct MeshAxis {
  enum class Sums { kActivations, kGradients, kNothing };

  std::string_view name;
  int Layout::* size;
  Sums sums;
};

// From the axis whose ranks are neighbours outwards, so rank = ((stage * data + dp) * context + cp) * tensor + tp.
// REQUIRES: the axes that sum gradients stand next to each other.
inline constexpr std::array kMeshAxes = {MeshAxis{"tp", &Layout::tensor, MeshAxis::Sums::kActivations},
                                         MeshAxis{"cp", &Layout::context, MeshAxis::Sums::kGradients},
                                         MeshAxis{"dp", &Layout::data, MeshAxis::Sums::kGradients},
                                         MeshAxis{"stage", &Layout::pipeline, MeshAxis::Sums::kNothing}};

inline int Layout::SizeOf(Axis axis) const { return this->*kMeshAxes[static_cast<size_t>(axis)].size; }

inline int Layout::StrideOf(Axis axis) const {
  int stride = 1;
  for (size_t inner = 0; inner < static_cast<size_t>(axis); ++inner) stride *= this->*kMeshAxes[inner].size;
  return stride;
}

inline int Layout::world_size() const {
  int ranks = 1;
  for (const MeshAxis& axis : kMeshAxes) ranks *= this->*axis.size;
  return ranks;
}

inline Layout::Replicas Layout::replicas() const {
  Replicas replicas;
  for (size_t axis = kMeshAxes.size(); axis-- > 0;) {
    if (kMeshAxes[axis].sums != MeshAxis::Sums::kGradients) continue;
    replicas = {replicas.count * this->*kMeshAxes[axis].size, StrideOf(static_cast<Axis>(axis))};
  }
  return replicas;
}

}  // namespace muster
