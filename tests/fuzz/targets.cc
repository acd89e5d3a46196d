#include "tests/fuzz/targets.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <numeric>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "client/import/sources.h"
#include "common/base/json.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/hosts.h"
#include "common/formats/ini.h"
#include "common/formats/megatron.h"
#include "common/formats/safetensors.h"
#include "common/formats/weights_folder.h"
#include "common/job/check.h"
#include "common/job/job_file.h"
#include "common/job/keys/keys.h"
#include "common/job/parsed_job.h"
#include "tests/support/scratch.h"
#include "worker/engine/data/chunk_reader.h"
#include "worker/engine/data/chunk_tokens.h"
#include "worker/engine/tokenizer/tokenizer.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

// Each target keeps to a subfolder, and writes the same few names again and again.
const ScratchDir& FuzzFolder() {
  static const ScratchDir folder;
  return folder;
}

// Those that the input lacks are empty.
template <size_t kCount>
std::array<std::string_view, kCount> FuzzParts(std::string_view input) {
  std::array<std::string_view, kCount> parts;
  const std::vector<std::string_view> given = absl::StrSplit(input, absl::MaxSplits('\f', kCount - 1));
  std::ranges::copy(given, parts.begin());
  return parts;
}

// A job may name any file or bucket, so each of its paths is replaced before it is resolved.
void KeepJobAtHome(v1::JobSpec* spec) {
  static const fs::path file = FuzzFolder().Write("job/text", "a slots=2\nb slots=2\n");
  RewritePaths(spec, [](const std::string& key, const std::string& /*path*/) -> std::string {
    if (key == "data.tokenizer") return "bytes";
    return key.ends_with("_dir") ? file.parent_path() : file;
  });
  spec->set_output_dir(file.parent_path().string());
}

// A job file, then lines for --set.
absl::Status FuzzJob(std::string_view input) {
  const auto [bytes, sets] = FuzzParts<2>(input);
  ASSIGN_OR_RETURN(const std::string text, DecodeText(bytes));
  ASSIGN_OR_RETURN(DocumentNode document, ParseDocument(text, "job"));
  ParsedJob job = ParseJob(std::move(document), absl::StrSplit(sets, '\n', absl::SkipEmpty()), "/");
  absl::Status read = job.Report();
  KeepJobAtHome(&job.spec);
  ASSIGN_OR_RETURN(const v1::JobSpec spec, ResolveJob(job.spec));
  // `resize` and `fork` rely on a printed job reading back as itself.
  const ParsedJob again = ParseJob(Must(ParseDocument(ToYaml(spec), "the printed job")), {}, "/");
  Must(again.Report());
  CHECK_EQ(ToJson(again.spec), ToJson(spec));
  return read;
}

// A job as a program sends it to the coordinator.
absl::Status FuzzSubmittedJob(std::string_view input) {
  v1::JobSpec spec;
  RETURN_IF_ERROR(FromJson(input, &spec));
  return CheckJob(spec);
}

// The input lacks the checksum, which no mutation would get right.
absl::Status FuzzManifest(std::string_view input) {
  ParseManifest(input).IgnoreError();
  v1::Manifest manifest;
  RETURN_IF_ERROR(FromJson(input, &manifest));
  const fs::path checkpoint =
      FuzzFolder().Write(fs::path("manifest") / kManifestFile, FormatManifest(manifest)).parent_path();
  FuzzFolder().Write(checkpoint / kMarkerFile, "");
  ASSIGN_OR_RETURN(const WeightsFolder folder, DescribeWeights(checkpoint));
  for (const v1::Shard& shard : folder.manifest->shards()) {
    CHECK((checkpoint / shard.file()).lexically_normal().parent_path() == checkpoint) << shard.file();
  }
  CheckCheckpointHolds(folder, folder.config.model).IgnoreError();
  return absl::OkStatus();
}

absl::Status FuzzSafetensors(std::string_view input) {
  ASSIGN_OR_RETURN(const SafetensorsHeader header,
                   ReadSafetensorsHeader(FuzzFolder().Write("safetensors/file", input)));
  for (const StoredTensor& tensor : header.tensors) {
    CHECK(tensor.byte_offset >= 0 && tensor.bytes >= 0) << tensor.name;
    CHECK_LE(header.bytes + tensor.byte_offset + tensor.bytes, std::ssize(input));
  }
  return absl::OkStatus();
}

// The index of a .bin of 64 zero bytes.
absl::Status FuzzMegatronIndex(std::string_view input) {
  static const fs::path bin = FuzzFolder().Write("idx/tokens.bin", std::string(64, '\0'));
  FuzzFolder().Write("idx/tokens.idx", input);
  ASSIGN_OR_RETURN(const MegatronFile file, OpenMegatron(bin));
  for (const std::vector<TokenSpan>& spans : {file.spans, SampleSpans(file, 3, 2)}) {
    for (const TokenSpan& span : spans) {
      // AddressSanitizer does not watch a mapping.
      CHECK(span.size >= 0 && span.data >= file.bin.data());
      CHECK_LE(span.data - file.bin.data() + span.size * TokenWidth(span.type), std::ssize(file.bin.view()));
      std::vector<int32_t> ids(span.size);
      Must(span.Read(0, span.size, 1, bin, ids.data()));
    }
  }
  return absl::OkStatus();
}

// tokenizer.json, a text to encode, and tokenizer_config.json.
absl::Status FuzzTokenizer(std::string_view input) {
  const auto [json, text, config] = FuzzParts<3>(input);
  FuzzFolder().Write("tokenizer/tokenizer_config.json", config.empty() ? "{}" : config);
  ASSIGN_OR_RETURN(const auto tokenizer, LoadTokenizer(FuzzFolder().Write("tokenizer/tokenizer.json", json)));
  std::vector<int32_t> ids;
  try {
    ids = tokenizer->Encode(text);
  } catch (const TokenizerGaveUp& refusal) {
    return absl::InvalidArgumentError(refusal.what());
  }
  for (const int32_t id : ids) CHECK(id >= 0 && id < tokenizer->size()) << id;
  const std::string decoded = tokenizer->Decode(ids);
  CHECK_EQ(ValidUtf8Length(decoded), decoded.size());
  return absl::OkStatus();
}

absl::Status FuzzJsonl(std::string_view input) {
  static const auto tokenizer = Must(LoadTokenizer("bytes"));
  const std::array files = {DataFile{FuzzFolder().Write("jsonl/rows.jsonl", input), DataFile::Kind::kJsonl}};
  v1::JobSpec spec;
  spec.mutable_data()->set_eod_id(tokenizer->size() - 1);
  ChunkTokenizer chunks(spec, *tokenizer);
  ChunkReader reader(files, *tokenizer, /*chunk_bytes=*/64);
  while (true) {
    ASSIGN_OR_RETURN(const std::optional<Chunk> chunk, reader.Next());
    if (!chunk) return absl::OkStatus();
    RETURN_IF_ERROR(chunks.Tokenize(*chunk, files[0]).status());
  }
}

// A hostfile, a list of addresses or a rank table.
absl::Status FuzzHostList(std::string_view input) {
  ASSIGN_OR_RETURN(const std::string text, DecodeText(input));
  ASSIGN_OR_RETURN(const HostList list, ParseHostList(text, "hosts"));
  for (const HostList::Host& host : list.hosts) {
    // It becomes an argument of ssh.
    CHECK(!host.name.empty() && host.name[0] != '-' && std::ranges::all_of(host.name, [](char c) { return c > ' '; }));
  }
  CHECK_EQ(Must(PinRanks(list, list.pins.size())).size(), list.pins.size());
  return absl::OkStatus();
}

absl::Status FuzzIni(std::string_view input) {
  ASSIGN_OR_RETURN(const std::string text, DecodeText(input));
  ASSIGN_OR_RETURN(const std::vector<std::string> arguments, ParseIniArguments(text, "ini"));
  for (const std::string& argument : arguments) CHECK(argument.starts_with("--") && !absl::StrContains(argument, '\0'));
  return absl::OkStatus();
}

absl::Status SettleImport(client::ImportedJob& job) {
  RETURN_IF_ERROR(job.status());
  job.SettleBatch();
  return job.status();
}

absl::Status FuzzDeepSpeedConfig(std::string_view input) {
  client::ImportedJob job({});
  RETURN_IF_ERROR(client::ApplyDeepSpeedConfig(FuzzFolder().Write("deepspeed/config", input), &job).status());
  return SettleImport(job);
}

// The name of a trainer, then its flags.
absl::Status FuzzFlagFile(std::string_view input) {
  const auto [trainer, text] = FuzzParts<2>(input);
  client::TrainerCommand command;
  RETURN_IF_ERROR(client::ReadFlagFile(FuzzFolder().Write("flags/script", text), &command));
  // These two are opened, and may name any file.
  static const fs::path hosts = FuzzFolder().Write("flags/hosts", "a slots=2\n");
  for (client::Setting& flag : command.flags) {
    if (flag.name == "hostfile" || flag.name == "hccl_config_dir") flag.value = hosts;
  }
  client::ImportedJob job({});
  std::string unread_config;
  RETURN_IF_ERROR(client::ApplyTrainerFlags(trainer, command, &unread_config, &job).status());
  client::ApplyVariables(command.variables, &job);
  return SettleImport(job);
}

// config.json, the weights index, and the one file of tensors that is there.
absl::Status FuzzModelFolder(std::string_view input) {
  const auto [config, index, tensors] = FuzzParts<3>(input);
  const fs::path path = FuzzFolder().Write(fs::path("model") / kConfigFile, config).parent_path();
  FuzzFolder().Write(path / kWeightsIndexFile, index);
  FuzzFolder().Write(path / "one.safetensors", tensors);
  ASSIGN_OR_RETURN(const WeightsFolder folder, DescribeWeights(path));
  if (index.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<StoredWeight> weights, LocateWeights(folder, folder.config.model));
  for (const StoredWeight& weight : weights) {
    CHECK(weight.file == path / "one.safetensors") << weight.file;
    const int64_t elements = std::accumulate(weight.shape.begin(), weight.shape.end(), int64_t{1}, std::multiplies());
    CHECK_LE(weight.byte_offset + elements * BytesPerElement(weight.type), std::ssize(tensors));
  }
  return absl::OkStatus();
}

}  // namespace

const std::map<std::string, FuzzTarget, std::less<>>& FuzzTargets() {
  static const std::map<std::string, FuzzTarget, std::less<>> targets = {
      {"deepspeed", FuzzDeepSpeedConfig},
      {"flags", FuzzFlagFile},
      {"hostfile", FuzzHostList},
      {"idx", FuzzMegatronIndex},
      {"ini", FuzzIni},
      {"job", FuzzJob},
      {"jsonl", FuzzJsonl},
      {"manifest", FuzzManifest},
      {"model_folder", FuzzModelFolder},
      {"rank_table", FuzzHostList},
      {"safetensors", FuzzSafetensors},
      {"submitted_job", FuzzSubmittedJob},
      {"tokenizer", FuzzTokenizer},
  };
  return targets;
}

}  // namespace muster
