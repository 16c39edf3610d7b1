// fsdpc/trainer.h: checkpoints.

#include "runtime/api/Handle.h"

using namespace fsdpc;

fsdpc_status fsdpc_trainer_save(fsdpc_trainer *trainer, const char *run_folder, const char *groups,
                                const fsdpc_tensors *blobs, int64_t keep, int64_t wait) {
  return settled(trainer, [&] {
    SaveRequest request{.runFolder = run_folder,
                        .groups = parseGroups(groups),
                        .keep = keep,
                        .inBackground = wait == 0,
                        .omitsFrozen = trainer->omitsFrozen};
    for (const BatchTensor &blob : toBatch(*blobs))
      request.blobs[blob.key].assign(static_cast<const char *>(blob.data), elementsIn(blob.shape));
    trainer->saver.save(*trainer, std::move(request));
  });
}

void fsdpc_trainer_omit_frozen(fsdpc_trainer *trainer, int64_t omits) { trainer->omitsFrozen = omits != 0; }

fsdpc_status fsdpc_trainer_finish_save(fsdpc_trainer *trainer) {
  return guarded([&] { trainer->saver.finish(trainer->communicator()); });
}

fsdpc_status fsdpc_trainer_find_checkpoint(fsdpc_trainer *trainer, const char *run_folder, int64_t step,
                                           const char *groups, fsdpc_blob_fn *receive) {
  return settled(trainer, [&] {
    trainer->found.reset();
    trainer->saver.finish(trainer->communicator());
    trainer->found =
        findCheckpoint(*trainer, run_folder, step >= 0 ? std::optional(step) : std::nullopt, parseGroups(groups),
                       [&](const std::string &warning) { send(receive, "warning", warning); });
    runTogether(trainer->communicator(), "load", [&] {
      if (!trainer->found)
        return;
      send(receive, "step", concat(trainer->found->reader.index().step));
      send(receive, "groups", formatGroups(trainer->found->reader.index().groups));
      for (const auto &[key, bytes] : readBlobs(trainer->found->reader, trainer->communicator()))
        send(receive, key, bytes);
    });
  });
}

fsdpc_status fsdpc_trainer_restore(fsdpc_trainer *trainer) {
  return settled(trainer, [&] {
    const std::optional<FoundCheckpoint> found = std::exchange(trainer->found, std::nullopt);
    if (!found)
      throw Error("no checkpoint has been found to restore");
    restore(*trainer, found->reader);
    trainer->saver.continueFrom(*found);
  });
}
