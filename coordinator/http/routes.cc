#include "coordinator/http/routes.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "common/base/embedded_files.h"
#include "common/base/json.h"
#include "common/base/status.h"
#include "coordinator/http/cluster_reader.h"
#include "coordinator/http/prometheus_text.h"
#include "coordinator/service/loop.h"
#include "coordinator/service/status_cache.h"
#include "coordinator/store/log_store.h"

namespace muster::coordinator {
namespace {

using Served = absl::StatusOr<HttpContent>;

template <typename Messages>
std::string JsonArrayOf(const Messages& messages) {
  const auto add = [](std::string* out, const auto& message) { out->append(ToJson(message)); };
  return absl::StrCat("[", absl::StrJoin(messages, ",", add), "]");
}

absl::StatusOr<std::string> IdOfSubject(ClusterReader& reader, const HttpQuery& query) {
  return reader.sources().loop.JobId(query.subject());
}

Served AssetNamed(std::string_view name) {
  static constexpr std::pair<std::string_view, std::string_view> kTypes[] = {
      {".html", "text/html; charset=utf-8"},
      {".css", "text/css; charset=utf-8"},
      {".js", "text/javascript; charset=utf-8"},
      {".svg", "image/svg+xml"},
      {".yaml", "application/yaml"},
  };
  const auto asset = std::ranges::find(DashboardFiles(), name, &EmbeddedFile::name);
  for (const auto& [ending, type] : kTypes) {
    if (asset != DashboardFiles().end() && absl::EndsWith(name, ending)) {
      return HttpContent{.body = std::string(asset->bytes), .type = type};
    }
  }
  return absl::NotFoundError(absl::StrCat("the dashboard has no file \"", name, "\""));
}

Served HealthRoute(ClusterReader& reader, const HttpQuery&) {
  // The cause names paths, and this route needs no token.
  if (!reader.sources().loop.Call({}, {}).ok())
    return absl::UnavailableError("the coordinator cannot serve; see its log");
  return HttpContent{.body = "ok\n", .type = "text/plain; charset=utf-8"};
}

Served PrometheusRoute(ClusterReader& reader, const HttpQuery&) {
  ASSIGN_OR_RETURN(const auto jobs, reader.sources().status.Jobs({}));
  ASSIGN_OR_RETURN(const auto nodes, reader.sources().status.Nodes());
  std::vector<Shared<v1::Job>> held;
  std::vector<const v1::Job*> detailed;
  for (const v1::Job& job : jobs->message().jobs()) {
    if (!HasOwnSeries(job, absl::Now())) continue;
    // One that has never been placed has no ranks and no incidents to ask for.
    if (job.generation() == 0) {
      detailed.push_back(&job);
      continue;
    }
    auto full = reader.sources().status.Job(job.id());
    // It may just have been deleted.
    if (absl::IsNotFound(full.status())) continue;
    ASSIGN_OR_RETURN(held.emplace_back(), std::move(full));
    detailed.push_back(&held.back()->message());
  }
  return HttpContent{.body = PrometheusText(jobs->message(), detailed, nodes->message()),
                     .type = "text/plain; version=0.0.4; charset=utf-8"};
}

Served JobsRoute(ClusterReader& reader, const HttpQuery& query) {
  v1::ListJobsRequest request;
  ASSIGN_OR_RETURN(const int64_t limit, query.Number("limit", 0, 1, std::numeric_limits<int32_t>::max()));
  request.set_limit(static_cast<int32_t>(limit));
  request.set_after(query.Text("after"));
  ASSIGN_OR_RETURN(const auto list, reader.sources().status.Jobs(request));
  return HttpContent{.body = JsonArrayOf(list->message().jobs()), .next = list->message().next()};
}

Served JobRoute(ClusterReader& reader, const HttpQuery& query) {
  ASSIGN_OR_RETURN(const bool with_ranks, query.Switch("ranks", true));
  ASSIGN_OR_RETURN(const auto job, reader.sources().status.Job(query.subject()));
  if (with_ranks) return HttpContent{.body = job->json()};
  v1::Job brief = job->message();
  brief.clear_ranks();
  return HttpContent{.body = ToJson(brief)};
}

Served SpecRoute(ClusterReader& reader, const HttpQuery& query) {
  ASSIGN_OR_RETURN(const auto job, reader.sources().status.Job(query.subject()));
  ASSIGN_OR_RETURN(v1::JobSpec spec, reader.sources().loop.Ask(&Cluster::Spec, job->message().id()));
  HideEnvFrom(query.reader(), job->message().owner(), spec);
  return HttpContent{.body = ToJson(spec)};
}

Served CheckpointsRoute(ClusterReader& reader, const HttpQuery& query) {
  ASSIGN_OR_RETURN(const auto list, reader.sources().loop.Ask(&Cluster::Checkpoints, query.subject()));
  return HttpContent{.body = JsonArrayOf(list)};
}

Served MetricsRoute(ClusterReader& reader, const HttpQuery& query) {
  ASSIGN_OR_RETURN(const int64_t after, query.Number("after", 0));
  ASSIGN_OR_RETURN(const int64_t limit, query.Number("limit", Store::kMaxRows, 1, Store::kMaxRows));
  ASSIGN_OR_RETURN(const std::string id, IdOfSubject(reader, query));
  Store& store = reader.sources().store;
  ASSIGN_OR_RETURN(const auto page, store.ListMetrics(id, after, static_cast<int>(limit)));
  HttpContent content{.body = JsonArrayOf(page.metrics())};
  if (page.metrics().empty()) return content;
  // A page of wide rows ends before its limit, so its length says nothing.
  const int64_t last = page.metrics().rbegin()->step();
  ASSIGN_OR_RETURN(const auto rest, store.ListMetrics(id, last, 1));
  if (!rest.metrics().empty()) content.next = absl::StrCat(last);
  return content;
}

// One array of points, each as openapi.yaml describes it.
void AppendPoints(const ReducedSeries& series, const std::function<ValueSummary(const SeriesBucket&)>& value_in,
                  std::string& json) {
  const auto number = [](double value) { return std::isfinite(value) ? absl::StrFormat("%.7g", value) : "null"; };
  const char* separator = "";
  for (const SeriesBucket& bucket : series.buckets) {
    const ValueSummary value = value_in(bucket);
    if (value.count + value.not_finite == 0) continue;
    const double mean = value.count > 0 ? value.sum / value.count : std::numeric_limits<double>::quiet_NaN();
    absl::StrAppend(&json, separator, "[", value.count > 0 ? value.max_step : bucket.first_step, ",", number(mean), ",",
                    number(value.min), ",", number(value.max), ",", value.count, ",", value.not_finite, "]");
    separator = ",";
  }
}

std::string ExtraSeriesJson(const ReducedSeries& series) {
  std::set<std::string> names;
  for (const SeriesBucket& bucket : series.buckets) {
    for (const auto& [name, value] : bucket.extra) {
      if (names.size() < kMaxChartedExtras) names.insert(name);
    }
  }
  std::string json;
  for (const std::string& name : names) {
    absl::StrAppend(&json, json.empty() ? "" : ",", JsonString(name), ":[");
    AppendPoints(
        series,
        [&](const SeriesBucket& bucket) {
          return bucket.extra.contains(name) ? bucket.extra.at(name) : ValueSummary();
        },
        json);
    json += ']';
  }
  return absl::StrCat("{", json, "}");
}

Served SeriesRoute(ClusterReader& reader, const HttpQuery& query) {
  ASSIGN_OR_RETURN(const int64_t from, query.Number("from", 0));
  ASSIGN_OR_RETURN(const int64_t to, query.Number("to", HttpQuery::kNoLimit, from));
  ASSIGN_OR_RETURN(const int64_t points, query.Number("points", 500, 1, 4000));
  const std::string all_names = absl::StrCat(absl::StrJoin(kSeriesNames, ","), ",extra");
  const std::vector<std::string> names = absl::StrSplit(query.Text("names", all_names), ',');
  for (const std::string& name : names) {
    if (name != "extra" && std::ranges::count(kSeriesNames, name) == 0) {
      return absl::InvalidArgumentError(absl::StrCat("names holds \"", name, "\"; choose among ", all_names));
    }
  }
  ASSIGN_OR_RETURN(const std::string id, IdOfSubject(reader, query));
  ASSIGN_OR_RETURN(const ReducedSeries series, reader.series().Reduce(id, from, to, static_cast<int>(points)));
  const bool empty = series.buckets.empty();
  std::string json =
      absl::StrCat("{\"first_step\":", empty ? 0 : series.buckets.front().first_step,
                   ",\"last_step\":", empty ? 0 : series.buckets.back().last_step, ",\"width\":", series.width);
  for (size_t field = 0; field < kSeriesNames.size(); ++field) {
    if (std::ranges::count(names, kSeriesNames[field]) == 0) continue;
    absl::StrAppend(&json, ",\"", kSeriesNames[field], "\":[");
    AppendPoints(series, [&](const SeriesBucket& bucket) { return bucket.values[field]; }, json);
    json += ']';
  }
  if (std::ranges::count(names, "extra") > 0) absl::StrAppend(&json, ",\"extra\":", ExtraSeriesJson(series));
  return HttpContent{.body = json + '}'};
}

Served EventsRoute(ClusterReader& reader, const HttpQuery& query) {
  ASSIGN_OR_RETURN(const int64_t after, query.Number("after", 0));
  ASSIGN_OR_RETURN(const std::string id, IdOfSubject(reader, query));
  ASSIGN_OR_RETURN(const auto page, reader.sources().store.ListEvents(id, after));
  const bool full = page.events_size() == Store::kMaxEvents;
  return HttpContent{.body = JsonArrayOf(page.events()),
                     .next = full ? absl::StrCat(page.events().rbegin()->id()) : ""};
}

Served LogsRoute(ClusterReader& reader, const HttpQuery& query) {
  ASSIGN_OR_RETURN(int64_t after, query.Number("after", 0));
  ASSIGN_OR_RETURN(const int64_t tail, query.Number("tail", 0, 1, 10000));
  ASSIGN_OR_RETURN(const int64_t number, query.Number("rank", 0, 0, std::numeric_limits<int>::max()));
  const std::optional<int> rank = query.Has("rank") ? std::optional(static_cast<int>(number)) : std::nullopt;
  ASSIGN_OR_RETURN(const std::string id, IdOfSubject(reader, query));
  if (tail > 0) {
    ASSIGN_OR_RETURN(const int64_t start, reader.sources().logs.CursorBeforeTail(id, rank, tail));
    after = std::max(after, start);
  }
  ASSIGN_OR_RETURN(const auto page, reader.sources().logs.Read(id, rank, after));
  return HttpContent{.body = ToJson(page)};
}

Served NodesRoute(ClusterReader& reader, const HttpQuery&) {
  ASSIGN_OR_RETURN(const auto list, reader.sources().status.Nodes());
  return HttpContent{.body = JsonArrayOf(list->message().nodes())};
}

}  // namespace

std::string HttpQuery::Text(std::string_view name, std::string_view otherwise) const {
  const auto found = parameters_.find(name);
  return found == parameters_.end() ? std::string(otherwise) : found->second;
}

absl::StatusOr<int64_t> HttpQuery::Number(std::string_view name, int64_t otherwise, int64_t least, int64_t most) const {
  if (!Has(name)) return otherwise;
  const std::string text = Text(name);
  int64_t number = 0;
  if (absl::SimpleAtoi(text, &number) && number >= least && number <= most) return number;
  return absl::InvalidArgumentError(absl::StrCat(name, " is \"", text, "\"; it must be a whole number from ", least,
                                                 most == kNoLimit ? " up" : absl::StrCat(" to ", most)));
}

absl::StatusOr<bool> HttpQuery::Switch(std::string_view name, bool otherwise) const {
  if (!Has(name)) return otherwise;
  const std::string text = Text(name);
  if (text == "true" || text == "false") return text == "true";
  return absl::InvalidArgumentError(absl::StrCat(name, " is \"", text, "\"; it must be true or false"));
}

std::span<const Route> Routes() {
  static const std::vector<Route> routes = {
      {"/", false, {}, [](ClusterReader&, const HttpQuery&) { return AssetNamed("index.html"); }},
      {"/assets/{file}", false, {}, [](ClusterReader&, const HttpQuery& query) { return AssetNamed(query.subject()); }},
      {"/openapi.yaml", false, {}, [](ClusterReader&, const HttpQuery&) { return AssetNamed("openapi.yaml"); }},
      {"/healthz", false, {}, HealthRoute},
      {"/metrics", true, {}, PrometheusRoute},
      {"/api/v1/jobs", true, {"after", "limit"}, JobsRoute},
      {"/api/v1/jobs/{job}", true, {"ranks"}, JobRoute},
      {"/api/v1/jobs/{job}/spec", true, {}, SpecRoute, /*personal=*/true},
      {"/api/v1/jobs/{job}/metrics", true, {"after", "limit"}, MetricsRoute},
      {"/api/v1/jobs/{job}/series", true, {"from", "to", "points", "names"}, SeriesRoute},
      {"/api/v1/jobs/{job}/events", true, {"after"}, EventsRoute},
      {"/api/v1/jobs/{job}/checkpoints", true, {}, CheckpointsRoute},
      {"/api/v1/jobs/{job}/logs", true, {"after", "tail", "rank"}, LogsRoute},
      {"/api/v1/nodes", true, {}, NodesRoute},
  };
  return routes;
}

}  // namespace muster::coordinator
