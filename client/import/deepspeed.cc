// A DeepSpeed JSON config.
#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/import/sources.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/job/keys/document.h"
#include "common/job/keys/keys.h"

namespace muster::client {
namespace {

constexpr size_t kMaxDeepSpeedConfigBytes = 1 << 20;

// A list becomes its items, parted by commas.
std::string FlatValueOf(const DocumentNode& node) {
  if (node.kind == DocumentNode::Kind::kScalar) return std::string(absl::StripAsciiWhitespace(node.text));
  if (node.kind == DocumentNode::Kind::kNull) return "null";
  std::string text;
  for (const DocumentNode& item : node.children) absl::StrAppend(&text, text.empty() ? "" : ",", FlatValueOf(item));
  return text;
}

absl::Status FlattenConfig(const DocumentNode& object, const std::string& section, const std::string& file,
                           std::vector<Setting>* settings) {
  std::map<std::string_view, int> lines;
  for (const DocumentNode& entry : object.children) {
    const Setting setting{SubKey(section, entry.name), FlatValueOf(entry), absl::StrCat(file, ":", entry.line)};
    if (const auto [first, is_new] = lines.emplace(entry.name, entry.line); !is_new) {
      return absl::InvalidArgumentError(
          absl::StrCat(setting.place, ": ", setting.name, " is given twice, first on line ", first->second));
    }
    if (settings->size() == kMaxImportedSettings) {
      return absl::InvalidArgumentError(
          absl::StrCat(setting.place, ": the file has more than ", kMaxImportedSettings, " keys"));
    }
    if (entry.kind == DocumentNode::Kind::kMap && !entry.children.empty()) {
      RETURN_IF_ERROR(FlattenConfig(entry, setting.name, file, settings));
    } else {
      settings->push_back(setting);
    }
  }
  return absl::OkStatus();
}

// Takes out the keys that state nothing, so that all the rest are literal values.
void SetAsideOpenKeys(Settings& in) {
  for (const Answer& answer : std::vector(in.answers())) {
    std::string_view name = answer.setting.name;
    const std::string value = absl::AsciiStrToLower(answer.setting.value);
    if (value.empty() || value == "null") {
      in.SetAside(name, Verdict::kNotNeeded, "it is empty");
    } else if (value == "auto" && answer.verdict == Verdict::kApplied) {
      in.SetAside(name, Verdict::kApplied,
                  "\"auto\" takes the trainer's flag or `--set`, and otherwise transformers' default");
    } else if (value == "false" && answer.verdict == Verdict::kUnsupported && absl::ConsumeSuffix(&name, ".enabled")) {
      in.SetAside(absl::StrCat(name, ".*"), Verdict::kNotNeeded, "its section is turned off");
    }
  }
}

// Only transformers' Trainer reads "auto". Its defaults stand in where no trainer's flags were given.
void AssumeTransformersTrainer(const Settings& in, ImportedJob* job) {
  const auto is_auto = [](const Answer& answer) { return absl::EqualsIgnoreCase(answer.setting.value, "auto"); };
  if (job->spec().optimizer().has_lr() || std::ranges::none_of(in.answers(), is_auto)) return;
  for (const auto& [key, value] : {std::pair{"lr", "5e-5"}, std::pair{"decay", "linear"}, std::pair{"beta2", "0.999"},
                                   std::pair{"weight_decay", "0"}, std::pair{"clip_norm", "1"}}) {
    job->Put(absl::StrCat("optimizer.", key), value);
  }
  const v1::TrainSpec& typed = job->typed().train();
  const bool batch_stated =
      typed.has_micro_batch() || typed.has_global_batch() ||
      (in.Given("train_batch_size") && !absl::EqualsIgnoreCase(in.Text("train_batch_size"), "auto"));
  if (absl::EqualsIgnoreCase(in.Text("train_micro_batch_size_per_gpu"), "auto") && !batch_stated) {
    job->Put("train.micro_batch", 8);
  }
}

// For keys that the config leaves out. Call it before "auto" is set aside, which takes them out again.
void AssumeDeepSpeedDefaults(Settings& in, ImportedJob* job) {
  in.Assume("gradient_clipping=1 scheduler.params.warmup_num_steps=1000");
  if (!in.Given("gradient_clipping") && job->OriginOf("optimizer.clip_norm").empty()) {
    job->Remark(
        "With no `gradient_clipping` the limit is 1, as from DeepSpeed 0.19.3. Earlier releases did not clip, which is "
        "--set optimizer.clip_norm=0.");
  }
  if (in.Given("optimizer.type")) {
    in.Assume("optimizer.params.lr=1e-3 optimizer.params.eps=1e-8 optimizer.params.weight_decay=0");
  }
  if (!absl::EqualsIgnoreCase(in.Text("scheduler.type"), "WarmupDecayLR")) return;
  in.Assume("scheduler.params.warmup_max_lr=1e-3");
  if (in.Given("scheduler.params.warmup_max_lr")) return;
  const std::string flag = job->OriginOf("optimizer.lr");
  job->Remark(absl::StrCat("With no `warmup_max_lr`, WarmupDecayLR peaks at 0.001, whatever the optimiser's rate.",
                           flag.empty() ? "" : absl::StrCat(" The job takes ", flag, " instead.")));
}

void ApplyDeepSpeedLossScale(Settings& in, ImportedJob* job) {
  if (job->precision() != v1::PRECISION_FP16) {
    return in.SetAside(
        "fp16.loss_scale* fp16.initial_scale_power fp16.min_loss_scale fp16.hysteresis "
        "fp16.consecutive_hysteresis",
        Verdict::kNotNeeded, "the job is not in fp16");
  }
  if (in.Number("fp16.loss_scale") != 0) {
    in.Put("fp16.loss_scale", "train.loss_scale.initial", in.Text("fp16.loss_scale"));
    in.Put("fp16.loss_scale", "train.loss_scale.factor", 1);
    return in.SetAside(
        "fp16.loss_scale_window fp16.initial_scale_power fp16.min_loss_scale fp16.hysteresis "
        "fp16.consecutive_hysteresis",
        Verdict::kNotNeeded, "the scale is fixed");
  }
  in.Assume("fp16.initial_scale_power=16 fp16.loss_scale_window=1000");
  in.Put("fp16.initial_scale_power", "train.loss_scale.initial",
         absl::StrFormat("%.17g", std::exp2(in.Count("fp16.initial_scale_power", 0))));
}

void ApplyDeepSpeedPrecision(Settings& in, ImportedJob* job) {
  // DeepSpeed's default, on GPUs too.
  if (!job->spec().train().has_precision()) job->Put("train.precision", "fp32");
  for (const auto& [key, precision] :
       {std::pair{"fp16.enabled", v1::PRECISION_FP16}, std::pair{"bf16.enabled", v1::PRECISION_BF16},
        std::pair{"bfloat16.enabled", v1::PRECISION_BF16}}) {
    if (in.IsOn(key)) {
      in.Put(key, "train.precision", precision == v1::PRECISION_FP16 ? "fp16" : "bf16");
    } else if (in.Given(key) && job->spec().train().precision() == precision) {
      in.Put(key, "train.precision", "fp32");
    }
  }
  ApplyDeepSpeedLossScale(in, job);
}

void ApplyDeepSpeedOffload(Settings& in) {
  constexpr std::string_view kDevice = "zero_optimization.offload_optimizer.device";
  if (in.Given(kDevice)) {
    const std::string device = in.Choice(kDevice, "none cpu nvme");
    in.Put(kDevice, "parallel.offload", device == "none" ? "false" : "true");
    if (device == "nvme") in.SetAside(kDevice, Verdict::kUnsupported, "the state goes to host memory instead of disk");
  }
}

void ApplyDeepSpeedOptimizer(Settings& in, ImportedJob* job) {
  if (!in.Given("optimizer.type")) return;
  const std::string type = absl::AsciiStrToLower(in.Text("optimizer.type"));
  if (type == "adam" || type == "adamw" || type == "lamb") {
    in.Put("optimizer.type", "optimizer.type", type == "lamb" ? "lamb" : "adamw");
  } else {
    in.SetAside("optimizer.type", Verdict::kUnsupported, "Muster has AdamW and LAMB; the job gets AdamW");
  }
  // DeepSpeed's own defaults, where a trainer's flags have given none.
  v1::OptimizerSpec* optimizer = job->spec().mutable_optimizer();
  if (!optimizer->has_beta2()) optimizer->set_beta2(0.999);
  if (!optimizer->has_decay()) optimizer->set_decay(v1::DECAY_CONSTANT);
  if (!in.Given("optimizer.params.betas")) return;
  const std::pair<std::string, std::string> betas =
      absl::StrSplit(in.Text("optimizer.params.betas"), absl::MaxSplits(',', 1));
  in.Put("optimizer.params.betas", "optimizer.beta1", betas.first);
  in.Put("optimizer.params.betas", "optimizer.beta2", betas.second);
}

// It takes the place of the trainer's. Returns whether the floor of the rate is a share of its peak, which is known
// only later.
bool ApplyDeepSpeedScheduler(Settings& in, ImportedJob* job) {
  const std::map<std::string, std::string> decays = {
      {"warmuplr", "constant"}, {"warmupdecaylr", "linear"}, {"warmupcosinelr", "cosine"}};
  const auto decay = decays.find(absl::AsciiStrToLower(in.Text("scheduler.type")));
  if (decay == decays.end()) {
    in.SetAside("scheduler.*", Verdict::kUnsupported, "only WarmupLR, WarmupDecayLR and WarmupCosineLR are read");
    return false;
  }
  v1::OptimizerSpec* optimizer = job->spec().mutable_optimizer();
  in.Put("scheduler.type", "optimizer.decay", decay->second);
  if (!in.Text("scheduler.params.warmup_max_lr").empty()) {
    in.SetAside("optimizer.params.lr", Verdict::kNotNeeded, "the scheduler's `warmup_max_lr` sets the rate");
  }
  if (!in.Text("scheduler.params.warmup_num_steps").empty()) optimizer->clear_warmup_ratio();
  if (!in.Given("scheduler.params.warmup_type")) {
    job->Remark("DeepSpeed's warm-up is logarithmic unless `warmup_type` says otherwise, and Muster's is linear.");
  }
  if (in.Given("scheduler.params.total_num_steps") && !job->spec().train().has_steps() &&
      !job->spec().train().has_epochs()) {
    job->Put("train.steps", in.Text("scheduler.params.total_num_steps"));
  }
  if (decay->second == "cosine") return true;
  in.SetAside("scheduler.params.cos_min_ratio", Verdict::kNotNeeded, "the decay is not a cosine");
  return false;
}

}  // namespace

const RuleTable& DeepSpeedRules() {
  static const auto* const table = new RuleTable{
      "deepspeed",
      "DeepSpeed config",
      {
          Rule::Copied("train_batch_size", "train.global_batch"),
          Rule::Copied("train_micro_batch_size_per_gpu", "train.micro_batch"),
          Rule::Applied("gradient_accumulation_steps", "a factor of `train.global_batch`"),
          Rule::Copied("gradient_clipping", "optimizer.clip_norm", "1 without the key, as from DeepSpeed 0.19.3"),
          Rule::Applied("fp16.enabled bf16.enabled bfloat16.enabled", "`train.precision`"),
          Rule::Applied("fp16.loss_scale", "0 is dynamic; another value is a `train.loss_scale` with `factor: 1`"),
          Rule::Applied("fp16.initial_scale_power", "`train.loss_scale.initial` is 2 to this power"),
          Rule::Copied("fp16.loss_scale_window", "train.loss_scale.window"),
          Rule::Unsupported("fp16.hysteresis", "every overflow lowers the scale", "1"),
          Rule::Unsupported("fp16.consecutive_hysteresis", "every overflow lowers the scale", "off"),
          Rule::Unsupported("fp16.min_loss_scale", "the scale stops falling at 1", "1"),
          Rule::NotNeeded("fp16.auto_cast", "the inputs are token ids"),
          Rule::Copied("zero_optimization.stage", "parallel.zero"),
          Rule::Applied("zero_optimization.offload_optimizer.device",
                        "`cpu` is `parallel.offload`; `nvme` is unsupported"),
          Rule::Copied("zero_optimization.cpu_offload", "parallel.offload"),
          Rule::Unsupported("zero_optimization.offload_param.device",
                            "each rank's share of the weights stays on its device", "off"),
          Rule::Unsupported("zero_optimization.offload_optimizer.ratio", "all of the state is offloaded, or none", "1"),
          Rule::NotNeeded("zero_optimization.offload_optimizer.* zero_optimization.offload_param.* aio.*",
                          "Muster manages its own host buffers"),
          Rule::NotNeeded("zero_optimization.overlap_comm zero_optimization.contiguous_gradients "
                          "zero_optimization.reduce_scatter zero_optimization.allgather_partitions "
                          "zero_optimization.round_robin_gradients",
                          "Muster chooses and orders its own collectives"),
          Rule::NotNeeded("zero_optimization.reduce_bucket_size zero_optimization.allgather_bucket_size "
                          "zero_optimization.sub_group_size zero_optimization.stage3_prefetch_bucket_size "
                          "zero_optimization.stage3_param_persistence_threshold "
                          "zero_optimization.stage3_max_live_parameters zero_optimization.stage3_max_reuse_distance",
                          "it tunes DeepSpeed's buffers, and changes no result"),
          Rule::NotNeeded("zero_optimization.stage3_gather_16bit_weights_on_model_save "
                          "zero_optimization.stage3_gather_fp16_weights_on_model_save",
                          "`muster export` makes whole weights from any checkpoint"),
          Rule::Applied("optimizer.type", "Adam and AdamW are `adamw`, Lamb is `lamb`; others are unsupported"),
          Rule::Copied("optimizer.params.lr", "optimizer.lr"),
          Rule::Copied("scheduler.params.warmup_max_lr", "optimizer.lr",
                       "it wins over the optimiser's, and is 0.001 by default under WarmupDecayLR"),
          Rule::Applied("optimizer.params.betas", "`optimizer.beta1` and `optimizer.beta2`"),
          Rule::Copied("optimizer.params.eps", "optimizer.eps"),
          Rule::Copied("optimizer.params.weight_decay", "optimizer.weight_decay", "norms and biases never decay"),
          Rule::Copied("optimizer.params.bias_correction", "optimizer.bias_correction"),
          Rule::Unsupported("optimizer.params.adam_w_mode", "weight decay is always decoupled", "true"),
          Rule::NotNeeded("optimizer.params.torch_adam zero_allow_untested_optimizer zero_force_ds_cpu_optimizer",
                          "Muster has one implementation of each optimiser"),
          Rule::Applied("scheduler.type",
                        "`optimizer.decay`: WarmupLR is `constant`, WarmupDecayLR `linear`, WarmupCosineLR `cosine`"),
          Rule::Copied("scheduler.params.warmup_num_steps", "optimizer.warmup_steps"),
          Rule::Copied("scheduler.params.total_num_steps", "optimizer.decay_steps", "also the default `train.steps`"),
          Rule::Applied("scheduler.params.cos_min_ratio", "`optimizer.min_lr` is this share of the peak"),
          Rule::Unsupported("scheduler.params.warmup_min_lr scheduler.params.warmup_min_ratio", "warm-up starts at 0",
                            "0"),
          Rule::Unsupported("scheduler.params.warmup_type", "warm-up is linear", "linear"),
          Rule::NotNeeded("steps_per_print wall_clock_breakdown memory_breakdown dump_state",
                          "every step's metrics and times are recorded"),
          Rule::NotNeeded("tensorboard.* csv_monitor.* flops_profiler.* comms_logger.*",
                          "see `muster metrics` and `muster profile`"),
          Rule::NotNeeded("prescale_gradients gradient_predivide_factor", "gradients are summed in fp32"),
          Rule::Unsupported("activation_checkpointing.*", "set `train.recompute`, and `parallel.sequence` to split",
                            "off"),
      }};
  return *table;
}

absl::StatusOr<std::vector<Answer>> ApplyDeepSpeedConfig(const std::filesystem::path& file, ImportedJob* job) {
  const absl::StatusOr<std::string> text = ReadTextFile(file, kMaxDeepSpeedConfigBytes);
  if (!text.ok()) return absl::InvalidArgumentError(text.status().message());
  ASSIGN_OR_RETURN(const DocumentNode document, ParseDocument(*text, file.string()));
  std::vector<Setting> settings;
  if (document.kind == DocumentNode::Kind::kMap) RETURN_IF_ERROR(FlattenConfig(document, "", file.string(), &settings));
  if (settings.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat(file.string(), " is not a DeepSpeed config: a JSON object with keys"));
  }

  Settings in(DeepSpeedRules(), settings, job);
  AssumeTransformersTrainer(in, job);
  AssumeDeepSpeedDefaults(in, job);
  SetAsideOpenKeys(in);
  ApplyDeepSpeedPrecision(in, job);
  ApplyDeepSpeedOffload(in);
  ApplyDeepSpeedOptimizer(in, job);
  const bool has_floor_ratio = ApplyDeepSpeedScheduler(in, job);
  in.CopyToJob();
  if (has_floor_ratio) {
    in.Assume("scheduler.params.cos_min_ratio=1e-4");
    const double peak = (job->typed().optimizer().has_lr() ? job->typed() : job->spec()).optimizer().lr();
    in.Put("scheduler.params.cos_min_ratio", "optimizer.min_lr",
           absl::StrFormat("%.12g", peak * in.Number("scheduler.params.cos_min_ratio")));
  }
  if (in.Given("gradient_accumulation_steps")) {
    job->PutAccumulation(in.Count("gradient_accumulation_steps"), in.Origin("gradient_accumulation_steps"));
  }
  return in.answers();
}

}  // namespace muster::client
