#include "common/job/parsed_job.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <span>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/base/field_value.h"
#include "common/base/free_form.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/formats/hub_names.h"
#include "common/formats/remote.h"
#include "common/job/check.h"
#include "common/job/keys/check_values.h"
#include "common/job/keys/keys.h"
#include "common/job/keys/scalars.h"
#include "common/job/remote_keys.h"
#include "common/rpc/channel.h"

namespace muster {
namespace {

namespace fs = std::filesystem;
using absl::StrCat;
using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using NodeKind = DocumentNode::Kind;

// Reading stops here, a little after the report does.
constexpr size_t kMaxFaultsToFind = 64;

void MarkAsCommandLine(DocumentNode* node) {
  node->line = DocumentNode::kCommandLine;
  for (DocumentNode& child : node->children) MarkAsCommandLine(&child);
}

// Text stays as it was typed, `#` and `:` included, unless it is quoted or opens a list or a section.
absl::StatusOr<DocumentNode> ParseSetValue(std::string_view text, bool takes_one_string) {
  DocumentNode value{.kind = text == "null" ? NodeKind::kNull : NodeKind::kScalar, .text = std::string(text)};
  if (!text.empty() && absl::StrContains(takes_one_string ? "\"'" : "\"'[{", text[0])) {
    ASSIGN_OR_RETURN(value, ParseDocument(text, "the value"));
  }
  MarkAsCommandLine(&value);
  return value;
}

// The place for item `index` of `list`, which may be one past the end.
absl::StatusOr<DocumentNode*> ItemToSet(DocumentNode* list, std::string_view index_text) {
  if (list->kind != NodeKind::kList) {
    DocumentNode only = std::exchange(*list, {.kind = NodeKind::kList, .name = list->name, .line = list->line});
    if (only.kind != NodeKind::kNull) list->children.push_back(std::move(only));
  }
  size_t index = 0;
  if (!absl::SimpleAtoi(index_text, &index) || index > list->children.size()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the list has no place [%s]; use 0 to %d", index_text, list->children.size()));
  }
  if (index == list->children.size()) list->children.push_back({.line = DocumentNode::kCommandLine});
  return &list->children[index];
}

DocumentNode* EntryToSet(DocumentNode* map, std::string_view name) {
  if (map->kind != NodeKind::kMap) *map = {.kind = NodeKind::kMap, .name = map->name, .line = map->line};
  const auto found = std::ranges::find(map->children, name, &DocumentNode::name);
  if (found != map->children.end()) return &*found;
  return &map->children.emplace_back(DocumentNode{.name = std::string(name), .line = DocumentNode::kCommandLine});
}

// Sets `path` below `node`, whose field is `field` (null at the top). An unknown key is left for the binder to report.
absl::Status SetBelow(DocumentNode* node, const FieldDescriptor* field, bool is_list,
                      std::span<const std::string_view> path, std::string_view text) {
  const Descriptor* type = field == nullptr ? v1::JobSpec::descriptor() : field->message_type();
  if (path.empty()) {
    const bool takes_one_string = !is_list && field->cpp_type() == FieldDescriptor::CPPTYPE_STRING;
    ASSIGN_OR_RETURN(DocumentNode value, ParseSetValue(text, takes_one_string));
    value.name = node->name;
    *node = std::move(value);
    return absl::OkStatus();
  }
  if (field != nullptr && IsFreeForm(*field)) {
    RETURN_IF_ERROR(SetBelow(EntryToSet(node, path[0]), field, false, path.subspan(1), text));
    // As with any key, null unsets it.
    if (text == "null" && path.size() == 1) {
      std::erase_if(node->children, [&](const DocumentNode& child) { return child.name == path[0]; });
    }
    return absl::OkStatus();
  }
  if (is_list && field->is_map()) {
    // A name may have dots of its own.
    DocumentNode* entry = EntryToSet(node, absl::StrJoin(path, "."));
    return SetBelow(entry, field->message_type()->map_value(), false, {}, text);
  }
  if (is_list) {
    ASSIGN_OR_RETURN(DocumentNode * item, ItemToSet(node, path[0]));
    RETURN_IF_ERROR(SetBelow(item, field, false, path.subspan(1), text));
    if (item->kind == NodeKind::kNull) node->children.erase(node->children.begin() + (item - node->children.data()));
    return absl::OkStatus();
  }
  if (type == nullptr) return absl::InvalidArgumentError(StrCat(field->name(), " is one value, with nothing below it"));
  const FieldDescriptor* inner = type->FindFieldByName(path[0]);
  // Unsetting a key must not bring its optional section into being.
  if (inner != nullptr && text == "null" && node->kind != NodeKind::kMap) return absl::OkStatus();
  DocumentNode* entry = EntryToSet(node, path[0]);
  return inner == nullptr ? absl::OkStatus() : SetBelow(entry, inner, inner->is_repeated(), path.subspan(1), text);
}

std::string DescribeNode(const DocumentNode& node) {
  if (node.kind == NodeKind::kScalar) return Quoted(node.text);
  return node.kind == NodeKind::kList ? "a list" : node.kind == NodeKind::kMap ? "a section" : "nothing";
}

class JobBinder {
 public:
  JobBinder(fs::path folder, ParsedJob* job) : folder_(std::move(folder)), job_(job) {}

  void ApplySet(std::string_view set, DocumentNode* document) {
    const size_t equals = set.find('=');
    const std::string key(absl::StripAsciiWhitespace(set.substr(0, equals)));
    const std::vector<std::string_view> path = absl::StrSplit(key, absl::ByAnyChar(".[]"), absl::SkipEmpty());
    const absl::Status status = equals == std::string_view::npos || path.empty()
                                    ? absl::InvalidArgumentError("write KEY=VALUE, as in --set train.steps=100")
                                    : SetBelow(document, nullptr, false, path, set.substr(equals + 1));
    if (status.ok()) return;
    const std::string shown = key.empty() ? std::string(set) : key;
    job_->lines[shown] = DocumentNode::kCommandLine;
    Reject(shown, status.message());
  }

  void Bind(const DocumentNode& document) {
    BindSection(document, "", &job_->spec);
    for (const std::string& key : unread_) job_->diagnostics.Mute(key);
    for (const std::string& key : meant_) {
      if (!given_.contains(key)) job_->diagnostics.Mute(key);
    }
  }

 private:
  bool HasFoundEnough() const { return job_->diagnostics.list().size() > kMaxFaultsToFind; }

  void Reject(const std::string& key, std::string_view message) {
    job_->diagnostics.Add(key, message);
    unread_.push_back(key);
  }

  void RejectUnknown(const DocumentNode& entry, const std::string& section, const Descriptor& type) {
    const std::string key = SubKey(section, entry.name);
    const std::optional<std::string> nearest = NearestKey(section, entry.name);
    if (nearest) meant_.push_back(*nearest);
    if (nearest == key) {
      job_->diagnostics.Add(key, "in a file, each part of a dotted key is a section of its own; nest them");
    } else if (!LookalikeIn(entry.name).empty()) {
      job_->diagnostics.Add(key, StrCat("unknown key, with ", LookalikeIn(entry.name), "; type it again in ASCII"));
    } else if (nearest) {
      job_->diagnostics.Add(key, StrCat("unknown key; did you mean ", *nearest, "?"));
    } else if (absl::StrContains(entry.name, ':')) {
      job_->diagnostics.Add(key, "unknown key; put a space after the colon");
    } else {
      const auto add_name = [](std::string* out, const FieldDescriptor* field) { out->append(field->name()); };
      job_->diagnostics.Add(key,
                            StrCat("unknown key; the keys here are ", absl::StrJoin(FieldsOf(type), ", ", add_name)));
    }
    if (nearest == key) unread_.push_back(key);
  }

  // True if the entry's name stood earlier in its section.
  bool RejectRepeat(const DocumentNode& entry, const std::string& key, std::map<std::string_view, int>* first_lines) {
    const auto [first, is_new] = first_lines->emplace(entry.name, entry.line);
    if (is_new) return false;
    job_->lines[key] = entry.line;
    Reject(key, first->second > 0 ? StrCat("is given twice, first on line ", first->second, "; merge the two")
                                  : "is given twice; merge the two");
    return true;
  }

  void BindSection(const DocumentNode& map, const std::string& section, Message* message) {
    std::map<std::string_view, int> first_lines;
    for (const DocumentNode& entry : map.children) {
      if (HasFoundEnough()) return;
      const std::string key = SubKey(section, entry.name);
      job_->lines.try_emplace(key, entry.line);
      if (entry.kind != NodeKind::kNull) given_.insert(key);
      const FieldDescriptor* field = message->GetDescriptor()->FindFieldByName(entry.name);
      if (RejectRepeat(entry, key, &first_lines)) continue;
      if (field == nullptr) {
        RejectUnknown(entry, section, *message->GetDescriptor());
      } else if (const auto fault = LengthFault(entry.children.size()); fault && field->is_repeated()) {
        Reject(key, *fault);
      } else if (entry.kind != NodeKind::kNull && field->is_map()) {
        BindMap(entry, key, *field, message);
      } else if (entry.kind == NodeKind::kList && field->is_repeated()) {
        BindList(entry, key, *field, message);
      } else if (entry.kind != NodeKind::kNull) {
        BindOne(entry, key, *field, message);
      }
    }
  }

  void BindMap(const DocumentNode& map, const std::string& section, const FieldDescriptor& field, Message* message) {
    if (map.kind != NodeKind::kMap) {
      return Reject(section, StrCat("takes names and values, as in {NAME: value}, not ", DescribeNode(map)));
    }
    std::map<std::string_view, int> first_lines;
    for (const DocumentNode& entry : map.children) {
      if (HasFoundEnough()) return;
      const std::string key = SubKey(section, entry.name);
      job_->lines.try_emplace(key, entry.line);
      if (RejectRepeat(entry, key, &first_lines) || entry.kind == NodeKind::kNull) continue;
      if (entry.kind != NodeKind::kScalar) {
        Reject(key, StrCat("takes one value, not ", DescribeNode(entry), "; put it in quotes"));
      } else if (const auto fault = ValueFault(*field.message_type()->map_key(), entry.name + "=" + entry.text)) {
        Reject(key, *fault);
      } else {
        PutMapEntry(message, field, entry.name, entry.text);
      }
    }
  }

  void BindList(const DocumentNode& list, const std::string& key, const FieldDescriptor& field, Message* message) {
    for (size_t i = 0; i < list.children.size() && !HasFoundEnough(); ++i) {
      job_->lines.try_emplace(ItemKey(key, i), list.children[i].line);
      BindOne(list.children[i], ItemKey(key, i), field, message);
    }
    // With an item missing, later faults would name the wrong ones.
    if (CountValues(*message, field) != list.children.size()) unread_.push_back(key);
  }

  // No field gives its type, so it has the one that YAML gives it.
  nlohmann::json BindFreeForm(const DocumentNode& node, const std::string& key) {
    if (node.kind == NodeKind::kNull) return nullptr;
    if (node.kind == NodeKind::kScalar) {
      if (const std::optional<bool> flag = ParseFlag(node.text); flag && !node.quoted) return *flag;
      if (const auto number = ParseNumber(node.text); number.ok() && std::isfinite(*number) && !node.quoted) {
        return *number;
      }
      if (ValidUtf8Length(node.text) < node.text.size()) Reject(key, "holds a byte that is not UTF-8; remove it");
      return RepairUtf8(node.text);
    }
    nlohmann::json value = node.kind == NodeKind::kMap ? nlohmann::json::object() : nlohmann::json::array();
    std::map<std::string_view, int> first_lines;
    for (const DocumentNode& child : node.children) {
      if (HasFoundEnough()) break;
      if (node.kind == NodeKind::kList) {
        value.push_back(BindFreeForm(child, ItemKey(key, value.size())));
      } else if (!RejectRepeat(child, SubKey(key, child.name), &first_lines)) {
        value[RepairUtf8(child.name)] = BindFreeForm(child, SubKey(key, child.name));
      }
    }
    return value;
  }

  void BindOne(const DocumentNode& node, const std::string& key, const FieldDescriptor& field, Message* message) {
    if (IsFreeForm(field)) {
      if (node.kind == NodeKind::kMap) return FreeFormFromJson(BindFreeForm(node, key), PutSection(message, field));
      return Reject(key, StrCat("takes names and values, as in {NAME: value}, not ", DescribeNode(node)));
    }
    if (const Descriptor* type = field.message_type()) {
      if (node.kind == NodeKind::kMap) return BindSection(node, key, PutSection(message, field));
      if (key == "parallel" && absl::EqualsIgnoreCase(node.text, "auto")) {
        return job_->spec.mutable_parallel()->set_auto_(true);
      }
      return Reject(key, absl::StrFormat("takes keys and values, as in {%s: ...}, not %s", type->field(0)->name(),
                                         DescribeNode(node)));
    }
    if (node.kind != NodeKind::kScalar) {
      return Reject(key, StrCat("takes one value, not ", DescribeNode(node),
                                field.name() == "command" ? "; put the argument in quotes" : ""));
    }
    absl::StatusOr<FieldValue> value = ParseValue(field, node.text);
    if (!value.ok()) return Reject(key, value.status().message());
    if (HoldsPath(field, node.text)) {
      if (node.text.empty()) return Reject(key, "is empty; give a path");
      const fs::path folder = node.line == DocumentNode::kCommandLine ? fs::path(".") : folder_;
      if (const auto input = RemoteInputOf(key); input && RanksRead(key)) {
        job_->hints[key] = SuggestHubName(node.text, folder, *input);
      }
      if (const auto fault = absl::StrContains(node.text, "://") ? UrlFault(key, node.text) : std::nullopt) {
        return Reject(key, *fault);
      }
      value = AbsolutePathOrUrl(node.text, folder);
    }
    PutValue(message, field, *value);
  }

  fs::path folder_;
  ParsedJob* job_;
  std::set<std::string> given_;
  // Keys whose values were refused, and keys that unknown ones probably stand for.
  std::vector<std::string> unread_;
  std::vector<std::string> meant_;
};

// The line of the key, or else of the nearest section above it. 0 if there is none.
int LineOfKey(const ParsedJob& job, std::string_view key) {
  while (true) {
    if (const auto found = job.lines.find(key); found != job.lines.end()) return found->second;
    const size_t cut = key.find_last_of(".[");
    if (cut == std::string_view::npos) return 0;
    key = key.substr(0, cut);
  }
}

}  // namespace

absl::Status ParsedJob::Report() const {
  if (diagnostics.empty()) return absl::OkStatus();
  std::multimap<int, std::string> by_line;
  std::set<std::string> seen;
  for (const Diagnostics::Fault& fault : diagnostics.list()) {
    const int line = LineOfKey(*this, fault.key);
    const std::string place = line == DocumentNode::kCommandLine ? "--set "
                              : source.empty()                   ? ""
                              : line == 0                        ? StrCat(source, ": ")
                                                                 : StrCat(source, ":", line, ": ");
    std::string text =
        StrCat(place, WithRemoteNames(absl::StrReplaceAll(StrCat(fault.key, ": ", fault.message), aliases)));
    if (const auto hint = hints.find(fault.key); hint != hints.end()) text += hint->second;
    if (kept.contains(fault.key.substr(0, fault.key.find('[')))) text += " (this key has the run's value)";
    if (seen.insert(text).second) by_line.emplace(line > 0 ? line : std::numeric_limits<int>::max(), std::move(text));
  }
  std::vector<std::string> report;
  for (auto& [line, text] : by_line) report.push_back(std::move(text));
  return RefuseJob(std::move(report));
}

ParsedJob ParseJob(DocumentNode document, const std::vector<std::string>& sets, const fs::path& folder) {
  ParsedJob job;
  JobBinder binder(folder, &job);
  document.kind = NodeKind::kMap;
  for (const std::string& set : sets) binder.ApplySet(set, &document);
  binder.Bind(document);
  return job;
}

fs::path AbsolutePath(std::string_view path, const fs::path& folder) {
  const bool at_home = path == "~" || path.starts_with("~/");
  const fs::path whole = at_home ? fs::path(StrCat(HomeFolder().string(), path.substr(1))) : folder / path;
  const fs::path normal = fs::absolute(whole).lexically_normal();
  return normal.has_filename() ? normal : normal.parent_path();
}

std::string AbsolutePathOrUrl(std::string_view path, const fs::path& folder) {
  return IsRemote(path) ? NormalRemote(path).value_or(std::string(path)) : AbsolutePath(path, folder).string();
}

}  // namespace muster
