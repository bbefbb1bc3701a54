#include "settings.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <regex>
#include <sstream>
#include <variant>

#include "host.h"

namespace sfi::ggml {
namespace {

// As in sfi_cuda/config.py. A test compares them.
constexpr int32_t kMostTokens = 1 << 28, kDefaultDenseUntil = 6144;
constexpr int32_t kNone = -1;

struct Count {
  int32_t* to;
  int32_t least = 0;
  bool may_be_none = false;
};
struct Flag {
  int32_t* to;
};
using Field = std::variant<Count, Flag, float*>;

template <class Number>
bool read_number(const std::string& text, Number& to) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), to);
  return error == std::errc() && end == text.data() + text.size();
}

void assign(const std::string& name, const std::string& given, const Field& field) {
  std::string value = given;
  for (char& c : value) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  const auto require = [&](bool holds, const std::string& wanted) {
    if (!holds) throw std::runtime_error(name + " is '" + given + "', but must be " + wanted);
  };
  if (const auto* count = std::get_if<Count>(&field)) {
    if (count->may_be_none && value == "none") return void(*count->to = kNone);
    require(
        read_number(value, *count->to) && *count->to >= count->least && *count->to <= kMostTokens,
        "an integer from " + std::to_string(count->least) + " to " + std::to_string(kMostTokens) +
            (count->may_be_none ? ", or none" : ""));
  } else if (const auto* flag = std::get_if<Flag>(&field)) {
    require(value == "true" || value == "false", "true or false");
    *flag->to = value == "true";
  } else {
    require(read_number(value, *std::get<float*>(field)), "a number");
  }
}

void assign_all(const std::string& text, const std::map<std::string, Field>& fields) {
  const std::regex pair(R"(\s*(\w+)\s*=\s*(.*?)\s*)");
  std::istringstream items(text);
  for (std::string item; std::getline(items, item, ',');) {
    std::smatch parts;
    if (item.size() > 100 || !std::regex_match(item, parts, pair))
      throw std::runtime_error("'" + item.substr(0, 100) + "' is not of the form name=value");
    const auto field = fields.find(parts[1]);
    if (field == fields.end()) {
      std::string names;
      for (const auto& known : fields) names += (names.empty() ? "" : ", ") + known.first;
      throw std::runtime_error("the back end has no setting " + parts[1].str() +
                               ", only: " + names);
    }
    assign(parts[1], parts[2], field->second);
  }
}

// The library checks a config when it lays out a layer.
void validate(const sfi_config& config) {
  auto shape = sized<sfi_layer_shape>();
  shape.dtype = SFI_FLOAT16, shape.kv_heads = 1, shape.head_dim = 16, shape.page_size = 1;
  auto layer = sized<sfi_layer>();
  size_t bytes;
  check(sfi_layer_layout(&config, &shape, nullptr, &layer, &bytes));
}

}  // namespace

Settings::Settings(const std::string& text) : config(sized<sfi_config>()) {
  auto schedule = sized<sfi_schedule_params>();
  check(sfi_schedule_defaults(&schedule));
  check(sfi_config_defaults(&config));
  max_fast_steps = schedule.max_fast_steps;
  sfi_config& c = config;
  int32_t scout = kNone, dense_until = kNone;
  assign_all(text, {{"sink", Count{&c.sink}},
                    {"recent", Count{&c.recent, 1}},
                    {"budget", Count{&c.budget, 1, true}},
                    {"scout", Count{&scout, 0, true}},
                    {"block_size", Count{&c.block_size, 1}},
                    {"max_fast_steps", Count{&max_fast_steps}},
                    {"dense_until", Count{&dense_until, 0, true}},
                    {"pack", Flag{&c.pack}},
                    {"fine_sketch", Flag{&c.fine_sketch}},
                    {"estimate_unread", Flag{&c.estimate_unread}},
                    {"alpha", &c.alpha},
                    {"gamma", &c.gamma},
                    {"beta", &c.beta},
                    {"power", &c.power},
                    {"eta", &c.eta},
                    {"lambda_clip", &c.lambda_clip},
                    {"alpha_soft", &c.alpha_soft},
                    {"radius", Count{&c.radius}},
                    {"alpha_cross", &c.alpha_cross},
                    {"temperature", &c.temperature},
                    {"eps", &c.eps}});
  if (c.budget == kNone) {
    c.budget = 0, dense_limit = INT32_MAX;
    return;
  }
  c.scouted = scout == kNone ? c.budget / c.block_size * 3 / 4 * c.block_size : scout;
  if (dense_until == kNone) dense_until = c.budget == schedule.budget ? kDefaultDenseUntil : 0;
  dense_limit = std::max(c.sink + c.budget + c.recent, dense_until);
  validate(c);
}

std::string Settings::summary() const {
  if (!config.budget) return "in dense mode";
  return "with budget=" + std::to_string(config.budget) +
         ", scout=" + std::to_string(config.scouted) + ", recent=" + std::to_string(config.recent) +
         ", and sparse steps beyond " + std::to_string(dense_limit) + " tokens";
}

}  // namespace sfi::ggml
