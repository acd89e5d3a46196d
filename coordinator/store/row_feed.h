// Follows the rows of a job, across rollbacks.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "muster/v1/client.pb.h"

namespace muster::coordinator {

class Database;

class RowFeed {
 public:
  explicit RowFeed(int64_t after_step) : step_(after_step) {}

  // Adds the rows that it has not given yet, or the first of them if they are many. After a rollback they start with
  // the first row that replaces an earlier one.
  absl::Status Read(Database& database, const std::string& job_id,
                    google::protobuf::RepeatedPtrField<v1::StepMetrics>& rows);

 private:
  // Of the last row that the reader has.
  int64_t step_;
  // 0 while there is no such row.
  int64_t generation_ = 0;
};

}  // namespace muster::coordinator
