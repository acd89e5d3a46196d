#include "client/ui/watch_view.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/ui/job_view.h"
#include "client/ui/terminal.h"

namespace muster::client {
namespace {

constexpr size_t kEventsKept = 50;
constexpr int kWarningsShown = 2;

struct ViewLine {
  std::string text;
  Colour colour = Colour::kNone;
};

Colour StateColour(v1::JobState state) {
  if (state == v1::JOB_STATE_RUNNING || state == v1::JOB_STATE_COMPLETED) return Colour::kGreen;
  return state == v1::JOB_STATE_FAILED ? Colour::kRed : Colour::kYellow;
}

std::vector<ViewLine> SummaryLines(const v1::Job& job, int columns) {
  std::string facts = absl::StrCat("generation ", job.generation(), "  incidents ", job.incidents_size());
  if (job.last_checkpoint_step() > 0) absl::StrAppend(&facts, "  checkpoint ", job.last_checkpoint_step());
  if (job.has_eval_loss()) absl::StrAppendFormat(&facts, "  eval loss %.4f", job.eval_loss());
  if (job.goodput() > 0) absl::StrAppendFormat(&facts, "  goodput %.1f%%", job.goodput() * 100);
  if (job.grad_norm() != 0) absl::StrAppendFormat(&facts, "  grad norm %.4g", job.grad_norm());
  if (job.loss_scale() > 1) absl::StrAppend(&facts, "  loss scale ", job.loss_scale());
  std::vector<ViewLine> lines = {{JobHeadline(job), StateColour(job.state())}, {ProgressBar(job, columns)}, {facts}};
  for (int i = 0; i < std::min(job.warnings_size(), kWarningsShown); ++i) {
    lines.push_back({"warning: " + job.warnings(i), Colour::kYellow});
  }
  return lines;
}

// At most `room` lines, the first of them blank. Where not all ranks fit, those in trouble come first.
std::vector<ViewLine> RankLines(const v1::Job& job, int room) {
  constexpr int kBlankAndHeading = 2;
  const bool all_fit = job.ranks_size() <= room - kBlankAndHeading;
  const int shown = all_fit ? job.ranks_size() : room - kBlankAndHeading - 1;
  if (shown < 1) return {};
  const auto troubled = [](const v1::Rank& rank) {
    return rank.health() == v1::RANK_HEALTH_SLOW || rank.health() == v1::RANK_HEALTH_LOST;
  };
  std::vector<v1::Rank> ranks(job.ranks().begin(), job.ranks().end());
  if (!all_fit) std::ranges::stable_partition(ranks, troubled);
  ranks.resize(shown);
  std::vector<ViewLine> lines(1);
  for (std::string& text : AlignColumns(RankTable(ranks))) lines.push_back({std::move(text)});
  for (int i = 0; i < shown; ++i) {
    if (troubled(ranks[i])) lines[kBlankAndHeading + i].colour = Colour::kYellow;
  }
  if (!all_fit) lines.push_back({absl::StrCat("and ", job.ranks_size() - shown, " more ranks")});
  return lines;
}

std::vector<ViewLine> EventLines(const std::deque<v1::Event>& events, int room) {
  const auto shown = std::min<int64_t>(std::ssize(events), room - 1);
  if (shown < 1) return {};
  std::vector<ViewLine> lines(1);
  for (auto event = events.end() - shown; event != events.end(); ++event) {
    lines.push_back({EventLine(*event), SeverityColour(event->severity())});
  }
  return lines;
}

}  // namespace

void WatchView::Take(const v1::WatchJobResponse& update) {
  if (update.has_job()) job_ = update.job();
  for (const v1::StepMetrics& row : update.metrics()) {
    while (!losses_.empty() && losses_.back().step >= row.step()) losses_.pop_back();
    if (row.has_loss()) losses_.push_back({row.step(), row.loss()});
  }
  events_.insert(events_.end(), update.events().begin(), update.events().end());
  while (events_.size() > kEventsKept) events_.pop_front();
}

std::vector<std::string> WatchView::Draw(WindowSize size, bool unicode, const std::string& footer) const {
  std::vector<ViewLine> lines = SummaryLines(job_, size.columns);
  const int body_rows = std::max(size.rows - (footer.empty() ? 0 : 1), 1);
  const int room = body_rows - static_cast<int>(lines.size());
  const std::vector<ViewLine> ranks = RankLines(job_, room * 3 / 10);
  const std::vector<ViewLine> events = EventLines(events_, room / 4);
  const auto plot_rows = static_cast<int>(room - ranks.size() - events.size() - 1);
  const std::vector<std::string> plot = PlotLoss(losses_, size.columns, plot_rows, unicode);
  if (!plot.empty()) lines.emplace_back();
  for (const std::string& text : plot) lines.push_back({text});
  lines.insert(lines.end(), ranks.begin(), ranks.end());
  lines.insert(lines.end(), events.begin(), events.end());
  if (!footer.empty() || std::ssize(lines) > body_rows) lines.resize(body_rows);
  if (!footer.empty() && size.rows > 1) lines.push_back({footer});

  std::vector<std::string> drawn;
  for (const ViewLine& line : lines) drawn.push_back(Coloured(Clipped(line.text, size.columns), line.colour));
  return drawn;
}

}  // namespace muster::client
