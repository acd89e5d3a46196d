#include "common/job/check_attention.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/field_value.h"
#include "common/base/json.h"
#include "common/formats/families.h"
#include "common/formats/plain_specs.h"

namespace muster {
namespace {

void RefuseIdleKeys(const v1::ModelSpec& model, Diagnostics* diagnostics) {
  const auto refuse = [&](std::initializer_list<std::string_view> keys, std::string_view why) {
    for (const std::string_view key : keys) {
      if (CountValues(model, *v1::ModelSpec::descriptor()->FindFieldByName(key)) == 0) continue;
      diagnostics->Add(absl::StrCat("model.", key), absl::StrCat("has no effect ", why));
    }
  };
  if (model.positions() != v1::POSITIONS_ROPE && !model.has_latent()) {
    refuse({"rope_scaling", "sliding_rope_theta", "no_rope_layers", "rope_dim", "rope_interleaved"},
           "with learned positions; remove it, or set model.positions to rope");
  }
  if (!model.has_sliding_window()) {
    refuse({"full_attention_layers", "sliding_rope_theta"}, "without a window; remove it, or set model.sliding_window");
  }
  if (!model.qk_norm()) refuse({"qk_norm_place"}, "without the norms; remove it, or set model.qk_norm to true");
}

void CheckBlockLists(const v1::ModelSpec& model, Diagnostics* diagnostics) {
  for (const auto& [key, blocks] : {std::pair{"model.full_attention_layers", &model.full_attention_layers()},
                                    {"model.no_rope_layers", &model.no_rope_layers()}}) {
    if (blocks->empty() || std::ranges::max(*blocks) < model.layers()) continue;
    diagnostics->Add(key, absl::StrFormat("names block %d, but the %d layers are numbered from 0; remove it",
                                          std::ranges::max(*blocks), model.layers()));
  }
}

void CheckRopeScaling(const v1::ModelSpec& model, const RopeScaling& scaling, Diagnostics* diagnostics) {
  const v1::RopeScaling& given = model.rope_scaling();
  const auto add = [&](std::string_view key, const std::string& message) {
    diagnostics->Add(absl::StrCat("model.rope_scaling.", key), message);
  };
  for (const google::protobuf::FieldDescriptor* field : FieldsOf(*v1::RopeScaling::descriptor())) {
    if (CountValues(given, *field) == 0 || RopeTypeTakes(given.type(), field->name())) continue;
    add(field->name(), absl::StrCat("has no effect under the type ", EnumName(given.type()),
                                    "; remove it, or change model.rope_scaling.type"));
  }
  if (scaling.type == RopeType::kLlama3 && scaling.high_freq_factor <= scaling.low_freq_factor) {
    add("high_freq_factor", absl::StrFormat("%g must be above low_freq_factor, which is %g", scaling.high_freq_factor,
                                            scaling.low_freq_factor));
  }
  if (scaling.type == RopeType::kYarn && scaling.beta_fast < scaling.beta_slow) {
    add("beta_fast",
        absl::StrFormat("%g must be at least beta_slow, which is %g", scaling.beta_fast, scaling.beta_slow));
  }
  if (scaling.type == RopeType::kYarn && model.rope_theta() <= 1) {
    diagnostics->Add("model.rope_theta", absl::StrFormat("%g must be above 1 under yarn", model.rope_theta()));
  }
  if (scaling.type != RopeType::kLongRope) return;
  const int pairs = (model.has_rope_dim() ? model.rope_dim() : model.head_dim()) / 2;
  for (const auto& [key, size] :
       {std::pair{"short_factors", given.short_factors_size()}, {"long_factors", given.long_factors_size()}}) {
    if (size != pairs)
      add(key, absl::StrFormat("has %d values; give one for each of the %d rotated pairs of a head", size, pairs));
  }
}

void CheckLatentAttention(const v1::ModelSpec& model, Diagnostics* diagnostics) {
  if (std::min({model.latent().kv_rank(), model.latent().value_dim(), model.rope_dim()}) < 1) {
    return diagnostics->Add("model.latent", "needs kv_rank, value_dim and model.rope_dim of at least 1");
  }
  const auto require = [&](bool holds, const char* key, const std::string& value) {
    if (!holds) diagnostics->Add(key, absl::StrCat("must be ", value, " in latent attention"));
  };
  require(model.kv_heads() == model.heads(), "model.kv_heads", absl::StrCat(model.heads(), ", as model.heads is,"));
  require(model.rope_dim() != model.head_dim(), "model.head_dim",
          absl::StrCat("above model.rope_dim, which is ", model.rope_dim(), ","));
  require(model.positions() == v1::POSITIONS_ROPE, "model.positions", "rope");
  require(!model.qk_norm(), "model.qk_norm", "false");
  require(!model.top_query(), "model.top_query", "false");
}

}  // namespace

void CheckAttentionKeys(const v1::ModelSpec& model, Diagnostics* diagnostics) {
  RefuseIdleKeys(model, diagnostics);
  CheckBlockLists(model, diagnostics);
  if (model.rope_dim() % 2 != 0 || model.rope_dim() > model.head_dim()) {
    diagnostics->Add("model.rope_dim", absl::StrFormat("%d must be even, and at most model.head_dim, which is %d",
                                                       model.rope_dim(), model.head_dim()));
  }
  if (model.has_latent()) CheckLatentAttention(model, diagnostics);
  if (const Architecture shape = ToArchitecture(model); shape.rope_scaling && !shape.learned_positions) {
    CheckRopeScaling(model, *shape.rope_scaling, diagnostics);
  }
}

}  // namespace muster
