// What `muster import` reads. Each source has one table of answers, which docs/migrating.md repeats.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/import/settings.h"

namespace muster::client {

// A trainer's command line, cut into settings.
struct TrainerCommand {
  std::vector<Setting> flags;
  // NAME=VALUE words.
  std::vector<Setting> variables;
  // The words that only run the trainer: its program, and redirections.
  std::vector<Answer> other_words;
};

// Each adds to `command`. The file is a piece of shell script, which is never run, or a launcher's INI file.
absl::Status ReadFlagFile(const std::filesystem::path& file, TrainerCommand* command);
absl::Status ReadFlagWords(const std::vector<std::string>& words, TrainerCommand* command);

inline constexpr std::string_view kImportTrainers = "hunyuan, pangu, pangu-pipeline, pengcheng or ascend-launcher";
// Calls the Apply below that belongs to one of those.
absl::StatusOr<std::vector<Answer>> ApplyTrainerFlags(std::string_view trainer, const TrainerCommand& command,
                                                      std::string* deepspeed_config, ImportedJob* job);

const RuleTable& VariableRules();
// Call it after the flags' own Apply, whose layout it completes.
std::vector<Answer> ApplyVariables(const std::vector<Setting>& variables, ImportedJob* job);

const RuleTable& DeepSpeedRules();
// Call it after the flags' own Apply, which gives the values that "auto" stands for.
absl::StatusOr<std::vector<Answer>> ApplyDeepSpeedConfig(const std::filesystem::path& file, ImportedJob* job);

const RuleTable& HunyuanRules();
// If `*deepspeed_config` is empty, it gets the file that the flags name.
std::vector<Answer> ApplyHunyuanFlags(const TrainerCommand& command, std::string* deepspeed_config, ImportedJob* job);

// They share their flags' names, but not the defaults.
enum class MindSporeTrainer { kPangu, kPanguPipeline, kPengCheng };
const RuleTable& MindSporeRules();
std::vector<Answer> ApplyMindSporeFlags(const std::vector<Setting>& flags, MindSporeTrainer trainer, ImportedJob* job);

const RuleTable& AscendLauncherRules();
std::vector<Answer> ApplyAscendLauncherFlags(const std::vector<Setting>& flags, ImportedJob* job);

}  // namespace muster::client
