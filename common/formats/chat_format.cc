#include "common/formats/chat_format.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/substitute.h"
#include "common/base/files.h"
#include "common/base/json.h"
#include "common/base/json_file.h"
#include "common/base/outside_files.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/formats/tokenizer_files.h"

namespace muster {
namespace {

namespace fs = std::filesystem;
using NamedTexts = std::map<std::string, std::string>;

constexpr size_t kMaxChatTemplateBytes = 1 << 20;

v1::ChatSpec CompleteChatParts(const v1::ChatSpec& chat) {
  v1::ChatSpec complete;
  const auto use_for_each_role = [&](std::string_view before_role, std::string_view after_role) {
    complete.set_system(absl::StrCat(before_role, "system", after_role));
    complete.set_user(absl::StrCat(before_role, "user", after_role));
    complete.set_assistant(absl::StrCat(before_role, "assistant", after_role));
  };
  if (chat.template_() == v1::CHAT_TEMPLATE_LLAMA3) {
    complete.set_begin("<|begin_of_text|>");
    use_for_each_role("<|start_header_id|>", "<|end_header_id|>\n\n{content}<|eot_id|>");
  } else if (chat.template_() == v1::CHAT_TEMPLATE_HUNYUAN) {
    complete.set_begin("<｜hy_begin▁of▁sentence｜>");
    complete.set_system("{content}");
    complete.set_user("<｜hy_User｜>{content}");
    complete.set_assistant("<｜hy_Assistant｜>{content}<｜hy_eos｜>");
  } else {
    use_for_each_role("<|im_start|>", "\n{content}<|im_end|>");
    complete.set_separator("\n");
  }
  complete.MergeFrom(chat);
  return complete;
}

// Each part becomes a string literal, so nothing in it is read as Jinja.
void WriteTemplateOfParts(const v1::ChatSpec& parts, ChatFormat& format) {
  using Halves = std::pair<std::string, std::string>;
  const Halves system = absl::StrSplit(parts.system(), kChatContent);
  const Halves user = absl::StrSplit(parts.user(), kChatContent);
  const Halves assistant = absl::StrSplit(parts.assistant(), kChatContent);
  format.end_of_turn = assistant.second;
  format.templates["default"] =
      absl::Substitute(R"({{- $0 }}
{%- for message in messages %}
  {%- if message['role'] == 'system' %}
    {{- $1 + message['content'] + $2 }}
  {%- elif message['role'] == 'user' %}
    {{- $3 + message['content'] + $4 }}
  {%- elif message['role'] == 'assistant' %}
    {{- $5 }}
    {%- generation %}{{- message['content'] + $6 }}{%- endgeneration %}
  {%- else %}
    {{- raise_exception('it has no place for the role "' + message['role'] + '"; use system, user or assistant') }}
  {%- endif %}
  {{- $7 }}
{%- endfor %}
{%- if add_generation_prompt %}{{- $5 }}{%- endif %})",
                       JsonString(parts.begin()), JsonString(system.first), JsonString(system.second),
                       JsonString(user.first), JsonString(user.second), JsonString(assistant.first),
                       JsonString(assistant.second), JsonString(parts.separator()));
}

absl::StatusOr<std::string> ReadTemplateFile(const fs::path& file) {
  RETURN_IF_ERROR(RefuseSpecialFile(file));
  return ReadTextFile(file, kMaxChatTemplateBytes);
}

absl::StatusOr<nlohmann::json> ReadJsonIfThere(const fs::path& file) {
  return PathExists(file) ? ReadJsonObject(file) : nlohmann::json::object();
}

// Only "default" and "tool_use" are ever rendered, but an export keeps them all.
std::vector<fs::path> TemplateFilesIn(const fs::path& folder) {
  std::vector<fs::path> files = {folder / "chat_template.jinja"};
  std::error_code error;
  for (fs::directory_iterator it(folder / "additional_chat_templates", error), end; !error && it != end;
       it.increment(error)) {
    if (it->path().extension() == ".jinja") files.push_back(it->path());
  }
  std::sort(files.begin() + 1, files.end());
  return files;
}

// As in transformers, files of their own win over tokenizer_config.json.
absl::StatusOr<NamedTexts> ReadTokenizerTemplates(const fs::path& folder) {
  NamedTexts templates;
  for (const fs::path& file : TemplateFilesIn(folder)) {
    if (!PathExists(file)) continue;
    ASSIGN_OR_RETURN(templates[file.parent_path() == folder ? "default" : file.stem().string()],
                     ReadTemplateFile(file));
  }
  if (!templates.empty()) return templates;
  ASSIGN_OR_RETURN(const nlohmann::json config, ReadJsonIfThere(folder / "tokenizer_config.json"));
  const nlohmann::json& given = JsonAt(config, "chat_template");
  if (given.is_string()) templates["default"] = given.get<std::string>();
  if (!given.is_structured()) return templates;
  for (const auto& [key, entry] : given.items()) {
    const nlohmann::json& name = JsonAt(entry, "name");
    const nlohmann::json& text = entry.is_string() ? entry : JsonAt(entry, "template");
    if (text.is_string()) templates[name.is_string() ? name.get<std::string>() : key] = text.get<std::string>();
  }
  return templates;
}

absl::StatusOr<NamedTexts> ReadSpecialTokens(const fs::path& folder) {
  NamedTexts tokens;
  const auto add_all_of = [&](const nlohmann::json& object) {
    if (!object.is_object()) return;
    for (const auto& [name, value] : object.items()) {
      const nlohmann::json& text = value.is_object() ? JsonAt(value, "content") : value;
      if (name.ends_with("_token") && text.is_string()) tokens.emplace(name, text.get<std::string>());
    }
  };
  for (const char* file : {"tokenizer_config.json", "special_tokens_map.json"}) {
    ASSIGN_OR_RETURN(const nlohmann::json config, ReadJsonIfThere(folder / file));
    add_all_of(config);
    add_all_of(JsonAt(config, "extra_special_tokens"));
  }
  return tokens;
}

absl::Status FillChatFormat(const v1::DataSpec& data, ChatFormat& format) {
  if (!data.chat().has_jinja() && data.chat().template_() != v1::CHAT_TEMPLATE_MODEL) {
    WriteTemplateOfParts(CompleteChatParts(data.chat()), format);
    return absl::OkStatus();
  }
  const bool has_files = data.tokenizer() != kBytesTokenizer;
  const fs::path folder = fs::path(data.tokenizer()).parent_path();
  if (has_files) {
    ASSIGN_OR_RETURN(format.special_tokens, ReadSpecialTokens(folder));
  }
  format.source = data.chat().has_jinja() ? ChatFormat::Source::kFile : ChatFormat::Source::kTokenizer;
  if (data.chat().has_jinja()) {
    ASSIGN_OR_RETURN(format.templates["default"], ReadTemplateFile(data.chat().jinja()));
  } else if (has_files) {
    ASSIGN_OR_RETURN(format.templates, ReadTokenizerTemplates(folder));
  }
  if (format.templates.contains("default")) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "the tokenizer ", data.tokenizer(), " has no ", format.templates.empty() ? "" : "default ",
      "chat template; set data.chat.template to chatml, llama3 or hunyuan, or name a file in data.chat.jinja"));
}

}  // namespace

absl::StatusOr<ChatFormat> ReadChatFormat(const v1::DataSpec& data) {
  ChatFormat format;
  const absl::Status status = FillChatFormat(data, format);
  if (!status.ok()) return absl::InvalidArgumentError(status.message());
  return format;
}

std::vector<fs::path> ChatFormatSources(const v1::DataSpec& data) {
  std::vector<fs::path> files;
  if (!data.chat().has_jinja() && data.chat().template_() != v1::CHAT_TEMPLATE_MODEL) return files;
  const fs::path folder = fs::path(data.tokenizer()).parent_path();
  files = data.chat().has_jinja() ? std::vector<fs::path>{data.chat().jinja()} : TemplateFilesIn(folder);
  if (data.tokenizer() == kBytesTokenizer) return files;
  files.insert(files.end(), {folder / "tokenizer_config.json", folder / "special_tokens_map.json"});
  return files;
}

bool HasChatTemplate(const std::string& tokenizer) {
  if (tokenizer == kBytesTokenizer) return false;
  // One that cannot be read is still the model's, and its fault is told to the job that needs it.
  const absl::StatusOr<NamedTexts> templates = ReadTokenizerTemplates(fs::path(tokenizer).parent_path());
  return !templates.ok() || !templates->empty();
}

bool HasChatParts(const v1::ChatSpec& chat) {
  return chat.has_begin() || chat.has_system() || chat.has_user() || chat.has_assistant() || chat.has_separator();
}

}  // namespace muster
