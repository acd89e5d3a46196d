// From a trainer's command line, typed or in a script, to its flags and variables.
#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "client/import/sources.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/formats/hosts.h"
#include "common/formats/ini.h"

namespace muster::client {
namespace {

constexpr size_t kMaxFlagFileBytes = 1 << 20;
constexpr std::array kShellKeywords = {"if", "for", "while", "until", "case", "function", "source", "."};

struct CommandWord {
  std::string text;
  std::string place;
};

size_t VariableNameLength(std::string_view text) {
  if (text.empty() || absl::ascii_isdigit(text[0])) return 0;
  return std::ranges::find_if(text, [](char c) { return !absl::ascii_isalnum(c) && c != '_'; }) - text.begin();
}

std::optional<Setting> AsAssignment(const CommandWord& word) {
  const size_t length = VariableNameLength(word.text);
  if (length == 0 || word.text[length] != '=') return std::nullopt;
  return Setting{word.text.substr(0, length), word.text.substr(length + 1), word.place};
}

void AddOtherWord(const CommandWord& word, TrainerCommand* command) {
  command->other_words.push_back(
      {"command", {word.text, "", word.place}, Verdict::kNotNeeded, "Muster starts the ranks and keeps their output"});
}

// One command: variables, then a program, then flags. A launcher's flags may stand before the trainer's script.
absl::Status ReadOneCommand(const std::vector<CommandWord>& words, TrainerCommand* command) {
  bool flags_began = false;
  for (size_t i = 0; i < words.size(); ++i) {
    const auto& [text, place] = words[i];
    if (text.starts_with("--") && text.size() > 2) {
      flags_began = true;
      const size_t equals = text.find('=');
      Setting flag{absl::StrReplaceAll(text.substr(2, equals - 2), {{"-", "_"}}), "true", place};
      if (equals != std::string::npos) {
        flag.value = text.substr(equals + 1);
      } else if (i + 1 < words.size() && !words[i + 1].text.starts_with("--") && !words[i + 1].text.ends_with(".py")) {
        flag.value = words[++i].text;
      }
      command->flags.push_back(std::move(flag));
    } else if (const std::optional<Setting> variable = flags_began ? std::nullopt : AsAssignment(words[i])) {
      command->variables.push_back(*variable);
    } else if ((flags_began || !LookalikeIn(text.substr(0, 3)).empty()) && !text.ends_with(".py")) {
      return absl::InvalidArgumentError(absl::StrCat(place, place.empty() ? "" : ": ", Quoted(text),
                                                     " belongs to no flag; write --NAME VALUE, and quote a value "
                                                     "that has spaces"));
    } else if (text != "export") {
      AddOtherWord(words[i], command);
    }
  }
  return absl::OkStatus();
}

// Reads as much of the shell's language as a list of flags needs: quotes, comments, continued lines, and variables
// that the script itself sets.
class FlagScriptReader {
 public:
  FlagScriptReader(std::string_view text, std::string source, TrainerCommand* command)
      : rest_(text), source_(std::move(source)), command_(command) {}

  absl::Status Read() {
    std::vector<CommandWord> words;
    size_t word_count = 0;
    while (!rest_.empty()) {
      if (rest_[0] == '\n' || rest_[0] == ';') {
        Take();
        RETURN_IF_ERROR(ReadOneCommand(std::exchange(words, {}), command_));
      } else if (rest_[0] == ' ' || rest_[0] == '\t') {
        Take();
      } else if (rest_[0] == '\\' && absl::StripAsciiWhitespace(RestOfLine()) == "\\") {
        rest_.remove_prefix(RestOfLine().size());
        if (!rest_.empty()) Take();
      } else if (rest_[0] == '#' || absl::StrContains("|&<>", rest_[0]) || rest_.starts_with("2>")) {
        if (rest_[0] != '#') AddOtherWord({std::string(RestOfLine()), Place()}, command_);
        rest_.remove_prefix(RestOfLine().size());
      } else {
        ASSIGN_OR_RETURN(CommandWord word, ReadWord());
        if (++word_count > kMaxImportedSettings) {
          return absl::InvalidArgumentError(
              absl::StrCat(Place(), ": the file has more than ", kMaxImportedSettings, " words"));
        }
        if (words.empty() && std::ranges::count(kShellKeywords, word.text) > 0) return NeedsShell(word.text);
        if (const std::optional<Setting> variable = AsAssignment(word)) variables_[variable->name] = variable->value;
        words.push_back(std::move(word));
      }
    }
    return ReadOneCommand(words, command_);
  }

 private:
  std::string Place() const { return absl::StrCat(source_, ":", line_); }
  std::string_view RestOfLine() const { return rest_.substr(0, rest_.find('\n')); }

  char Take() {
    const char next = rest_[0];
    rest_.remove_prefix(1);
    if (next == '\n') ++line_;
    return next;
  }

  absl::Status NeedsShell(std::string_view what) const {
    return absl::InvalidArgumentError(absl::StrCat(Place(), ": ", Quoted(what),
                                                   " needs a shell, and none is run; keep only the flags and the "
                                                   "NAME=VALUE lines, with their values written out"));
  }

  // After the dollar sign.
  absl::StatusOr<std::string> ReadVariable() {
    const std::string shown = absl::StrCat("$", rest_.substr(0, std::min(rest_.substr(0, 40).find('\n'), size_t{40})));
    const bool braced = absl::ConsumePrefix(&rest_, "{");
    const auto found = variables_.find(std::string(rest_.substr(0, VariableNameLength(rest_))));
    if (found == variables_.end()) return NeedsShell(shown);
    rest_.remove_prefix(found->first.size());
    if (braced && !absl::ConsumePrefix(&rest_, "}")) return NeedsShell(shown);
    return found->second;
  }

  absl::StatusOr<CommandWord> ReadWord() {
    CommandWord word{.place = Place()};
    char quote = 0;
    while (!rest_.empty() && (quote != 0 || !absl::StrContains(" \t\n;|&<>", rest_[0]))) {
      const char next = Take();
      const bool expands = quote != '\'';
      if (quote == 0 ? next == '\'' || next == '"' : next == quote) {
        quote = quote == 0 ? next : '\0';
      } else if (expands && next == '\\' && !rest_.empty() && (quote == 0 || absl::StrContains("\n\"\\$`", rest_[0]))) {
        if (const char escaped = Take(); escaped != '\n') word.text += escaped;
      } else if (expands && next == '`') {
        return NeedsShell("`");
      } else if (expands && next == '$') {
        ASSIGN_OR_RETURN(const std::string value, ReadVariable());
        expanded_bytes_ += value.size();
        if (expanded_bytes_ > kMaxFlagFileBytes) return NeedsShell("so much expansion");
        word.text += value;
      } else {
        word.text += next;
      }
    }
    if (quote != 0) return absl::InvalidArgumentError(absl::StrCat(word.place, ": a quote is never closed"));
    return word;
  }

  std::string_view rest_;
  std::string source_;
  TrainerCommand* command_;
  int line_ = 1;
  size_t expanded_bytes_ = 0;
  std::map<std::string, std::string> variables_;
};

}  // namespace

absl::Status ReadFlagWords(const std::vector<std::string>& words, TrainerCommand* command) {
  std::vector<CommandWord> placed;
  for (const std::string& word : words) placed.push_back({word, ""});
  return ReadOneCommand(placed, command);
}

absl::Status ReadFlagFile(const std::filesystem::path& file, TrainerCommand* command) {
  const absl::StatusOr<std::string> text = ReadTextFile(file, kMaxFlagFileBytes);
  if (!text.ok()) return absl::InvalidArgumentError(text.status().message());
  if (HasIniConfigSection(*text)) {
    ASSIGN_OR_RETURN(const std::vector<std::string> arguments, ParseIniArguments(*text, file.string()));
    return ReadFlagWords(arguments, command);
  }
  RETURN_IF_ERROR(FlagScriptReader(*text, file.string(), command).Read());
  if (!command->flags.empty() || !command->variables.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(file.string(), " holds no flag; write each as --NAME VALUE"));
}

absl::StatusOr<std::vector<Answer>> ApplyTrainerFlags(std::string_view trainer, const TrainerCommand& command,
                                                      std::string* deepspeed_config, ImportedJob* job) {
  const std::vector<Setting>& flags = command.flags;
  if (trainer.empty() && flags.empty()) return std::vector<Answer>();
  if (trainer == "hunyuan") return ApplyHunyuanFlags(command, deepspeed_config, job);
  if (trainer == "pangu") return ApplyMindSporeFlags(flags, MindSporeTrainer::kPangu, job);
  if (trainer == "pangu-pipeline") return ApplyMindSporeFlags(flags, MindSporeTrainer::kPanguPipeline, job);
  if (trainer == "pengcheng") return ApplyMindSporeFlags(flags, MindSporeTrainer::kPengCheng, job);
  if (trainer == "ascend-launcher") return ApplyAscendLauncherFlags(flags, job);
  return absl::InvalidArgumentError(
      absl::StrCat("--trainer must say whose flags these are, since the defaults differ: ", kImportTrainers));
}

const RuleTable& VariableRules() {
  static const auto* const table = new RuleTable{
      "variables",
      "Variables of a launch script",
      {
          Rule::Applied("IP_LIST",
                        "with the slots gives the number of ranks; several hosts also become `resources.pins`"),
          Rule::Applied("HOST_GPU_NUM", "the slots of each host; 8 if only `IP_LIST` is given"),
          Rule::NotNeeded("NODES LOCAL_IP CHIEF_IP NODE_IP_LIST NODE_NUM", "they follow from `IP_LIST`"),
          Rule::NotNeeded("DEVICE_ID RANK_ID RANK_SIZE CUDA_VISIBLE_DEVICES", "the worker gives each rank its device"),
          Rule::NotNeeded("NET_TYPE", "it only chooses among the script's NCCL variables; give those themselves"),
          Rule::Applied("NCCL_* TORCH_NCCL_* CUDA_* UCX_* SHARP_* HCCL_* GLOO_*", "`env`"),
          Rule::NotNeeded("*", "the script's own; `--set env.NAME=VALUE` passes one to the ranks"),
      }};
  return *table;
}

std::vector<Answer> ApplyVariables(const std::vector<Setting>& variables, ImportedJob* job) {
  Settings in(VariableRules(), variables, job);
  if (in.Given("IP_LIST") || in.Given("HOST_GPU_NUM")) {
    in.Assume("IP_LIST=127.0.0.1 HOST_GPU_NUM=8");
    const std::string origin = in.Origin(in.Given("IP_LIST") ? "IP_LIST" : "HOST_GPU_NUM");
    const absl::StatusOr<HostList> list = ParseHostList(in.Text("IP_LIST"), "IP_LIST");
    if (!list.ok()) {
      job->Fail(std::string(list.status().message()));
      return {};
    }
    const int64_t ranks = std::ssize(list->pins) * (list->hosts.front().slots ? 1 : in.Count("HOST_GPU_NUM"));
    const int64_t replica = int64_t{job->spec().parallel().tensor()} * job->spec().parallel().pipeline();
    job->Put("parallel.data", ranks / replica, origin);
    if (ranks % replica != 0) job->Fail(absl::StrCat(origin, ": ", replica, " ranks to a model do not divide ", ranks));
    if (list->hosts.size() > 1 && job->status().ok()) {
      const absl::StatusOr<std::vector<v1::Pin>> pins = PinRanks(*list, static_cast<int>(ranks));
      pins.ok() ? job->spec().mutable_resources()->mutable_pins()->Add(pins->begin(), pins->end())
                : job->Fail(absl::StrCat(origin, ": ", pins.status().message()));
    }
  }
  std::vector<Answer> answers = in.answers();
  for (auto& [source, setting, verdict, reason] : answers) {
    if (verdict != Verdict::kApplied) {
      // It may be a credential.
      setting.value.clear();
    } else if (setting.name != "IP_LIST" && setting.name != "HOST_GPU_NUM") {
      (*job->spec().mutable_env())[setting.name] = setting.value;
    }
  }
  return answers;
}

}  // namespace muster::client
