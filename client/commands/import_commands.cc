// import.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "client/commands/flags.h"
#include "client/import/sources.h"
#include "client/local/mirrors.h"
#include "client/ui/terminal.h"
#include "common/base/files.h"
#include "common/base/status.h"
#include "common/job/job_file.h"
#include "common/job/keys/keys.h"
#include "common/job/parsed_job.h"

namespace muster::client {
namespace {

struct ImportArguments {
  std::string to;
  std::string deepspeed;
  std::string trainer;
  std::string flag_file;
  std::vector<std::string> words;
  std::vector<std::string> sets;
  bool tables = false;
};

struct ImportResult {
  v1::JobSpec spec;
  std::vector<Answer> answers;
  std::vector<std::string> remarks;
  // What `muster check` finds in the file.
  std::vector<std::string> open;

  void Add(const std::vector<Answer>& more) { answers.insert(answers.end(), more.begin(), more.end()); }
};

// Of two keys that exclude each other, the one that --set gives drops the other.
void MakeRoomForSets(const v1::JobSpec& typed, v1::JobSpec* spec) {
  if (typed.train().has_steps()) spec->mutable_train()->clear_epochs();
  if (typed.train().has_epochs() || typed.train().has_tokens()) spec->mutable_train()->clear_steps();
  if (typed.train().has_tokens()) spec->mutable_train()->clear_epochs();
  if (typed.optimizer().has_warmup_steps()) spec->mutable_optimizer()->clear_warmup_ratio();
  if (typed.optimizer().has_warmup_ratio()) spec->mutable_optimizer()->clear_warmup_steps();
}

// Also makes every path absolute, since those of the sources start at the current folder and not at the job file.
absl::StatusOr<v1::JobSpec> WithImportSets(const v1::JobSpec& spec, const std::vector<std::string>& sets) {
  ASSIGN_OR_RETURN(DocumentNode document, ParseDocument(ToYaml(spec), "the job"));
  ParsedJob job = ParseJob(std::move(document), sets, ".");
  RETURN_IF_ERROR(job.Report());
  return std::move(job.spec);
}

absl::StatusOr<ImportResult> ImportSources(const ImportArguments& arguments) {
  TrainerCommand command;
  if (!arguments.flag_file.empty()) RETURN_IF_ERROR(ReadFlagFile(arguments.flag_file, &command));
  RETURN_IF_ERROR(ReadFlagWords(arguments.words, &command));

  ImportedJob job(ParseJob({}, arguments.sets, ".").spec);
  ImportResult result;
  std::string config = arguments.deepspeed;
  ASSIGN_OR_RETURN(result.answers, ApplyTrainerFlags(arguments.trainer, command, &config, &job));
  result.Add(ApplyVariables(command.variables, &job));
  result.Add(command.other_words);
  if (!config.empty()) {
    ASSIGN_OR_RETURN(const std::vector<Answer> answers, ApplyDeepSpeedConfig(config, &job));
    result.Add(answers);
  }
  RETURN_IF_ERROR(job.status());
  job.SettleBatch();
  RETURN_IF_ERROR(job.status());

  MakeRoomForSets(job.typed(), &job.spec());
  ASSIGN_OR_RETURN(result.spec, WithImportSets(job.spec(), arguments.sets));
  job.NoteReplacedKeys(result.spec);
  result.remarks = job.remarks();
  return result;
}

absl::Status WriteNewJobFile(const std::filesystem::path& file, const ImportResult& result) {
  std::string text = "# Written by `muster import`.\n";
  for (const Answer& answer : result.answers) {
    if (answer.verdict != Verdict::kUnsupported) continue;
    absl::StrAppend(&text, "# Unsupported: ", Harmless(answer.setting.name), ": ", answer.reason, "\n");
  }
  text += ToYaml(result.spec);
  const absl::StatusOr<Fd> fd = OpenFile(file, O_WRONLY | O_CREAT | O_EXCL);
  if (absl::IsAlreadyExists(fd.status())) {
    return absl::InvalidArgumentError(absl::StrCat(file.string(), " exists; choose another --to, or remove it first"));
  }
  RETURN_IF_ERROR(fd.status());
  absl::Status written = WriteAll(*fd, text, file);
  if (!written.ok()) unlink(file.c_str());
  return written;
}

void PrintImportJson(const std::string& file, const ImportResult& result) {
  const auto list = [](const std::vector<std::string>& texts) {
    return absl::StrJoin(texts, ", ", [](std::string* out, const std::string& text) { *out += JsonString(text); });
  };
  const auto add_answer = [](std::string* out, const Answer& answer) {
    absl::StrAppendFormat(out, R"(    {"source": %s, "key": %s, "value": %s, "answer": %s, "reason": %s})",
                          JsonString(answer.source), JsonString(answer.setting.name), JsonString(answer.setting.value),
                          JsonString(VerdictName(answer.verdict)), JsonString(answer.reason));
  };
  PrintJson(absl::StrCat("{\n  \"file\": ", JsonString(file), ",\n  \"keys\": [\n",
                         absl::StrJoin(result.answers, ",\n", add_answer), "\n  ],\n  \"notes\": [",
                         list(result.remarks), "],\n  \"open\": [", list(result.open),
                         "],\n  \"job\": ", ToJson(result.spec), "\n}"));
}

void PrintImportReport(const std::string& file, ImportResult result) {
  constexpr size_t kWidestValue = 32;
  std::ranges::stable_sort(result.answers, {}, &Answer::verdict);
  Table table = {{"ANSWER", "KEY", "VALUE", "REASON"}};
  std::map<Verdict, int> counts;
  for (const auto& [source, setting, verdict, reason] : result.answers) {
    table.push_back(
        {std::string(VerdictName(verdict)), setting.name,
         setting.value.size() > kWidestValue ? setting.value.substr(0, kWidestValue - 3) + "..." : setting.value,
         reason});
    ++counts[verdict];
  }
  PrintTable(table);
  Print(absl::StrFormat("\nWrote %s: %d applied, %d not needed, %d unsupported.", Harmless(file),
                        counts[Verdict::kApplied], counts[Verdict::kNotNeeded], counts[Verdict::kUnsupported]));
  for (const std::string& remark : result.remarks) Print(Harmless(remark));
  if (!result.open.empty()) Print("It does not run yet. Edit it, or import again with --set:");
  for (const std::string& fault : result.open) Print("  " + Harmless(fault));
}

void PrintImportTables() {
  std::vector<std::string> tables;
  for (const RuleTable* table :
       {&DeepSpeedRules(), &HunyuanRules(), &MindSporeRules(), &AscendLauncherRules(), &VariableRules()}) {
    std::string text = absl::StrCat("### ", table->title, "\n\n| key | answer | reason |\n| --- | --- | --- |");
    for (const Rule& rule : table->rules) {
      absl::StrAppend(&text, "\n| `", absl::StrReplaceAll(rule.names, {{" ", "`, `"}}), "` | ",
                      VerdictName(rule.verdict), rule.idle_value.empty() ? "" : " unless ", rule.idle_value, " | ",
                      rule.FullReason(), " |");
    }
    tables.push_back(std::move(text));
  }
  Print(absl::StrJoin(tables, "\n\n"));
}

absl::Status ImportJob(const ImportArguments& arguments, const CommonArguments& common) {
  const bool has_source = !arguments.deepspeed.empty() || !arguments.trainer.empty() || !arguments.flag_file.empty() ||
                          !arguments.words.empty();
  if (arguments.tables) {
    if (has_source || !arguments.to.empty() || !arguments.sets.empty() || common.json) {
      return absl::InvalidArgumentError("--tables takes no other flag");
    }
    PrintImportTables();
    return absl::OkStatus();
  }
  if (!has_source || arguments.to.empty()) {
    return absl::InvalidArgumentError("give --to JOB_FILE, and --deepspeed or --trainer; see `muster import --help`");
  }
  ASSIGN_OR_RETURN(ImportResult result, ImportSources(arguments));
  RETURN_IF_ERROR(WriteNewJobFile(arguments.to, result));
  if (absl::StrContains(ToYaml(result.spec), "s3://")) {
    result.remarks.emplace_back("It names object storage, which was not contacted. Run `muster check` on it.");
  } else if (const absl::Status checked = LoadJobFile(arguments.to, {}, FetchMirror).status(); !checked.ok()) {
    result.open = absl::StrSplit(checked.message(), '\n');
  }
  common.json ? PrintImportJson(arguments.to, result) : PrintImportReport(arguments.to, std::move(result));
  return absl::OkStatus();
}

}  // namespace

void AddImportCommand(CLI::App& app) {
  const auto args = std::make_shared<ImportArguments>();
  CLI::App* command = AddCommand(app, "import", "Writes a job file from a DeepSpeed config or a trainer's flags",
                                 {"muster import --to job.yaml --deepspeed ds_zero3.json --set parallel.data=8",
                                  "muster import --to job.yaml --trainer hunyuan --flags train.sh",
                                  "muster import --to job.yaml --trainer pangu -- --model 13B --device_num 64"},
                                 WithArguments(args, ImportJob));
  command->add_option("--to", args->to, "The file to write, which must not exist")->type_name("JOB_FILE");
  command->add_option("--deepspeed", args->deepspeed, "A DeepSpeed JSON config")->type_name("FILE");
  command->add_option("--trainer", args->trainer, absl::StrCat("Whose flags: ", kImportTrainers))->type_name("NAME");
  command->add_option("--flags", args->flag_file, "The trainer's flags, as in a script or a launcher's INI file")
      ->type_name("FILE");
  AddSetFlag(command, args->sets, "Sets a key of the job. May be repeated");
  command->add_flag("--tables", args->tables, "Prints the answer to every known key, as Markdown");
  command->add_option("FLAGS", args->words, "The trainer's flags, after --");
}

}  // namespace muster::client
