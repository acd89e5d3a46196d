#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/formats/config_json.h"
#include "common/formats/model_tensors.h"
#include "common/formats/plain_specs.h"
#include "common/job/resolve_model.h"
#include "google/protobuf/text_format.h"
#include "tests/support/scratch.h"

namespace muster {
namespace {

using ::testing::HasSubstr;

class ModelTest : public ::testing::Test {
 protected:
  v1::ModelSpec Resolve(std::string_view model, std::string_view data = "") {
    job_.Clear();
    EXPECT_TRUE(
        google::protobuf::TextFormat::ParseFromString(absl::StrCat("model {", model, "} data {", data, "}"), &job_));
    Diagnostics diagnostics;
    ApplyModelSource(&job_, &diagnostics);
    CompleteModel(257, job_.data().seq_len(), job_.mutable_model(), &diagnostics);
    CheckModel(job_.model(), &diagnostics);
    diagnostics_.clear();
    for (const auto& fault : diagnostics.list()) absl::StrAppend(&diagnostics_, fault.key, ": ", fault.message, "\n");
    return job_.model();
  }

  // Of a repeated key the last counts, so `keys` may replace the sizes.
  absl::StatusOr<ModelConfig> ReadConfig(std::string_view model_type, std::string_view keys) {
    return ReadModelConfig(dir_.Write("config.json", absl::StrCat(R"({"model_type": ")", model_type, R"(",
        "vocab_size": 50, "hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 4, "num_attention_heads": 3,
        "num_local_experts": 9, "moe_intermediate_size": 7, )",
                                                                  keys, "}")));
  }

  ScratchDir dir_;
  v1::JobSpec job_;
  std::string diagnostics_;
};

TEST_F(ModelTest, PresetsHaveThePublishedParameterCounts) {
  const std::map<std::string, int64_t> counts = {
      {"preset: 'pangu-1.3b'", 1'366'471'680},
      {"preset: 'pangu-2.6b'", 2'625'295'360},
      {"preset: 'pangu-13b'", 12'800'870'400},
      {"preset: 'pangu-200b'", 206'861'008'896},
      {"preset: 'pengcheng-7b'", 6'632'292'352},
      {"preset: 'pengcheng-7b' vocab: 125952", 6'943'457'280},
      {"preset: 'hy-mt2-30b-a3b'", 30'064'719'872},
      {"preset: 'hy-mt2-1.8b'", 1'791'080'448},
      {"preset: 'hy-mt2-7b'", 7'504'568'320},
      {"family: FAMILY_GPT2 layers: 12 hidden: 768 heads: 12 vocab: 50257 max_positions: 1024", 124'439'808},
      {"layers: 32 hidden: 4096 heads: 32 vocab: 32000", 6'738'415'616},
  };
  for (const auto& [keys, count] : counts) {
    const v1::ModelSpec model = Resolve(keys);
    EXPECT_EQ(diagnostics_, "");
    EXPECT_EQ(CountParameters(model), count) << keys;
    int64_t listed = 0;
    for (const ModelTensor& tensor : ModelTensors(model)) {
      if (tensor.trained()) listed += tensor.shape[0] * (tensor.shape.size() == 2 ? tensor.shape[1] : 1);
    }
    EXPECT_EQ(listed, count) << keys;
  }
}

TEST_F(ModelTest, ExplicitKeysWinOverAPresetAndDerivedOnesFollowThem) {
  const v1::ModelSpec model = Resolve("preset: 'pangu-2.6b' hidden: 64 dropout: 0");
  EXPECT_EQ(model.ffn(), 256);
  EXPECT_EQ(model.head_dim(), 2);
  EXPECT_EQ(model.dropout(), 0);
  EXPECT_EQ(model.attention_dropout(), 0.1);
  EXPECT_EQ(job_.data().seq_len(), 1024);
  EXPECT_EQ(Resolve("preset: 'pangu-2.6b'", "seq_len: 2048").max_positions(), 1024);
  EXPECT_EQ(Resolve("preset: 'pengcheng-7b'", "seq_len: 8192").max_positions(), 8192);
  EXPECT_EQ(Resolve("preset: 'hy-mt2-30b-a3b' moe { top_k: 4 }").moe().experts(), 128);
}

TEST_F(ModelTest, EveryFamilySetsEveryKeyAndResolvingAgainChangesNothing) {
  for (int family = 1; family <= v1::Family_MAX; ++family) {
    const v1::ModelSpec model =
        Resolve(absl::StrCat("family: ", family, " layers: 7 hidden: 8 heads: 2 moe { experts: 3 }"));
    EXPECT_EQ(diagnostics_, "");
    for (const google::protobuf::Message* section :
         std::vector<const google::protobuf::Message*>{&model, &model.moe()}) {
      for (int index = 0; index < section->GetDescriptor()->field_count(); ++index) {
        const auto* field = section->GetDescriptor()->field(index);
        // The release's specs lack the later keys, so their absence has a meaning.
        if (field->number() > (section == &model ? 29 : 11)) continue;
        const bool optional = field->name() == "preset" || field->name() == "from" || field->name() == "rope_scaling";
        EXPECT_NE(section->GetReflection()->HasField(*section, field), optional) << field->name();
      }
    }
    std::string text;
    ASSERT_TRUE(google::protobuf::TextFormat::PrintToString(model, &text));
    EXPECT_EQ(Resolve(text).SerializeAsString(), model.SerializeAsString());
  }
}

TEST_F(ModelTest, FaultsGiveTheKeyTheValueAndTheFix) {
  const std::string sizes = "layers: 2 hidden: 12 ";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"preset: 'pangu'", "choose one of pangu-1.3b, "},
      {sizes, "model.heads: is missing"},
      {sizes + "heads: 5", "model.heads: 5 does not divide model.hidden, which is 12; use one of 1, 2, 3, 4, 6, 12"},
      {sizes + "heads: 6 kv_heads: 4",
       "model.kv_heads: 4 does not divide model.heads, which is 6; use one of 1, 2, 3, 6"},
      {sizes + "heads: 4", "model.head_dim: 3 is odd"},
      {sizes + "heads: 2 final_norm: FINAL_NORM_BEFORE_TOP_QUERY", "model.final_norm"},
      {sizes + "heads: 2 family: FAMILY_GPT2 rope_scaling {}", "model.rope_scaling: has no effect"},
      {sizes + "heads: 2 rope_scaling { low_freq_factor: 4 }", "high_freq_factor: 4 must be above"},
      {sizes + "heads: 2 rope_scaling { type: ROPE_TYPE_YARN low_freq_factor: 2 }",
       "low_freq_factor: has no effect under the type yarn"},
      {sizes + "heads: 2 rope_scaling { type: ROPE_TYPE_YARN beta_slow: 40 }", "beta_fast: 32 must be at least"},
      {sizes + "heads: 2 rope_scaling { type: ROPE_TYPE_LONGROPE short_factors: [1, 2, 3] long_factors: 1 }",
       "long_factors: has 1 values; give one for each of the 3"},
      {sizes + "heads: 2 rope_dim: 8", "model.rope_dim: 8 must be even, and at most model.head_dim, which is 6"},
      {sizes + "heads: 2 no_rope_layers: 2", "model.no_rope_layers: names block 2"},
      {sizes + "heads: 2 full_attention_layers: 1", "model.full_attention_layers: has no effect without a window"},
      {sizes + "heads: 2 qk_norm_place: QK_NORM_PLACE_HEAD", "model.qk_norm_place: has no effect"},
      {sizes + "heads: 2 kv_heads: 1 latent {}", "model.kv_heads: must be 2, as model.heads is, in latent attention"},
      {sizes + "heads: 2 moe { experts: 6 groups: 2 }", "model.moe.top_groups: is missing"},
      {sizes + "heads: 2 moe { experts: 6 groups: 4 top_groups: 1 }", "model.moe.groups: 4 does not divide"},
      {sizes + "heads: 2 moe { experts: 6 top_k: 3 groups: 3 top_groups: 1 }",
       "3 is more than the 2 experts in the top"},
      {sizes + "heads: 2 moe {}", "model.moe.experts: is missing"},
      {sizes + "heads: 2 moe { experts: 2 top_k: 3 }", "model.moe.top_k: 3 is more than the 2 experts"},
      {sizes + "heads: 2 moe { experts: 2 dense_layers: 2 }", "model.moe.dense_layers: 2 leaves none"},
      {"layers: 4096 hidden: 1048576 heads: 4096 ffn: 16777216 moe { experts: 65536 }", "the limit is 1e+15"},
  };
  for (const auto& [keys, fault] : cases) {
    Resolve(keys);
    EXPECT_THAT(diagnostics_, HasSubstr(fault));
  }
}

TEST_F(ModelTest, ReadsBothSpellingsOfRope) {
  const std::string scaling = R"("factor": 32.0, "low_freq_factor": 1, "high_freq_factor": 4,
                                 "original_max_position_embeddings": 64)";
  for (const std::string& keys :
       {R"("rope_theta": 5e5, "rope_scaling": {"type": "llama3", )" + scaling + "}",
        R"("rope_parameters": {"rope_theta": 5e5, "rope_type": "llama3", )" + scaling + "}"}) {
    const v1::ModelSpec model = Must(ReadConfig("llama", keys)).model;
    EXPECT_EQ(model.rope_theta(), 5e5);
    EXPECT_EQ(model.rope_scaling().factor(), 32);
    EXPECT_EQ(model.rope_scaling().original_max_positions(), 64);
  }
}

TEST_F(ModelTest, AnAbsentKeyMeansWhatItMeansToTransformers) {
  const v1::ModelSpec qwen = Must(ReadConfig("qwen3_moe", R"("rope_scaling": null, "sliding_window": 4096)")).model;
  EXPECT_EQ(qwen.rope_theta(), 10000);
  EXPECT_EQ(qwen.head_dim(), 8);
  EXPECT_FALSE(qwen.moe().normalize());
  const v1::ModelSpec hunyuan = Must(ReadConfig("hy_v3", R"("first_k_dense_replace": 2)")).model;
  EXPECT_EQ(hunyuan.rope_theta(), 11158840);
  EXPECT_EQ(hunyuan.head_dim(), 128);
  EXPECT_EQ(hunyuan.moe().experts(), 9);
  EXPECT_EQ(hunyuan.moe().dense_layers(), 2);
}

TEST_F(ModelTest, WeightsSayWhatTheirModelLacksAndTheFamilyAddsNothingToThem) {
  dir_.Write("model.safetensors", "");
  Must(ReadConfig("smollm3", R"("num_key_value_heads": 3, "no_rope_layers": [1, 1, 1, 1])"));
  const std::string from = absl::StrCat("from: '", dir_.path().string(), "' ");
  EXPECT_THAT(Resolve(from, "tokenizer: 'bytes'").no_rope_layers(), testing::IsEmpty());
  EXPECT_FALSE(Resolve(from + "family: FAMILY_MISTRAL", "tokenizer: 'bytes'").has_sliding_window());

  Must(ReadConfig("smollm3", R"("num_key_value_heads": 3, "no_rope_layer_interval": 2,
                                "rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 9})"));
  EXPECT_THAT(Resolve(from, "tokenizer: 'bytes'").no_rope_layers(), testing::ElementsAre(1, 3));
  EXPECT_THAT(Resolve(from + "layers: 3", "tokenizer: 'bytes'").no_rope_layers(), testing::ElementsAre(1));
  EXPECT_THAT(Resolve(from + "no_rope_layers: 0", "tokenizer: 'bytes'").no_rope_layers(), testing::ElementsAre(0));
  const auto linear = Resolve(from + "rope_scaling { type: ROPE_TYPE_LINEAR }", "tokenizer: 'bytes'").rope_scaling();
  EXPECT_THAT(linear.ShortDebugString(), testing::EndsWith(" factor: 8 type: ROPE_TYPE_LINEAR"));
}

TEST_F(ModelTest, AWindowCostsOnlyThePairsInsideIt) {
  const auto attention_flops = [&](std::string_view keys) {
    const ModelDescription model(ToArchitecture(Resolve(absl::StrCat("layers: 2 hidden: 8 heads: 2 ", keys))));
    return model.FlopsPerToken(1000) - model.FlopsPerToken(0);
  };
  const double whole = attention_flops("");
  EXPECT_EQ(attention_flops("sliding_window: 1000"), whole);
  // The pairs outside it make a triangle with 0.9 of the side.
  EXPECT_DOUBLE_EQ(attention_flops("sliding_window: 100"), whole * (1 - 0.9 * 0.9));
  EXPECT_DOUBLE_EQ(attention_flops("sliding_window: 100 full_attention_layers: 0"), whole * (1 - 0.9 * 0.9 / 2));
}

TEST_F(ModelTest, RefusesWhatItCannotComputeByName) {
  struct Case {
    std::string model_type, keys, reason;
  };
  const std::vector<Case> cases = {
      {"gemma2", R"("a": 1)", R"(model_type is "gemma2", but Muster supports only llama, gpt2)"},
      {"llama", R"("hidden_act": "relu")", "hidden_act"},
      {"llama", R"("rope_scaling": {"rope_type": "dynamic", "alpha": 9})", R"(rope_scaling.rope_type is "dynamic")"},
      {"llama", R"("rope_scaling": {"type": "longrope", "short_factor": 1})", "rope_scaling.short_factor is 1"},
      {"hunyuan_v1_dense", R"("rope_scaling": {"type": "dynamic", "factor": 2})", R"(rope_scaling.type is "dynamic")"},
      {"hunyuan_v1_dense", R"("use_cla": true)", "use_cla"},
      {"mistral", R"("layer_types": ["sliding_attention", "full_attention"])", "layer_types"},
      {"mixtral", R"("router_jitter_noise": 0.01)", "router_jitter_noise"},
      {"gemma3_text", R"("final_logit_softcapping": 30)", "final_logit_softcapping"},
      {"gemma3_text", R"("use_bidirectional_attention": true)", "use_bidirectional_attention"},
      {"gemma3_text", R"("layer_types": ["full_attention"])", "for each of the 4 blocks"},
      {"gemma3_text", R"("sliding_window_pattern": 0)", "sliding_window_pattern is 0"},
      {"gemma3_text", R"("sliding_window": null)", "sliding_window is null"},
      {"gemma3_text", R"("rope_parameters": {"sliding_attention": {"rope_type": "yarn"}})",
       "sliding_attention: rope_type"},
      {"phi3", R"("rope_scaling": {"type": "linear", "factor": 2})", R"(rope_scaling.type is "linear")"},
      {"olmo2", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {"deepseek_v3", R"("scoring_func": "softmax")", "scoring_func"},
      {"deepseek_v3", R"("moe_layer_freq": 2)", "moe_layer_freq"},
      {"llama", R"("rope_scaling": {"rope_type": "llama3"})", "rope_scaling.factor is null"},
      {"llama", R"("rope_parameters": {"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {"llama", R"("quantization_config": {"bits": 4})", "quantization_config"},
      {"llama", R"("hidden_size": "24")", "hidden_size"},
      {"llama", R"("num_attention_heads": 0)", "num_attention_heads"},
      {"llama", R"("num_hidden_layers": 2.5)", "num_hidden_layers"},
      {"llama", R"("vocab_size": null)", "vocab_size is missing"},
      {"llama", R"("num_key_value_heads": 2)", "does not divide"},
      {"llama", R"("a": )", "not valid JSON"},
      {"qwen2", R"("use_sliding_window": true)", "use_sliding_window"},
      {"qwen3", R"("layer_types": ["full_attention", "sliding_attention"])", "layer_types"},
      {"qwen3_moe", R"("decoder_sparse_step": 2)", "decoder_sparse_step"},
      {"qwen3_moe", R"("mlp_only_layers": [1])", "mlp_only_layers"},
      {"hy_v3", R"("mlp_layer_types": ["sparse", "dense", "sparse", "sparse"])", "mlp_layer_types"},
      {"gpt2", R"("activation_function": "gelu")", "activation_function"},
      {"gpt2", R"("scale_attn_by_inverse_layer_idx": true)", "scale_attn_by_inverse_layer_idx"},
      {"gpt2", R"("embd_pdrop": 0.2)", "embd_pdrop is 0.2, but Muster supports only the same value as in resid_pdrop"},
      {"muster", R"("muster": {"format_version": 2})", "format_version"},
      {"muster", R"("muster": {"format_version": 1, "model": {"layers": 2}})", "needs layers, hidden"},
  };
  for (const Case& bad : cases) {
    EXPECT_THAT(ReadConfig(bad.model_type, bad.keys), FailsWith(absl::StatusCode::kInvalidArgument, bad.reason));
  }
}

}  // namespace
}  // namespace muster
