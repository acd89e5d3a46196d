#include "client/commands/sweep.h"

#include "gmock/gmock.h"
#include "tests/support/scratch.h"

namespace muster::client {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;

TEST(SweepTest, TheLastKeyChangesFastestAndListsStayWhole) {
  EXPECT_THAT(
      Must(ExpandSweep({"optimizer.lr=1e-5, 3e-5", "lora.targets=[q,v],'a,b'"}, {"seed=1"})),
      ElementsAre(FieldsAre("lr=1e-5,targets=1", ElementsAre("seed=1", "optimizer.lr=1e-5", "lora.targets=[q,v]")),
                  FieldsAre("lr=1e-5,targets=2", ElementsAre("seed=1", "optimizer.lr=1e-5", "lora.targets='a,b'")),
                  FieldsAre("lr=3e-5,targets=1", testing::_), FieldsAre("lr=3e-5,targets=2", testing::_)));
  EXPECT_THAT(Must(ExpandSweep({"model.dropout=0", "lora.dropout=0.1"}, {})),
              ElementsAre(FieldsAre("model.dropout=0,lora.dropout=0.1", testing::_)));
  EXPECT_THAT(Must(ExpandSweep({}, {})), ElementsAre(FieldsAre("", ElementsAre())));
}

TEST(SweepTest, EachMistakeIsRefusedWithItsFix) {
  const std::string ten = "=0,1,2,3,4,5,6,7,8,9";
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases = {
      {{"optimizer.lr"}, "write a key and values"},
      {{"optimizer.lr=1,2,"}, "a value is empty"},
      {{"optimizer.lr=1,1"}, "1 comes twice"},
      {{"seed=2,3"}, "has this key too"},
      {{"name=a,b"}, "each job gets its own"},
      {{"a" + ten, "b" + ten, "c" + ten, "d" + ten}, "more than 1000 jobs"}};
  for (const auto& [sweeps, expected] : cases)
    EXPECT_THAT(ExpandSweep(sweeps, {"seed=1"}), FailsWith(absl::StatusCode::kInvalidArgument, expected));
}

}  // namespace
}  // namespace muster::client
