// openapi.yaml against the route table and the contract's messages.
#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "common/base/embedded_files.h"
#include "common/base/field_value.h"
#include "common/base/json.h"
#include "coordinator/http/routes.h"
#include "gmock/gmock.h"
#include "muster/v1/client.pb.h"
#include "yaml-cpp/yaml.h"

namespace muster::coordinator {
namespace {

YAML::Node LoadOpenApi() {
  return YAML::Load(std::string(std::ranges::find(DashboardFiles(), "openapi.yaml", &EmbeddedFile::name)->bytes));
}

TEST(OpenApiTest, DescribesExactlyTheRoutes) {
  const YAML::Node paths = LoadOpenApi()["paths"];
  EXPECT_EQ(paths.size(), Routes().size());
  for (const Route& route : Routes()) {
    SCOPED_TRACE(route.path);
    ASSERT_TRUE(paths[std::string(route.path)].IsDefined());
    const YAML::Node get = paths[std::string(route.path)]["get"];
    EXPECT_EQ(get["security"].IsDefined(), !route.needs_token);
    std::vector<std::string> parameters;
    for (const YAML::Node& parameter : get["parameters"]) {
      if (parameter["in"].as<std::string>("") == "query") parameters.push_back(parameter["name"].as<std::string>());
    }
    EXPECT_THAT(parameters, testing::UnorderedElementsAreArray(route.parameters));
  }
}

TEST(OpenApiTest, HasEveryFieldAndEnumValueOfItsMessages) {
  const std::set<std::string> not_messages = {"Real", "Series", "Points"};
  const YAML::Node schemas = LoadOpenApi()["components"]["schemas"];
  ASSERT_TRUE(schemas["Job"].IsDefined());
  for (const auto& schema : schemas) {
    const auto name = schema.first.as<std::string>();
    if (not_messages.contains(name)) continue;
    const auto* message = v1::Job::descriptor()->file()->pool()->FindMessageTypeByName("muster.v1." + name);
    ASSERT_NE(message, nullptr) << name;
    const YAML::Node properties = schema.second["properties"];
    const bool has_inlined = schema.second["additionalProperties"].IsDefined();
    EXPECT_EQ(properties.size() + (has_inlined ? 1 : 0), message->field_count()) << name;
    for (const auto* field : FieldsOf(*message)) {
      if (has_inlined && field->is_map()) continue;
      const YAML::Node property = properties[std::string(field->name())];
      ASSERT_TRUE(property.IsDefined()) << field->full_name();
      for (int i = 0; field->enum_type() != nullptr && i < field->enum_type()->value_count(); ++i) {
        EXPECT_THAT(property["enum"].as<std::vector<std::string>>(),
                    testing::Contains(EnumName(*field->enum_type()->value(i))));
      }
    }
  }
}

}  // namespace
}  // namespace muster::coordinator
