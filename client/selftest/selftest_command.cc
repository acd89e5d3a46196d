#include <algorithm>
#include <cstdlib>
#include <future>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "client/commands/flags.h"
#include "client/selftest/trial.h"
#include "client/ui/terminal.h"
#include "common/base/embedded_files.h"
#include "common/host/installation.h"

namespace muster::client {
namespace {

namespace fs = std::filesystem;
using absl::StrCat;

// Both leave a few seconds for cleaning up.
constexpr absl::Duration kWholeLimit = absl::Seconds(470);
constexpr absl::Duration kQuickLimit = absl::Seconds(56);
constexpr absl::Duration kDriverLimit = absl::Seconds(30);

struct SelftestArguments {
  std::string device = "auto";
  bool quick = false;
  bool list = false;
  std::vector<std::string> names;
  std::optional<double> timeout_seconds;
};

absl::StatusOr<std::vector<SelftestCheck>> ChooseChecks(const SelftestArguments& arguments) {
  std::vector<SelftestCheck> checks = CorrectnessChecks();
  std::ranges::move(RecoveryChecks(), std::back_inserter(checks));
  std::ranges::move(SpeedChecks(), std::back_inserter(checks));
  const auto called = [](const SelftestCheck& check, std::string_view name) {
    return check.name == name || check.name.starts_with(StrCat(name, "."));
  };
  if (arguments.quick && !arguments.names.empty()) {
    return absl::InvalidArgumentError("--quick and --check both choose the checks; give one of them");
  }
  const std::vector<std::string> names = absl::StrSplit(absl::StrJoin(arguments.names, ","), ',', absl::SkipEmpty());
  for (const std::string& name : names) {
    if (std::ranges::any_of(checks, [&](const SelftestCheck& check) { return called(check, name); })) continue;
    return absl::InvalidArgumentError(
        StrCat("--check: there is no check ", name, "; `muster selftest --list` names them"));
  }
  std::erase_if(checks, [&](const SelftestCheck& check) {
    if (names.empty()) return arguments.quick && !check.quick;
    return std::ranges::none_of(names, [&](const std::string& name) { return called(check, name); });
  });
  return checks;
}

// A machine whose GPUs are unusable must not pass on its CPU unasked.
absl::StatusOr<std::vector<GpuInfo>> ChooseGpus(const std::string& device) {
  if (device == "cpu") return std::vector<GpuInfo>();
  std::packaged_task<Gpus()> find(FindGpus);
  std::future<Gpus> found = find.get_future();
  std::thread(std::move(find)).detach();
  if (found.wait_for(absl::ToChronoSeconds(kDriverLimit)) != std::future_status::ready) {
    return absl::DeadlineExceededError("the NVIDIA driver does not answer; check nvidia-smi");
  }
  const Gpus gpus = found.get();
  if (gpus.usable() || (device == "auto" && !gpus.present)) return gpus.devices;
  return absl::FailedPreconditionError(StrCat(gpus.trouble, ". --device cpu tests the CPU"));
}

absl::StatusOr<fs::path> MakeScratchFolder() {
  std::string pattern = fs::absolute(fs::temp_directory_path() / "muster-selftest-XXXXXX").string();
  if (mkdtemp(pattern.data()) == nullptr) return FileError("cannot make", pattern);
  return fs::path(pattern);
}

class Selftest {
 public:
  Selftest(const SelftestArguments& arguments, bool json)
      : arguments_(arguments), json_(json), deadline_(absl::Now() + (arguments.quick ? kQuickLimit : kWholeLimit)) {
    report_.set_passed(true);
  }

  absl::Status Run(const std::vector<SelftestCheck>& checks) {
    const absl::Status engine = CheckEngineUsable();
    const absl::StatusOr<std::vector<GpuInfo>> gpus = engine.ok() ? ChooseGpus(arguments_.device) : engine;
    if (!gpus.ok()) {
      report_.set_passed(false);
      report_.add_checks()->set_name("machine");
      report_.mutable_checks(0)->set_detail(gpus.status().message());
      if (json_) PrintJson(report_);
      return gpus.status();
    }
    report_.set_device(gpus->empty() ? "CPU" : StrCat(gpus->size(), " x ", gpus->front().name));
    ASSIGN_OR_RETURN(const fs::path folder, MakeScratchFolder());
    setenv("MUSTER_CACHE_DIR", (folder / "cache").c_str(), /*overwrite=*/1);
    std::string text;
    for (const EmbeddedFile& page : ManualPages()) text += page.bytes;
    RETURN_IF_ERROR(ReplaceFile(folder / "manual.txt", text));

    Show(StrCat("Testing Muster on ", report_.device(), "."));
    for (auto check = checks.begin(); check != checks.end(); ++check) {
      Trial trial{*gpus, folder / "manual.txt", folder / check->name, DeadlineOf({check, checks.end()})};
      RunCheck(*check, trial);
    }
    if (json_) PrintJson(report_);
    const auto failed = std::ranges::count(report_.checks(), false, &v1::SelftestReport::Check::passed);
    if (failed > 0) {
      return absl::AbortedError(
          StrCat(failed, " of ", checks.size(), " checks failed; their jobs and logs are in ", folder.string()));
    }
    fs::remove_all(folder);
    Show(StrCat("All checks passed on ", report_.device(), "."));
    return absl::OkStatus();
  }

 private:
  // Of the first of those that are left. Each later one keeps a share of the time, whatever hangs before it.
  absl::Time DeadlineOf(std::span<const SelftestCheck> left) const {
    if (arguments_.timeout_seconds) return absl::Now() + absl::Seconds(*arguments_.timeout_seconds);
    absl::Time latest = deadline_;
    for (const SelftestCheck& later : left.subspan(1)) latest -= later.limit / (arguments_.quick ? 9 : 3);
    return std::min(latest, absl::Now() + left.front().limit);
  }

  void RunCheck(const SelftestCheck& check, Trial& trial) {
    const absl::Time start = absl::Now();
    absl::Status status = MakeFolders(trial.folder);
    if (status.ok()) status = check.run(trial);
    if (!status.ok()) trial.lines.emplace_back(status.message());
    v1::SelftestReport::Check& result = *report_.add_checks();
    result.set_name(check.name);
    result.set_passed(status.ok());
    result.set_detail(absl::StrJoin(trial.lines, "\n"));
    result.set_seconds(absl::ToDoubleSeconds(absl::Now() - start));
    report_.set_passed(report_.passed() && status.ok());
    std::string lead =
        absl::StrFormat("%-4s  %-18s %5.1fs  ", status.ok() ? "ok" : "FAIL", check.name, result.seconds());
    for (const std::string_view line : absl::StrSplit(result.detail(), '\n')) {
      Show(StrCat(std::exchange(lead, std::string(lead.size(), ' ')), line));
    }
  }

  void Show(const std::string& line) const {
    json_ ? Note(line) : Print(line);
    std::fflush(stdout);
  }

  const SelftestArguments& arguments_;
  bool json_;
  absl::Time deadline_;
  v1::SelftestReport report_;
};

absl::Status RunSelftest(const SelftestArguments& arguments, const CommonArguments& common) {
  if (arguments.device != "auto" && arguments.device != "cpu" && arguments.device != "cuda") {
    return absl::InvalidArgumentError(StrCat("--device: ", arguments.device, " is not a choice; use cpu or cuda"));
  }
  ASSIGN_OR_RETURN(const std::vector<SelftestCheck> checks, ChooseChecks(arguments));
  if (!arguments.list) return Selftest(arguments, common.json).Run(checks);
  std::vector<std::string> names;
  for (const SelftestCheck& check : checks) names.push_back(common.json ? JsonString(check.name) : check.name);
  common.json ? PrintJson(StrCat("[", absl::StrJoin(names, ", "), "]")) : Print(absl::StrJoin(names, "\n"));
  return absl::OkStatus();
}

}  // namespace

void AddSelftestCommand(CLI::App& app) {
  const auto args = std::make_shared<SelftestArguments>();
  CLI::App* selftest =
      AddCommand(app, "selftest", "Checks kernels, training, layouts, recovery and speed on this machine",
                 {"muster selftest", "muster selftest --quick", "muster selftest --check recovery,speed.dense"},
                 WithArguments(args, RunSelftest));
  selftest->add_option("--device", args->device, "cpu or cuda. Default: the GPUs, if there are any")->type_name("KIND");
  selftest->add_flag("--quick", args->quick, "Only the checks that fit in one minute");
  OneWordEach(
      selftest->add_option("--check", args->names, "Only this check, or this group, such as layout. May be repeated"))
      ->type_name("NAME");
  selftest->add_flag("--list", args->list, "Names the checks, and runs none");
  selftest
      ->add_option("--timeout", args->timeout_seconds,
                   "For each check, in place of the limits of 8 minutes or 1 in all")
      ->type_name("SECONDS")
      ->transform(RealNumber(1, 86400));
}

}  // namespace muster::client
