#pragma once

namespace fsdpc {

/// The whole of `fsdp-ckpt`. Returns its exit status.
int checkpointMain(int argc, char **argv);

} // namespace fsdpc
