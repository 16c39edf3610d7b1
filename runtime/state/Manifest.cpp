#include "runtime/state/Manifest.h"

#include "runtime/support/Error.h"
#include "schema/Json.h"

namespace fsdpc {

Manifest parseManifest(std::string_view text) { return nlohmann::json::parse(text).get<Manifest>(); }

StepSettings parseSettings(std::string_view text) {
  try {
    return nlohmann::json::parse(text).get<StepSettings>();
  } catch (const nlohmann::json::exception &error) {
    throw Error("the step's settings do not have the form that fsdpc/trainer.h describes: ", error.what());
  }
}

std::string formatSettings(const std::vector<GroupSettings> &groups) { return printJson(groups); }

std::string formatSetting(const Setting &setting) { return printJson(writeSetting(setting)); }

} // namespace fsdpc
