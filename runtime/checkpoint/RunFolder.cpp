#include "runtime/checkpoint/RunFolder.h"

#include "runtime/checkpoint/Reader.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <iomanip>
#include <iostream>
#include <random>

namespace fs = std::filesystem;

namespace fsdpc {
namespace {

constexpr std::string_view kStepPrefix = "step-";
// Of a checkpoint that is making way for another of its step. It still loads.
constexpr std::string_view kReplacedSuffix = ".replaced";
// Of a superseded checkpoint whose name another has taken. A number follows.
constexpr std::string_view kSetAsideSuffix = ".superseded-";
constexpr std::string_view kDraftPrefix = ".fsdpc-draft-";

std::string nameFor(int64_t step) { return concat(kStepPrefix, std::setfill('0'), std::setw(8), step); }

bool isSetAside(const fs::path &folder) { return folder.extension().string().starts_with(kSetAsideSuffix); }

std::optional<int64_t> stepOf(const fs::path &folder) {
  const std::string name = folder.filename().string();
  int64_t step = -1;
  if (name.starts_with(kStepPrefix))
    std::from_chars(name.data() + kStepPrefix.size(), name.data() + name.size(), step);
  const bool hasKnownSuffix = !folder.has_extension() || folder.extension() == kReplacedSuffix || isSetAside(folder);
  return step >= 0 && folder.stem() == nameFor(step) && hasKnownSuffix ? std::optional(step) : std::nullopt;
}

fs::path newDraftName(const fs::path &runFolder) {
  std::random_device entropy;
  return runFolder / concat(kDraftPrefix, std::hex, entropy(), entropy());
}

std::vector<fs::path> entriesOf(const fs::path &folder) {
  std::error_code error;
  std::vector<fs::path> entries(fs::directory_iterator(folder, error), {});
  if (error && error != std::errc::no_such_file_or_directory)
    throw Error("cannot read the folder ", folder.string(), ": ", error.message());
  return entries;
}

void move(const fs::path &from, const fs::path &to) {
  if (::rename(from.c_str(), to.c_str()) != 0)
    throwSystemError("cannot rename ", from.string(), " to ", to.string());
}

/// What cannot be removed now stays a draft, which a later save removes.
void removeDraft(const fs::path &draft) {
  std::error_code ignored;
  fs::remove_all(draft, ignored);
}

/// Hides it first, so that half a checkpoint never has a checkpoint's name.
void discard(const fs::path &checkpoint) {
  if (!fs::exists(checkpoint))
    return;
  const fs::path hidden = newDraftName(checkpoint.parent_path());
  move(checkpoint, hidden);
  removeDraft(hidden);
}

bool isMarked(const fs::path &checkpoint) {
  std::error_code ignored;
  return fs::exists(checkpoint / kSupersededName, ignored);
}

/// Frees the name of a superseded checkpoint.
void setAside(const fs::path &checkpoint) {
  fs::path aside = checkpoint;
  for (int number = 1; fs::exists(aside); ++number)
    aside.replace_extension(concat(kSetAsideSuffix, number));
  move(checkpoint, aside);
  std::cerr << concat("warning: the superseded checkpoint ", checkpoint.string(), " is now ", aside.string(),
                      "; delete it if you do not need it\n");
}

/// Nothing, if the checkpoint cannot be read.
std::optional<Nonfinite> nonfiniteIn(const fs::path &checkpoint) {
  try {
    return CheckpointReader(checkpoint).findNonfinite();
  } catch (const DamagedCheckpoint &) {
    return std::nullopt;
  }
}

} // namespace

std::vector<ListedCheckpoint> listCheckpoints(const fs::path &runFolder, std::optional<int64_t> onlyStep) {
  std::vector<ListedCheckpoint> listed;
  const std::vector<fs::path> entries = entriesOf(runFolder);
  for (const fs::path &entry : entries)
    if (const std::optional<int64_t> step = stepOf(entry))
      listed.push_back({*step, entry, isMarked(entry)});
  if (listed.empty() && std::ranges::find(entries, fs::path(fileNameOf(0)), &fs::path::filename) != entries.end())
    listed.push_back({CheckpointIndex::read(runFolder).step, runFolder});
  std::erase_if(listed, [&](const ListedCheckpoint &each) { return each.step != onlyStep.value_or(each.step); });
  std::ranges::sort(listed, {}, [](const ListedCheckpoint &each) { return std::pair(-each.step, each.folder); });
  return listed;
}

fs::path runFolderOf(const fs::path &checkpoint) { return (fs::absolute(checkpoint) / "..").lexically_normal(); }

void prepareRunFolder(const fs::path &runFolder) {
  createFolder(runFolder);
  if (fs::exists(runFolder / fileNameOf(0)))
    throw Error(runFolder.string(), " is one checkpoint; save into the folder that holds it");
}

fs::path createDraft(const fs::path &runFolder) {
  for (const fs::path &entry : entriesOf(runFolder)) {
    const File other(entry.filename().string().starts_with(kDraftPrefix)
                         ? ::open(entry.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)
                         : -1,
                     entry);
    if (other.descriptor() >= 0 && ::flock(other.descriptor(), LOCK_EX | LOCK_NB) == 0)
      removeDraft(entry);
  }
  fs::path draft = newDraftName(runFolder);
  createFolder(draft);
  return draft;
}

File holdDraft(const fs::path &draft) {
  File folder = openFolder(draft);
  // Where locks do not work, no draft is ever taken for a dead one either.
  ::flock(folder.descriptor(), LOCK_SH);
  return folder;
}

void publishDraft(const fs::path &draft, int64_t step) {
  const fs::path runFolder = draft.parent_path();
  const fs::path target = runFolder / nameFor(step);
  const fs::path replaced = concat(target.string(), kReplacedSuffix);
  syncFolder(draft);
  for (const fs::path &each : {replaced, target})
    if (isMarked(each))
      setAside(each);
  if (::renameat2(AT_FDCWD, draft.c_str(), AT_FDCWD, target.c_str(), RENAME_EXCHANGE) == 0) {
    syncFolder(runFolder);
    removeDraft(draft);
    return;
  }
  // Either there is nothing to replace, or the file system cannot swap.
  if (fs::exists(target)) {
    discard(replaced);
    move(target, replaced);
  }
  move(draft, target);
  syncFolder(runFolder);
  discard(replaced);
}

void supersede(const fs::path &checkpoint) {
  writeWholeFile(checkpoint / kSupersededName,
                 "A save of another run, or of this one after a rewind, has superseded this checkpoint.\n"
                 "While this file is here, a resume passes it over, and no save deletes it.\n");
}

void reinstate(const fs::path &checkpoint) { fs::remove(checkpoint / kSupersededName); }

void keepLast(const fs::path &runFolder, int64_t step, int64_t keep, const Nonfinite &nonfinite) {
  int64_t kept = 0;
  // What is not finite in the checkpoints that stay. An older one may go if one of those is at least as good.
  std::vector<Nonfinite> staying = {nonfinite};
  std::vector<std::pair<fs::path, Nonfinite>> spared;
  const auto isOutdone = [&](const Nonfinite &other) {
    return std::ranges::any_of(staying, [&](const Nonfinite &each) { return each.isWithin(other); });
  };
  for (const ListedCheckpoint &checkpoint : listCheckpoints(runFolder)) {
    if (checkpoint.step > step || checkpoint.isSuperseded)
      continue;
    const bool hasFinite = isOutdone({});
    if (kept < keep) {
      try {
        const CheckpointReader reader(checkpoint.folder);
        if (!hasFinite)
          staying.push_back(reader.findNonfinite());
        ++kept;
      } catch (const Error &) {
        continue;
      }
    } else if (const auto found = hasFinite ? std::nullopt : nonfiniteIn(checkpoint.folder);
               found && !isOutdone(*found)) {
      staying.push_back(*found);
      spared.emplace_back(checkpoint.folder, *found);
    } else {
      discard(checkpoint.folder);
    }
  }
  for (const auto &each : spared)
    if (std::ranges::any_of(staying, [&](const Nonfinite &other) { return other.isBetterThan(each.second); }))
      discard(each.first);
}

} // namespace fsdpc
