#include "planner/Machine.h"

#include "planner/Sizes.h"

#include "llvm/ADT/StringSet.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Process.h"

using namespace llvm;

namespace fsdpc::planner {
namespace {

constexpr std::array<std::pair<StringLiteral, StringLiteral>, 4> kBuiltIn = {{
    {
        "cpu",
#include "planner/machines/cpu.json.inc"
    },
    {
        "a100",
#include "planner/machines/a100.json.inc"
    },
    {
        "h100",
#include "planner/machines/h100.json.inc"
    },
    {
        "rtx4090",
#include "planner/machines/rtx4090.json.inc"
    },
}};

/// Reads an object's fields, and keeps the first problem.
class Fields {
public:
  Fields(const json::Value *value, std::string path, std::string &problem)
      : object(value != nullptr ? value->getAsObject() : nullptr), path(std::move(path)), problem(problem) {}

  Fields child(StringRef key) {
    const json::Value *value = find(key);
    if (value != nullptr && value->getAsObject() == nullptr)
      complain(key, "must be an object");
    return {value, path + key.str() + ".", problem};
  }

  double number(StringRef key, double low, double high) {
    const json::Value *value = find(key);
    const std::optional<double> found = value != nullptr ? value->getAsNumber() : std::nullopt;
    if (found && *found >= low && *found <= high)
      return *found;
    complain(key, formatv("must be a number from {0} to {1}", json::Value(low), json::Value(high)).str());
    return low;
  }

  double rate(StringRef key) { return number(key, 1, 1e20); }

  int64_t count(StringRef key) {
    const double found = number(key, 1, 1e6);
    if (found != std::floor(found))
      complain(key, "must be a whole number");
    return static_cast<int64_t>(found);
  }

  std::string text(StringRef key) {
    const json::Value *value = find(key);
    const std::optional<StringRef> found = value != nullptr ? value->getAsString() : std::nullopt;
    if (!found)
      complain(key, "must be a string");
    return found.value_or("").str();
  }

  int64_t bytes(StringRef key) {
    const json::Value *value = find(key);
    if (value == nullptr || !value->getAsString())
      return static_cast<int64_t>(number(key, 0, 1e18));
    Expected<int64_t> size = parseBytes(text(key), "is");
    if (size)
      return *size;
    consumeError(size.takeError());
    complain(key, "must be a size such as 80GiB");
    return 0;
  }

  bool has(StringRef key) const { return object != nullptr && object->get(key) != nullptr; }

  void refuseOthers() {
    if (object != nullptr)
      for (const auto &[key, value] : *object)
        if (!known.contains(key))
          complain(key, "is not a field of a machine");
  }

  void complain(StringRef key, StringRef what) {
    if (problem.empty())
      problem = ("'" + path + key + "' " + what).str();
  }

private:
  const json::Value *find(StringRef key) {
    known.insert(key);
    const json::Value *value = object != nullptr ? object->get(key) : nullptr;
    if (value == nullptr)
      complain(key, "is missing");
    return value;
  }

  const json::Object *object;
  std::string path;
  std::string &problem;
  StringSet<> known;
};

Flops readFlops(Fields fields) {
  const Flops flops{fields.rate("fp32"), fields.rate("bf16")};
  fields.refuseOthers();
  return flops;
}

Link readLink(Fields fields) {
  const Link link{fields.rate("gather_bytes_per_second"), fields.rate("reduce_bytes_per_second"),
                  fields.number("hop_seconds", 0, 100), fields.number("compute_share", 0, 1)};
  fields.refuseOthers();
  return link;
}

HostMemory readHost(Fields fields) {
  const HostMemory host{fields.bytes("memory"), fields.rate("copy_bytes_per_second"),
                        fields.rate("update_bytes_per_second")};
  fields.refuseOthers();
  return host;
}

Disk readDisk(Fields fields) {
  const Disk disk{fields.rate("read_bytes_per_second"), fields.rate("write_bytes_per_second"),
                  fields.number("latency_seconds", 0, 100), fields.number("compute_share", 0, 1)};
  fields.refuseOthers();
  return disk;
}

Tiles readTiles(Fields fields) {
  const Tiles tiles{fields.rate("rows"), fields.rate("columns"), fields.rate("processors"),
                    fields.number("idle_depth", 0, 1e6)};
  fields.refuseOthers();
  return tiles;
}

Power readPower(Fields fields) {
  const Power power{fields.rate("limit_watts"), fields.rate("demand_watts")};
  fields.refuseOthers();
  return power;
}

/// Version 1 described no tiers, so it gets those of the target's default machine.
void upgrade(json::Object &description) {
  if (description.getInteger("version") != 1)
    return;
  const Machine defaults = cantFail(Machine::load(description.getString("target") == "cuda" ? "h100" : "cpu", false));
  for (const char *key : {"host", "disk"})
    description.try_emplace(key, *defaults.description.getAsObject()->get(key));
  description["version"] = 2;
}

/// The file that `fsdpc calibrate` writes.
std::string localPath() {
  const std::string base = sys::Process::GetEnv("XDG_CONFIG_HOME").value_or("");
  return (base.empty() ? sys::Process::GetEnv("HOME").value_or("") + "/.config" : base) + "/fsdpc/machine.json";
}

} // namespace

Expected<json::Value> parseJson(StringRef text) {
  constexpr int kMaxDepth = 32;
  text.consume_front("\xEF\xBB\xBF");
  int depth = 0;
  bool isInString = false;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '"')
      isInString = !isInString;
    else if (isInString)
      at += text[at] == '\\' ? 1 : 0;
    else if (text[at] == ']' || text[at] == '}')
      --depth;
    else if ((text[at] == '[' || text[at] == '{') && ++depth > kMaxDepth)
      return createStringError("it nests more than " + Twine(kMaxDepth) + " deep");
  }
  return json::parse(text);
}

Expected<Machine> Machine::parse(StringRef text, StringRef source) {
  const auto refuse = [&](const Twine &why) { return createStringError("the machine description " + source + why); };
  Expected<json::Value> root = parseJson(text);
  if (!root)
    return refuse(" is not JSON: " + toString(root.takeError()));
  if (json::Object *description = root->getAsObject())
    upgrade(*description);
  std::string problem;
  Fields fields(&*root, "", problem);
  if (const int64_t version = fields.count("version"); version > kMachineVersion)
    return refuse(" has version " + Twine(version) + ", but this release reads up to " + Twine(kMachineVersion));
  const std::string target = fields.text("target");
  if (target != "cpu" && target != "cuda")
    fields.complain("target", "must be cpu or cuda");
  Machine machine{.name = fields.text("name"),
                  .isGpu = target == "cuda",
                  .memoryBytes = fields.bytes("memory"),
                  .runtimeBytes = fields.bytes("runtime_memory"),
                  .ranksPerHost = fields.count("ranks_per_host"),
                  .threads = fields.count("threads"),
                  .matmul = readFlops(fields.child("product_flops")),
                  .attention = readFlops(fields.child("attention_flops")),
                  .streamBytesPerSecond = fields.rate("stream_bytes_per_second"),
                  .updateBytesPerSecond = fields.rate("update_bytes_per_second"),
                  .callSeconds = fields.number("call_seconds", 0, 1),
                  .insideHost = readLink(fields.child("inside_host")),
                  .betweenHosts = readLink(fields.child("between_hosts")),
                  .host = readHost(fields.child("host")),
                  .disk = readDisk(fields.child("disk")),
                  .tiles = fields.has("tiles") ? readTiles(fields.child("tiles")) : Tiles(),
                  .power = fields.has("power") ? readPower(fields.child("power")) : Power(),
                  .windowShare = fields.has("window_share") ? fields.number("window_share", 1e-3, 1) : 1,
                  .description = *root};
  fields.refuseOthers();
  if (!problem.empty())
    return refuse(" is not valid: " + problem);
  return machine;
}

Expected<Machine> Machine::load(StringRef name, bool isGpuByDefault) {
  if (name.empty() && sys::fs::exists(localPath())) {
    Expected<Machine> local = load("local", isGpuByDefault);
    if (!local || local->isGpu == isGpuByDefault)
      return local;
  }
  if (name.empty())
    name = isGpuByDefault ? "h100" : "cpu";
  for (const auto &[known, text] : kBuiltIn)
    if (name == known)
      return parse(text, known);
  const std::string path = name == "local" ? localPath() : name.str();
  const auto file = MemoryBuffer::getFile(path);
  if (file)
    return parse((*file)->getBuffer(), path);
  if (name == "local")
    return createStringError("this machine has no description yet; run fsdpc calibrate, which writes " + path);
  return createStringError(
      "the machine '" + name +
      "' is not cpu, a100, h100, rtx4090 or local, nor a file that can be read: " + file.getError().message());
}

void Machine::useThreads(int64_t count) {
  if (isGpu || count == 0)
    return;
  const double factor = static_cast<double>(count) / static_cast<double>(std::exchange(threads, count));
  for (double *rate : {&matmul.wide, &matmul.narrow, &attention.wide, &attention.narrow, &streamBytesPerSecond})
    *rate *= factor;
}

} // namespace fsdpc::planner
