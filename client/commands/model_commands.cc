// verify, export, eval and generate.
#include <cstdint>
#include <cstdio>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "client/commands/best_checkpoint.h"
#include "client/commands/connection.h"
#include "client/commands/flags.h"
#include "client/local/engine_tool.h"
#include "client/local/mirrors.h"
#include "client/ui/terminal.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/formats/hub_names.h"
#include "common/formats/remote.h"
#include "common/formats/weights_folder.h"
#include "common/job/job_file.h"
#include "common/job/keys/scalars.h"
#include "common/job/parsed_job.h"

namespace muster::client {
namespace {

using absl::StrCat;
using absl::StrFormat;

constexpr int64_t kLargestInt32 = std::numeric_limits<int32_t>::max();
constexpr size_t kMaxPromptFileBytes = 16 << 20;

struct ModelArguments {
  JobFileArguments job;
  int64_t steps = 3;

  InferenceOptions inference;
  std::string to;
  bool adapter = false;
  std::optional<std::string> precision;
  int64_t max_file_bytes = 5'000'000'000;
  std::optional<int64_t> seq_len;

  std::vector<std::string> prompts;
  std::string prompt_file;
  bool chat = false;
  std::optional<std::string> system;
  std::optional<int64_t> max_tokens;
  std::optional<int64_t> top_k, end_token, seed;
  std::optional<double> temperature, top_p;
  double frequency_penalty = 0, presence_penalty = 0;
};

void PrintVerification(const v1::VerifyResult& result) {
  Table steps = {{"STEP", "LOSS", "IN ONE PROCESS", "GRAD NORM", "IN ONE PROCESS"}};
  for (const auto& step : result.steps()) {
    steps.push_back({StrCat(step.step()), StrFormat("%.7g", step.loss()), StrFormat("%.7g", step.reference_loss()),
                     StrFormat("%.7g", step.grad_norm()), StrFormat("%.7g", step.reference_grad_norm())});
  }
  Table gradients = {{"GRADIENT OF", "NORM", "DIFFERENCE", "ALLOWED", "LARGEST ELEMENT"}};
  for (const auto& gradient : result.gradients()) {
    gradients.push_back({gradient.name(), StrFormat("%.3e", gradient.norm()), StrFormat("%.3e", gradient.difference()),
                         StrFormat("%.3e", gradient.allowed()),
                         StrFormat("%.3e", gradient.largest_element_difference()),
                         gradient.difference() <= gradient.allowed() ? "" : "MISMATCH"});
  }
  for (const Table& table : {gradients, steps}) {
    PrintTable(table);
    Print("");
  }
  Print(StrFormat("Largest relative difference: %.2e in loss and %.2e in the norm, with %.2e allowed.",
                  result.largest_loss_difference(), result.largest_norm_difference(),
                  result.allowed_step_difference()));
  if (result.matches()) Print(StrCat("The layout of ", result.ranks(), " ranks matches one process."));
}

absl::Status Verify(const ModelArguments& arguments, const CommonArguments& common) {
  v1::ToolRequest request;
  ASSIGN_OR_RETURN(const v1::JobSpec loaded, LoadJobForTool(arguments.job));
  ASSIGN_OR_RETURN(*request.mutable_verify()->mutable_spec(), FetchRemoteInputs(loaded, FetchMirror));
  request.mutable_verify()->set_steps(arguments.steps);
  ASSIGN_OR_RETURN(const v1::ToolResponse response, RunEngineTool(request));
  common.json ? PrintJson(response.verify()) : PrintVerification(response.verify());
  return response.verify().matches() ? absl::OkStatus() : absl::AbortedError("the layout does not match one process");
}

// The CHECKPOINT argument as a path or URL. A job of the cluster stands for its output_dir.
absl::StatusOr<std::string> LocateWeights(const InferenceOptions& options, const CommonArguments& common) {
  const std::string& argument = options.weights;
  if (options.best) return LocateBestCheckpoint(argument, common);
  if (const std::string hint = SuggestHubName(argument, ".", RemoteInput::kWeights); !hint.empty()) {
    return absl::InvalidArgumentError(StrCat("there is no folder ", argument, hint));
  }
  if (!MayNameJob(argument)) return AbsolutePathOrUrl(argument, ".");
  ASSIGN_OR_RETURN(const v1::JobSpec spec, FetchSpecInPlaceOf("folder", argument, common));
  return spec.output_dir();
}

absl::Status Export(const ModelArguments& arguments, const CommonArguments& common) {
  v1::ToolRequest request;
  v1::ExportRequest* wanted = request.mutable_export_model();
  if (IsRemote(arguments.to)) return absl::InvalidArgumentError("--to: give a local folder, and upload that");
  wanted->set_to(AbsolutePath(arguments.to, ".").string());
  if (arguments.precision) {
    const auto* field = v1::ExportRequest::descriptor()->FindFieldByNumber(v1::ExportRequest::kPrecisionFieldNumber);
    const absl::StatusOr<FieldValue> precision = ParseValue(*field, *arguments.precision);
    RETURN_IF_ERROR(WithContext(precision.status(), "--precision"));
    PutValue(wanted, *field, *precision);
  }
  wanted->set_max_file_bytes(arguments.max_file_bytes);
  ASSIGN_OR_RETURN(const std::string weights, LocateWeights(arguments.inference, common));
  ASSIGN_OR_RETURN(*wanted->mutable_checkpoint(),
                   IsRemote(weights) ? FetchMirror(weights, RemoteInput::kWeights, MirrorExtent::kWhole) : weights);
  wanted->set_adapter(arguments.adapter);
  // The engine reports a folder that cannot be read.
  std::string base = RecordedBase(wanted->checkpoint()).value_or(std::nullopt).value_or("");
  if (!arguments.inference.base.empty()) base = AbsolutePathOrUrl(arguments.inference.base, ".");
  ASSIGN_OR_RETURN(*wanted->mutable_base(),
                   IsRemote(base) ? FetchMirror(base, RemoteInput::kWeights, MirrorExtent::kWhole) : base);
  if (const auto from = DescribeWeights(wanted->checkpoint(), wanted->base());
      from.ok() && IsRemote(from->config.data.tokenizer())) {
    ASSIGN_OR_RETURN(*wanted->mutable_tokenizer(),
                     FetchMirror(from->config.data.tokenizer(), RemoteInput::kTokenizer, MirrorExtent::kWhole));
  }

  ASSIGN_OR_RETURN(const v1::ToolResponse response, RunEngineTool(request));
  const v1::ExportResult& result = response.export_model();
  common.json ? PrintJson(result)
              : Print(StrFormat("Wrote %s parameters%s to %s (%s in %d files).\n%s", FormatCount(result.parameters()),
                                result.step() > 0 ? StrCat(" of step ", result.step()) : "", result.path(),
                                FormatBytes(result.bytes()), result.files_size(),
                                arguments.adapter ? "The folder loads in PEFT and in Muster."
                                : result.loads_in_transformers()
                                    ? "The folder loads in transformers and in Muster."
                                    : "transformers has no such model; Muster reads the folder with model.from."));
  return absl::OkStatus();
}

// It leaves the place of the weights in `options`.
absl::StatusOr<v1::JobSpec> LoadForInference(InferenceOptions& options, const CommonArguments& common) {
  ASSIGN_OR_RETURN(options.weights, LocateWeights(options, common));
  ASSIGN_OR_RETURN(const v1::JobSpec spec, ResolveForInference(options, FetchMirror));
  return FetchRemoteInputs(spec, FetchMirror);
}

absl::Status Evaluate(const ModelArguments& arguments, const CommonArguments& common) {
  InferenceOptions options = arguments.inference;
  options.use = InferenceOptions::Use::kScore;
  if (arguments.seq_len) options.sets.push_back(StrCat("data.seq_len=", *arguments.seq_len));
  v1::ToolRequest request;
  ASSIGN_OR_RETURN(*request.mutable_eval()->mutable_spec(), LoadForInference(options, common));
  if (request.eval().spec().data().has_eval_fraction()) {
    ASSIGN_OR_RETURN(const std::string run,
                     IsRemote(options.weights)
                         ? FetchMirror(options.weights, RemoteInput::kWeights, MirrorExtent::kForCheck)
                         : options.weights);
    ASSIGN_OR_RETURN(const WeightsFolder folder, DescribeWeights(run));
    request.mutable_eval()->set_data_fingerprint(folder.manifest->state().data_fingerprint());
  }
  ASSIGN_OR_RETURN(const v1::ToolResponse response, RunEngineTool(request));
  const v1::EvalResult& result = response.eval();
  common.json ? PrintJson(result)
              : Print(StrFormat("loss %.6f, perplexity %.4f, over %s tokens in %s rows", result.loss(),
                                result.perplexity(), FormatCount(result.tokens()), FormatCount(result.rows())));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> ReadPromptFile(const std::string& file) {
  const absl::StatusOr<std::string> text = ReadTextFile(file, kMaxPromptFileBytes);
  if (!text.ok()) return absl::InvalidArgumentError(text.status().message());
  std::vector<std::string> prompts(1);
  for (const std::string_view line : absl::StrSplit(*text, '\n')) {
    if (absl::StripAsciiWhitespace(line).empty()) {
      prompts.emplace_back();
    } else {
      absl::StrAppend(&prompts.back(), prompts.back().empty() ? "" : "\n", line);
    }
  }
  std::erase(prompts, "");
  if (prompts.empty()) return absl::InvalidArgumentError(StrCat(file, " holds no prompt"));
  return prompts;
}

absl::Status Generate(const ModelArguments& arguments, const CommonArguments& common) {
  std::vector<std::string> prompts = arguments.prompts;
  if (prompts.empty() == arguments.prompt_file.empty()) {
    return absl::InvalidArgumentError("give either --prompt TEXT or --prompt-file FILE");
  }
  if (prompts.empty()) {
    ASSIGN_OR_RETURN(prompts, ReadPromptFile(arguments.prompt_file));
  }
  if (arguments.top_p == 0.0) return absl::InvalidArgumentError("--top-p: 0 leaves no token; use a share above 0");
  v1::ToolRequest request;
  v1::GenerateRequest* wanted = request.mutable_generate();
  InferenceOptions options = arguments.inference;
  if (arguments.chat) options.use = InferenceOptions::Use::kChat;
  ASSIGN_OR_RETURN(*wanted->mutable_spec(), LoadForInference(options, common));
  if (const int vocab = wanted->spec().model().vocab(); arguments.end_token >= vocab) {
    return absl::InvalidArgumentError(
        StrCat("--end-token: ", *arguments.end_token, " is not below the model's vocabulary of ", vocab));
  }
  wanted->mutable_prompts()->Add(prompts.begin(), prompts.end());
  wanted->set_chat(arguments.chat);
  if (arguments.system) wanted->set_system(*arguments.system);
  wanted->set_max_tokens(arguments.max_tokens.value_or(arguments.chat ? 512 : 100));
  wanted->set_temperature(arguments.temperature.value_or(arguments.top_k || arguments.top_p || arguments.seed ? 1 : 0));
  wanted->set_top_k(arguments.top_k.value_or(0));
  wanted->set_top_p(arguments.top_p.value_or(1));
  wanted->set_frequency_penalty(arguments.frequency_penalty);
  wanted->set_presence_penalty(arguments.presence_penalty);
  wanted->set_seed(arguments.seed.value_or(0));
  if (arguments.end_token) wanted->set_end_token(*arguments.end_token);

  ASSIGN_OR_RETURN(const v1::ToolResponse response, RunEngineTool(request));
  if (common.json) PrintJson(response.generate());
  for (int i = 0; !common.json && i < response.generate().samples_size(); ++i) {
    const auto& sample = response.generate().samples(i);
    Print(StrCat(i == 0 ? "" : "\n---\n\n", arguments.chat ? "" : sample.prompt(), sample.text()));
    if (arguments.chat && sample.stopped_by() == "max_tokens") {
      std::fflush(stdout);
      Note(StrCat("The answer is cut at ", wanted->max_tokens(), " tokens; raise --max-tokens for the rest."));
    }
    if (sample.stopped_by() == "max_positions") {
      std::fflush(stdout);
      Note(StrCat("The text stops at the model's ", wanted->spec().model().max_positions(), " positions."));
    }
  }
  return absl::OkStatus();
}

}  // namespace

void AddModelCommands(CLI::App& app) {
  const auto args = std::make_shared<ModelArguments>();
  const CLI::Validator from_zero = WholeNumber(0, kLargestInt32);
  const CLI::Validator from_one = WholeNumber(1, kLargestInt32);
  const CLI::Validator penalty = RealNumber(-1e6, 1e6);

  CLI::App* verify =
      AddCommand(app, "verify", "Compares a few steps in the job's layout with one process",
                 {"muster verify job.yaml", "muster verify big.yaml --set model.layers=4 --set data.seq_len=64"},
                 WithArguments(args, Verify));
  AddJobFileArguments(verify, args->job);
  verify->add_option("--steps", args->steps, "How many steps to compare. Default: 3")->transform(from_one);

  CLI::App* write =
      AddCommand(app, "export", "Writes a model as a Hugging Face folder",
                 {"muster export runs/shakespeare --to shakespeare-hf --precision bf16"}, WithArguments(args, Export));
  CLI::App* eval = AddCommand(
      app, "eval", "Measures a model's loss and perplexity on some text",
      {"muster eval runs/shakespeare --data valid.txt", "muster eval runs/tuned --set model.from=models/base",
       "muster eval models/gpt2 --data valid.jsonl --seq-len 512 --set data.column=body"},
      WithArguments(args, Evaluate));
  CLI::App* generate =
      AddCommand(app, "generate", "Continues a prompt, or answers it",
                 {"muster generate runs/shakespeare --prompt ROMEO:",
                  "muster generate runs/tuned --chat --prompt 'Why is the sky blue?'",
                  "muster generate models/gpt2 --prompt-file prompts.txt --temperature 0.8 --top-p 0.95 --seed 7"},
                 WithArguments(args, Generate));
  for (CLI::App* command : {write, eval, generate}) {
    command
        ->add_option("CHECKPOINT", args->inference.weights,
                     "A checkpoint, an output_dir or a job (its newest), a Hugging Face folder, or hf://OWNER/NAME")
        ->required();
    command->add_flag("--best", args->inference.best, "Takes the run's checkpoint with the lowest evaluation loss");
    command->add_option("--base", args->inference.base, "Where the frozen weights of a run or an adapter are now")
        ->type_name("FOLDER");
    AddCoordinatorFlags(command);
  }

  write->add_option("--to", args->to, "Where to write it")->type_name("FOLDER")->required();
  write
      ->add_option("--precision", args->precision,
                   "fp32, bf16 or fp16. Default: the type that the weights first came in")
      ->type_name("TYPE");
  write->add_flag("--adapter", args->adapter, "Writes a LoRA run's adapter for PEFT, rather than the merged model");
  write->add_option("--max-file-size", args->max_file_bytes, "Of each weights file. Default: 5GB")
      ->type_name("SIZE")
      ->transform(SizeInBytes());

  eval->add_option("--data", args->inference.eval_files,
                   "Files, folders or globs to score. Default: those that the run evaluated on")
      ->type_name("FILE");
  eval->add_option("--seq-len", args->seq_len, "Tokens in a row. Default: the run's own, or up to 1024")
      ->transform(from_one);

  OneWordEach(generate->add_option("--prompt", args->prompts, "The text to continue. May be repeated"));
  generate->add_option("--prompt-file", args->prompt_file, "Prompts, parted by blank lines")->type_name("FILE");
  CLI::Option* chat =
      generate->add_flag("--chat", args->chat, "Answers each prompt as a user's turn, in the model's chat format");
  generate->add_option("--system", args->system, "A system message to put before each prompt")
      ->type_name("TEXT")
      ->needs(chat);
  generate->add_option("--max-tokens", args->max_tokens, "New tokens for each prompt. Default: 100, or 512 with --chat")
      ->transform(from_one);
  generate
      ->add_option("--temperature", args->temperature,
                   "0 takes the likeliest token. Default: 0, or 1 with --top-k, --top-p or --seed")
      ->transform(RealNumber(0, 1e6));
  generate->add_option("--top-k", args->top_k, "Draws from only this many tokens")->transform(from_zero);
  generate->add_option("--top-p", args->top_p, "Draws from only this share of the probability")
      ->transform(RealNumber(0, 1));
  generate
      ->add_option("--frequency-penalty", args->frequency_penalty,
                   "Lowers a token's logit for each time that it has appeared")
      ->transform(penalty);
  generate->add_option("--presence-penalty", args->presence_penalty, "Lowers a token's logit once it has appeared")
      ->transform(penalty);
  generate->add_option("--end-token", args->end_token, "The id to stop at. Default: each of the model's end tokens")
      ->transform(from_zero);
  generate->add_option("--seed", args->seed, "Decides the draws. Default: 0")->transform(WholeNumber(0));

  for (CLI::App* command : {eval, generate}) {
    AddSetFlag(command, args->inference.sets,
               "Changes a key of model, data.tokenizer, data.seq_len, data.column, data.eod_id, data.reset_documents, "
               "data.chat, resources.device, resources.threads_per_rank, train.micro_batch or eval.max_rows. May be "
               "repeated");
  }
}

}  // namespace muster::client
