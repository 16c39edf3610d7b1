#pragma once

// The rules of docs/gpu.md, and the faults that tests plant in the stand-in.

#include <string_view>

namespace fsdpc::standin {

/// Ends the process. `rule` is a name in the tables of docs/gpu.md.
[[noreturn]] void breakRule(std::string_view rule, std::string_view detail);

inline void require(bool holds, std::string_view rule, std::string_view detail) {
  if (!holds)
    breakRule(rule, detail);
}

/// Plants a fault in this process. `FSDPC_STANDIN_FAULTS` plants a comma-separated list of them at the start.
/// With the suffix `@N`, a fault acts only in the process that uses GPU N.
///
///   skip:FUNCTION   A CUDA function does nothing, as if the back end had not called it.
///   wait:OPERATOR   An ATen operator, such as aten::mm, waits for its stream without telling sync debug mode.
///   hold            The GPU runs work only while the host waits for it.
///   no-driver       The machine has no driver.
///   old-driver      The driver is older than the runtime.
///   no-fabric       The GPU claims fabric handles, which the host cannot make.
///   no-nccl         NCCL cannot start.
///   network         NCCL reports a remote error in the next group.
///   registration    NCCL cannot map a registered buffer.
///   replay-hang     A replayed NCCL group never ends.
void plant(std::string_view fault);
bool isPlanted(std::string_view fault);

} // namespace fsdpc::standin
