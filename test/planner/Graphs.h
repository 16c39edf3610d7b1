#pragma once

#include "planner/Graph.h"
#include "planner/Machine.h"

namespace fsdpc::planner {

/// A block's two matmuls, with a tensor between them and one after. Backward takes twice as long.
struct Block {
  double seconds = 1;
  int64_t weightBytes = 1024;
  int64_t innerBytes = 1024;
  int64_t outputBytes = 1024;
};

/// A flop takes a second, memory takes no time, and 1024 bytes cross the link in `linkSeconds`.
inline Machine plainMachine(double linkSeconds, double computeShare = 0, double hopSeconds = 0) {
  const Link link{1024 / linkSeconds, 1024 / linkSeconds, hopSeconds, computeShare};
  Machine machine;
  machine.ranksPerHost = 8;
  machine.streamBytesPerSecond = machine.updateBytesPerSecond = 1e30;
  machine.insideHost = machine.betweenHosts = link;
  return machine;
}

inline Graph chainOf(const std::vector<Block> &blocks, int64_t microBatches = 1) {
  Graph graph;
  graph.ranks = graph.shards = 2;
  graph.microBatches = microBatches;
  std::vector<int> makers;
  const auto add = [&](int block, double seconds, const std::vector<int> &inputs, int64_t bytes) {
    const std::string name = "h." + std::to_string(block);
    Call call{"matmul", name, name, {Work::Kind::Matmul, 1, seconds}};
    for (const int tensor : inputs)
      if (tensor >= 0)
        call.reads.push_back({tensor, makers[tensor]});
    call.weights = {block};
    call.makes = {static_cast<int>(makers.size())};
    makers.push_back(static_cast<int>(graph.calls.size()));
    graph.tensorBytes.push_back(bytes);
    graph.calls.push_back(call);
    return call.makes[0];
  };
  int last = -1;
  for (int number = 0; const Block &block : blocks) {
    const std::string name = "h." + std::to_string(number);
    graph.segments.push_back(
        {name, block.weightBytes / 4, 4, block.weightBytes, block.weightBytes, 0, {{{name + ".w"}, {}}}});
    last =
        add(number, block.seconds / 2, {add(number, block.seconds / 2, {last}, block.innerBytes)}, block.outputBytes);
    ++number;
  }
  graph.backwardStart = static_cast<int>(graph.calls.size());
  last = -1;
  for (int number = static_cast<int>(blocks.size()) - 1; number >= 0; --number) {
    for (const int saved : {2 * number, (2 * number) - 1}) {
      last = add(number, blocks[number].seconds, {last, saved}, saved >= 0 ? graph.tensorBytes[saved] : 64);
      graph.calls.back().gradients = {number};
    }
  }
  return graph;
}

} // namespace fsdpc::planner
