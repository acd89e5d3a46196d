#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <filesystem>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/safetensors.h"
#include "common/formats/save_point.h"
#include "common/job/resolve_model.h"
#include "google/protobuf/text_format.h"
#include "tests/support/scratch.h"
#include "worker/engine/weights/draft_folder.h"
#include "worker/engine/weights/export.h"
#include "worker/engine/weights/float_types.h"
#include "worker/engine/weights/open_weights.h"

namespace muster {
namespace {

namespace fs = std::filesystem;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Weights = std::map<std::string, std::vector<float>>;

v1::ModelSpec TinyModel(std::string_view keys) {
  v1::ModelSpec model;
  EXPECT_TRUE(google::protobuf::TextFormat::MergeFromString(
      absl::StrCat("layers: 2 hidden: 12 heads: 2 ffn: 10 ", keys), &model));
  Diagnostics diagnostics;
  CompleteModel(257, 7, &model, &diagnostics);
  CheckModel(model, &diagnostics);
  EXPECT_TRUE(diagnostics.empty()) << diagnostics.list().front().message;
  return model;
}

Weights RandomWeights(const v1::ModelSpec& model) {
  std::mt19937 random(3);
  Weights weights;
  for (const ModelTensor& tensor : ModelTensors(model)) {
    std::vector<float>& values = weights[tensor.name()];
    values.resize(ElementCount(tensor.shape));
    // Exact in every type.
    for (float& value : values) value = static_cast<float>(random() % 255) / 64 - 2;
  }
  return weights;
}

std::vector<float> ReadSlice(Source& source, const Slice& need) {
  std::vector<float> values(need.flat_size);
  FillPlan plan({need});
  for (const Piece& piece : plan.Take(source.slices())) CopyPiece(piece, source, values.data());
  EXPECT_TRUE(plan.complete()) << need.name;
  return values;
}

Weights ReadAll(Source& source, const v1::ModelSpec& model) {
  Weights weights;
  for (const ModelTensor& tensor : ModelTensors(model)) {
    weights[tensor.name()] = ReadSlice(source, WholeTensor(tensor.name(), tensor.shape));
  }
  return weights;
}

// The last dim is halved, and each half is cut into flat ranges, as under tensor parallelism with ZeRO.
Slice ShareOf(const ModelTensor& tensor, int rank, int ranks) {
  Slice box = WholeTensor(tensor.name(), tensor.shape);
  const int64_t half = tensor.shape.back() / 2;
  box.box_start.back() = rank % 2 == 0 ? 0 : half;
  box.box_size.back() = rank % 2 == 0 ? half : tensor.shape.back() - half;
  box.flat_size = ElementCount(box.box_size);
  const int64_t start = box.flat_size * (rank / 2) / (ranks / 2);
  return SubSlice(box, start, box.flat_size * (rank / 2 + 1) / (ranks / 2) - start);
}

std::vector<float> ValuesOf(const Weights& weights, const Slice& slice) {
  std::vector<float> values;
  for (const Run& run : LogicalRuns(slice)) {
    const auto first = weights.at(slice.name).begin() + run.from;
    values.insert(values.end(), first, first + run.size);
  }
  return values;
}

std::vector<std::string> NamesIn(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

class WeightsTest : public ::testing::Test {
 protected:
  fs::path WriteCheckpoint(const v1::ModelSpec& model, const Weights& weights, int ranks = 4) {
    v1::Manifest manifest;
    manifest.set_format_version(kCheckpointFormatVersion);
    *manifest.mutable_point() = v1::MakeSavePoint(1, 5);
    *manifest.mutable_spec()->mutable_model() = model;
    manifest.mutable_spec()->mutable_data()->set_tokenizer(tokenizer_);
    manifest.mutable_spec()->mutable_data()->set_eod_id(256);
    *manifest.mutable_spec()->mutable_data()->mutable_chat() = chat_;
    const fs::path folder = CheckpointPath(dir_ / "run", manifest.point());
    for (int rank = 0; rank < ranks; ++rank) {
      v1::Shard& shard = *manifest.add_shards();
      std::vector<StoredTensor> stored;
      std::string data;
      for (const ModelTensor& tensor : ModelTensors(model)) {
        const Slice share = ShareOf(tensor, rank, ranks);
        const std::vector<float> values = ValuesOf(weights, share);
        const std::string_view bytes(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
        for (const std::string_view prefix : {"", "optimizer.m."}) {
          v1::Slice& slice = *shard.add_slices() = ToProto(share);
          slice.set_name(absl::StrCat(prefix, share.name));
          slice.set_byte_offset(std::ssize(data));
          slice.set_checksum(Checksum(bytes));
          stored.push_back({slice.name(), "F32", {share.flat_size}, std::ssize(data), std::ssize(bytes)});
          data += bytes;
        }
      }
      const std::string header = FormatSafetensorsHeader(stored);
      shard.set_file(absl::StrCat("rank-", rank, ".safetensors"));
      shard.set_bytes(std::ssize(header) + std::ssize(data));
      shard.set_header_bytes(std::ssize(header));
      shard.set_header_checksum(Checksum(header));
      dir_.Write(folder / shard.file(), header + data);
    }
    dir_.Write(folder / kManifestFile, FormatManifest(manifest));
    dir_.Write(folder / kMarkerFile, "");
    return folder;
  }

  absl::StatusOr<v1::ExportResult> ExportTo(const fs::path& to, v1::Precision precision = v1::PRECISION_FP32,
                                            int64_t max_file_bytes = 0, const fs::path& from = "run") {
    v1::ExportRequest request;
    request.set_checkpoint((dir_ / from).string());
    request.set_to((dir_ / to).string());
    request.set_precision(precision);
    request.set_max_file_bytes(max_file_bytes);
    return Export(request);
  }

  // Resolves a job that starts from the folder. Its faults go to `faults_`.
  v1::JobSpec JobFrom(const fs::path& from, std::string_view keys = "") {
    v1::JobSpec spec;
    EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(keys, &spec));
    spec.mutable_model()->set_from((dir_ / from).string());
    Diagnostics diagnostics;
    ApplyModelSource(&spec, &diagnostics);
    if (diagnostics.empty()) CompleteModel(257, 7, spec.mutable_model(), &diagnostics);
    diagnostics_.clear();
    for (const auto& fault : diagnostics.list()) absl::StrAppend(&diagnostics_, fault.key, ": ", fault.message, "\n");
    return spec;
  }

  ScratchDir dir_;
  std::string tokenizer_ = "bytes";
  v1::ChatSpec chat_;
  std::string diagnostics_;
};

struct RoundTrip {
  std::string keys;
  // Empty if transformers has no such class.
  std::string model_type;
};

class RoundTripTest : public WeightsTest, public ::testing::WithParamInterface<RoundTrip> {};

TEST_P(RoundTripTest, AnExportReadsBackAsTheSameModelInAnySlices) {
  const v1::ModelSpec model = TinyModel(GetParam().keys);
  const Weights weights = RandomWeights(model);
  WriteCheckpoint(model, weights);
  for (const v1::Precision precision : {v1::PRECISION_FP32, v1::PRECISION_BF16, v1::PRECISION_FP16}) {
    const std::string to = absl::StrCat("out", precision);
    const v1::ExportResult result = Must(ExportTo(to, precision, precision == v1::PRECISION_FP32 ? 0 : 9000));
    EXPECT_EQ(result.loads_in_transformers(), !GetParam().model_type.empty());
    EXPECT_EQ(result.step(), 5);
    const OutsideFormat* format = Must(DescribeWeights(dir_ / to)).config.format;
    EXPECT_EQ(format == nullptr ? "" : format->model_type, GetParam().model_type);

    const v1::JobSpec job = JobFrom(to);
    ASSERT_EQ(diagnostics_, "");
    EXPECT_EQ(job.data().tokenizer(), "bytes");
    EXPECT_EQ(CountParameters(job.model()), result.parameters());
    const auto source = Must(OpenWeights(job.model()));
    ASSERT_EQ(ReadAll(*source, model), weights);
    for (const ModelTensor& tensor : ModelTensors(model)) {
      const Slice share = ShareOf(tensor, 3, 6);
      ASSERT_EQ(ReadSlice(*source, share), ValuesOf(weights, share)) << share.name;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    Families, RoundTripTest,
    ::testing::ValuesIn(std::vector<RoundTrip>{
        {"kv_heads: 1 rope_scaling { factor: 4 }", "llama"},
        {"family: FAMILY_GPT2", "gpt2"},
        {"family: FAMILY_GPT2 activation: ACTIVATION_FAST_GELU tie_embeddings: false", "gpt2"},
        {"family: FAMILY_QWEN2 tie_embeddings: true", "qwen2"},
        {"family: FAMILY_QWEN3 head_dim: 4", "qwen3"},
        {"family: FAMILY_QWEN3_MOE moe { experts: 3 top_k: 2 ffn: 5 dense_layers: 1 balance_loss_weight: 0.1 }",
         "qwen3_moe"},
        {"family: FAMILY_HY_V3 moe { experts: 3 top_k: 2 ffn: 5 shared_experts: 2 }", "hy_v3"},
        {"family: FAMILY_HUNYUAN_V1_DENSE", "hunyuan_v1_dense"},
        {"family: FAMILY_MIXTRAL moe { experts: 3 ffn: 5 }", "mixtral"},
        {"family: FAMILY_GEMMA3_TEXT full_attention_layers: 1 attention_scale: 0.25", "gemma3_text"},
        {"family: FAMILY_PHI3 kv_heads: 1 head_dim: 6 rope_dim: 4", "phi3"},
        {"family: FAMILY_OLMO2", "olmo2"},
        {"family: FAMILY_DEEPSEEK_V3 head_dim: 6 attention_scale: 0.5 rope_scaling { type: ROPE_TYPE_YARN }",
         "deepseek_v3"},
        {"sliding_window: 3", "mistral"},
        {"sliding_window: 3 full_attention_layers: 0 no_rope_layers: 1", "smollm3"},
        {"norm_place: NORM_PLACE_BEFORE embedding_scale: 1", "llama"},
        {"family: FAMILY_GEMMA3_TEXT embedding_scale: 2", ""},
        {"family: FAMILY_DEEPSEEK_V3 head_dim: 6 attention_scale: 0.5", ""},
        {"qk_norm: true", "qwen3"},
        {"family: FAMILY_PANGU final_norm: FINAL_NORM_BEFORE_TOP_QUERY", ""},
        {"family: FAMILY_PENGCHENG", ""},
        {"family: FAMILY_GPT2 moe { experts: 2 }", ""},
        {"family: FAMILY_GPT2 kv_heads: 1", ""},
        {"family: FAMILY_HY_V3 moe { experts: 2 shared_experts: 0 }", ""},
    }),
    [](const auto& info) { return std::to_string(info.index); });

TEST_F(WeightsTest, ANewRunTakesTheWeightsOfACheckpointButNotItsMoments) {
  const v1::ModelSpec model = TinyModel("");
  const fs::path checkpoint = WriteCheckpoint(model, RandomWeights(model));
  const v1::JobSpec job = JobFrom("run");
  EXPECT_EQ(job.model().from(), checkpoint);
  const auto source = Must(OpenWeights(job.model()));
  EXPECT_TRUE(std::ranges::all_of(source->slices(), IsWeight));
  EXPECT_EQ(ReadAll(*source, model), RandomWeights(model));
  EXPECT_EQ(Must(OpenCheckpoint(checkpoint)).source->slices().size(), 2 * source->slices().size());
}

TEST_F(WeightsTest, AFlippedByteAnywhereInAShardIsCaughtEvenByAPartialRead) {
  const v1::ModelSpec model = TinyModel("layers: 1 vocab: 3");
  const fs::path checkpoint = WriteCheckpoint(model, RandomWeights(model), 2);
  const fs::path shard = checkpoint / "rank-1.safetensors";
  const std::string sound = Must(ReadFile(shard));
  const auto read_one_element_of_each = [&] {
    const OpenedCheckpoint opened = Must(OpenCheckpoint(checkpoint));
    float value = 0;
    for (size_t index = 0; index < opened.source->slices().size(); ++index) opened.source->Read(index, 1, {&value, 1});
  };
  read_one_element_of_each();
  for (size_t at = 0; at < sound.size(); at += 37) {
    std::string damaged = sound;
    damaged[at] ^= 1;
    dir_.Write(shard, damaged);
    ASSERT_THAT(read_one_element_of_each, ::testing::ThrowsMessage<std::runtime_error>(HasSubstr(shard.string())))
        << at;
  }
  dir_.Write(shard, sound.substr(0, sound.size() - 1));
  EXPECT_THAT(OpenCheckpoint(checkpoint), FailsWith(absl::StatusCode::kDataLoss, shard.string()));
  fs::remove(shard);
  EXPECT_THAT(OpenCheckpoint(checkpoint), FailsWith(absl::StatusCode::kNotFound, "rank-1.safetensors is missing"));
}

TEST_F(WeightsTest, AnOpenCheckpointHoldsItsLockAndOneShard) {
  const v1::ModelSpec model = TinyModel("layers: 1");
  const fs::path checkpoint = WriteCheckpoint(model, RandomWeights(model), 40);
  const Fd retention = Must(OpenFile(checkpoint / kManifestFile, O_RDONLY));
  const size_t descriptors = NamesIn("/proc/self/fd").size();
  {
    const OpenedCheckpoint opened = Must(OpenCheckpoint(checkpoint));
    EXPECT_EQ(ReadAll(*opened.source, model), RandomWeights(model));
    EXPECT_EQ(NamesIn("/proc/self/fd").size(), descriptors + 2);
    EXPECT_NE(flock(retention.get(), LOCK_EX | LOCK_NB), 0);
  }
  EXPECT_EQ(flock(retention.get(), LOCK_EX | LOCK_NB), 0);
}

TEST_F(WeightsTest, WeightsThatDoNotFitTheJobAreFaults) {
  const v1::ModelSpec model = TinyModel("");
  WriteCheckpoint(model, RandomWeights(model));
  Must(ExportTo("out"));
  JobFrom("typo");
  EXPECT_THAT(diagnostics_, HasSubstr("typo does not exist"));
  JobFrom("run", "model { ffn: 11 }");
  EXPECT_THAT(diagnostics_, HasSubstr("layers.0.mlp.gate.weight has the shape [10, 12], but the model needs [11, 12]"));
  JobFrom("out", "model { vocab: 200 }");
  EXPECT_THAT(diagnostics_,
              HasSubstr("model.embed_tokens.weight has the shape [257, 12], but the model needs [200, 12]"));
  JobFrom("out", "model { layers: 3 }");
  EXPECT_THAT(diagnostics_, HasSubstr("model.layers.2.input_layernorm.weight is missing"));
  JobFrom("run", "model { preset: 'pangu-1.3b' }");
  EXPECT_THAT(diagnostics_, HasSubstr("pangu-1.3b has 16 layers"));

  std::string config = Must(ReadFile(dir_ / "out/config.json"));
  config.replace(config.find("false", config.find("tie_word_embeddings")), 5, "true");
  dir_.Write("out/config.json", config);
  JobFrom("out");
  EXPECT_THAT(diagnostics_, HasSubstr("its head differs from its embedding table"));
}

TEST_F(WeightsTest, ALargerVocabularyGetsTheSameMeanRowsFromAnySlices) {
  const v1::ModelSpec model = TinyModel("");
  Weights expected = RandomWeights(model);
  WriteCheckpoint(model, expected);
  Must(ExportTo("out"));
  for (const char* name : {"embedding.weight", "head.weight"}) {
    std::vector<float>& table = expected[name];
    std::vector<double> sums(12);
    for (size_t at = 0; at < table.size(); ++at) sums[at % 12] += table[at];
    for (int at = 0; at < 3 * 12; ++at) table.push_back(static_cast<float>(sums[at % 12] / 257));
  }
  for (const char* from : {"run", "out"}) {
    const v1::ModelSpec grown = JobFrom(from, "model { vocab: 260 }").model();
    ASSERT_EQ(diagnostics_, "");
    const auto source = Must(OpenWeights(grown));
    EXPECT_EQ(ReadAll(*source, grown), expected);
    const Slice share = ShareOf(ModelTensors(grown).front(), 5, 6);
    EXPECT_EQ(ReadSlice(*source, share), ValuesOf(expected, share));
  }
}

TEST_F(WeightsTest, AnIndexCannotNameAFileOutsideItsFolder) {
  const v1::ModelSpec model = TinyModel("");
  WriteCheckpoint(model, RandomWeights(model));
  Must(ExportTo("out"));
  fs::rename(dir_ / "out/model.safetensors", dir_ / "model.safetensors");
  for (const std::string& name : {std::string("../model.safetensors"), (dir_ / "model.safetensors").string()}) {
    dir_.Write("out/model.safetensors.index.json", absl::StrCat(R"({"weight_map": {"a": ")", name, R"("}})"));
    JobFrom("out");
    EXPECT_THAT(diagnostics_, HasSubstr("which is not a file of its own folder"));
  }
}

TEST_F(WeightsTest, ExportSplitsAtTheFileSizeAndReportsWhatItWrote) {
  const v1::ModelSpec model = TinyModel("");
  WriteCheckpoint(model, RandomWeights(model));
  const v1::ExportResult result = Must(ExportTo("new/out/", v1::PRECISION_FP32, 14000));
  EXPECT_EQ(result.path(), fs::canonical(dir_ / "new/out"));
  EXPECT_THAT(result.files(), ::testing::UnorderedElementsAreArray(NamesIn(result.path())));
  EXPECT_THAT(result.files(), Contains("model.safetensors.index.json"));
  int64_t bytes = 0;
  for (const std::string& name : result.files()) {
    const auto size = static_cast<int64_t>(fs::file_size(dir_ / "new/out" / name));
    bytes += size;
    EXPECT_TRUE(size <= 14000 || !name.ends_with(".safetensors")) << name;
  }
  EXPECT_EQ(result.bytes(), bytes);
  Must(ExportTo("joined", v1::PRECISION_FP32, 0, "new/out"));
  EXPECT_EQ(ReadAll(*Must(OpenWeights(JobFrom("joined").model())), model), RandomWeights(model));
}

TEST_F(WeightsTest, ExportReplacesNothingAndLeavesNothingWhenItFails) {
  const v1::ModelSpec model = TinyModel("");
  Weights weights = RandomWeights(model);
  weights["head.weight"].back() = 1e5;
  WriteCheckpoint(model, weights);
  dir_.Write("mine/notes.txt", "keep");
  fs::create_directory(dir_ / "empty");
  EXPECT_THAT(ExportTo("mine"), FailsWith(absl::StatusCode::kInvalidArgument, "it holds notes.txt"));
  EXPECT_THAT(ExportTo("mine/notes.txt"), FailsWith(absl::StatusCode::kInvalidArgument, "is a file"));
  for (const char* to : {"out", "empty"}) {
    EXPECT_THAT(ExportTo(to, v1::PRECISION_FP16), FailsWith(absl::StatusCode::kOutOfRange, "lm_head.weight"));
  }
  EXPECT_THAT(NamesIn(dir_.path()), ElementsAre("empty", "mine", "run"));
  EXPECT_THAT(NamesIn(dir_ / "mine"), ElementsAre("notes.txt"));
  EXPECT_THAT(NamesIn(dir_ / "empty"), IsEmpty());
}

TEST_F(WeightsTest, ExportClearsWhatAKilledOneLeftButNotWhatALiveOneWrites) {
  const v1::ModelSpec model = TinyModel("");
  WriteCheckpoint(model, RandomWeights(model));
  dir_.Write(".out.muster-draft/model.safetensors", "half");
  dir_.Write("empty/.muster-draft/model-00001-of-00009.safetensors", "half");
  for (const char* to : {"out", "empty"}) {
    Must(ExportTo(to));
    EXPECT_THAT(NamesIn(dir_ / to), ElementsAre("config.json", "generation_config.json", "model.safetensors",
                                                "tokenizer.json", "tokenizer_config.json"));
  }
  const auto live = Must(DraftFolder::Start(dir_ / "busy"));
  EXPECT_THAT(ExportTo("busy"), FailsWith(absl::StatusCode::kFailedPrecondition, "another process is writing"));
  dir_.Write("busy/late.txt", "keep");
  EXPECT_FALSE(live->Publish().ok());
  EXPECT_THAT(NamesIn(dir_ / "busy"), ElementsAre("late.txt"));
}

TEST_F(WeightsTest, ACheckpointsTokenizerIsExportedOrItsLossIsExplained) {
  // A SentencePiece model of two pieces.
  const std::string pieces = "\n\t\n\5<unk>\30\2\n\3\n\1a";
  tokenizer_ = dir_.Write("words/my.model", pieces);
  dir_.Write("words/tokenizer_config.json", R"({"legacy": true})");
  const v1::ModelSpec model = TinyModel("");
  WriteCheckpoint(model, RandomWeights(model));
  Must(ExportTo("out"));
  EXPECT_EQ(Must(ReadFile(dir_ / "out/tokenizer.model")), pieces);
  EXPECT_THAT(Must(ReadFile(dir_ / "out/tokenizer_config.json")), HasSubstr("legacy"));

  fs::remove(tokenizer_);
  EXPECT_EQ(JobFrom("out").data().tokenizer(), dir_ / "out/tokenizer.model");
  EXPECT_THAT(ExportTo("again"), FailsWith(absl::StatusCode::kNotFound, tokenizer_ + ", which is no longer there"));
  JobFrom("run");
  EXPECT_THAT(diagnostics_, HasSubstr("or set data.tokenizer"));
  JobFrom("run", "data { tokenizer: 'bytes' }");
  EXPECT_EQ(diagnostics_, "");
}

TEST_F(WeightsTest, AManifestCannotPutAnyOtherFileIntoAnExport) {
  tokenizer_ = dir_.Write("private/notes", "not for sharing");
  const v1::ModelSpec model = TinyModel("");
  WriteCheckpoint(model, RandomWeights(model));
  EXPECT_THAT(ExportTo("out"), FailsWith(absl::StatusCode::kInvalidArgument, "cannot use the tokenizer"));
  EXPECT_FALSE(fs::exists(dir_ / "out"));

  chat_.set_jinja(std::exchange(tokenizer_, "bytes"));
  WriteCheckpoint(model, RandomWeights(model));
  EXPECT_THAT(ExportTo("out"), FailsWith(absl::StatusCode::kInvalidArgument, "run-assets"));
}

TEST(FloatTypesTest, Fp16AgreesWithTheCompilerOnEveryValueAndEveryTie) {
  for (uint32_t bits = 0; bits <= 0xffff; ++bits) {
    const auto stored = static_cast<uint16_t>(bits);
    const auto expected = static_cast<float>(std::bit_cast<_Float16>(stored));
    float wide = 0;
    WidenToFloat("F16", {&stored, 1}, {&wide, 1});
    ASSERT_EQ(std::isnan(wide), std::isnan(expected));
    if (std::isnan(wide)) continue;
    ASSERT_EQ(std::bit_cast<uint32_t>(wide), std::bit_cast<uint32_t>(expected));
    if (std::isinf(wide)) continue;
    const auto next = static_cast<float>(std::bit_cast<_Float16>(static_cast<uint16_t>(bits + 1)));
    const float tie = std::isinf(next) ? std::copysign(65520.0F, wide) : (wide + next) / 2;
    for (const float value : {wide, tie, std::nextafter(tie, wide), std::nextafter(tie, next)}) {
      uint16_t narrow = 0;
      ASSERT_EQ(NarrowFromFloat("F16", {&value, 1}, {&narrow, 1}), std::abs(value) < 65520);
      ASSERT_EQ(narrow, std::bit_cast<uint16_t>(static_cast<_Float16>(value))) << value;
    }
  }
}

TEST(FloatTypesTest, Bf16RoundsTiesToEvenAndKeepsNan) {
  const std::vector<float> values = {1 + 0x1p-8F, 1 + 0x3p-8F, -1 - 0x1.02p-8F, INFINITY,
                                     std::bit_cast<float>(0x7f800001U)};
  std::vector<uint16_t> narrow(values.size());
  EXPECT_TRUE(NarrowFromFloat("BF16", values, narrow));
  EXPECT_THAT(narrow, ElementsAre(0x3f80, 0x3f82, 0xbf81, 0x7f80, 0x7fc0));
}

}  // namespace
}  // namespace muster
