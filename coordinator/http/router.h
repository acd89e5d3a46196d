// From a request to its response: the route, the token, the parameters, ETags, paging links and errors.
#pragma once

#include "absl/status/statusor.h"
#include "coordinator/http/answer_cache.h"
#include "coordinator/http/cluster_reader.h"
#include "coordinator/http/exchange.h"
#include "coordinator/http/http_server.h"

namespace muster::coordinator {

// Safe to use from any thread.
class Router {
 public:
  explicit Router(const HttpSources& sources) : reader_(sources) {}

  HttpResponse Respond(const HttpRequest& request);

 private:
  absl::StatusOr<HttpResponse> Dispatch(const HttpRequest& request);

  ClusterReader reader_;
  AnswerCache cache_;
};

}  // namespace muster::coordinator
