#include "runtime/exec/Exchange.h"

namespace fsdpc {
namespace {

/// Part `to` of each rank's staging buffer goes to rank `to`, at the place of the rank that it comes from.
std::vector<Piece> piecesOfAllToAll(const Exchange &exchange, int self, int ranks) {
  const int64_t bytes = std::ssize(exchange.staging) / ranks;
  std::vector<Piece> pieces;
  for (int from = 0; from < ranks; ++from)
    for (int to = 0; to < ranks; ++to)
      pieces.push_back({from, exchange.staging.data() + (to * bytes),
                        to == self ? exchange.result + (from * bytes) : nullptr, bytes, ProcessGroup{to, 1, 1}});
  return pieces;
}

} // namespace

void Exchange::issue(Communicator &communicator, Stream &stream) const {
  const ProcessGroup all{0, 1, communicator.size()};
  const int64_t bytes = std::ssize(staging);
  switch (kind) {
  case FSDPC_EXCHANGE_ALL_GATHER:
    communicator.allGather(stream, all, {{staging.data(), result, bytes, dtype}});
    break;
  case FSDPC_EXCHANGE_ALL_TO_ALL:
    communicator.broadcast(stream, all, piecesOfAllToAll(*this, communicator.rank(), all.size));
    break;
  case FSDPC_EXCHANGE_BROADCAST:
    communicator.broadcast(stream, all, {{root, staging.data(), result, bytes}});
    break;
  case FSDPC_EXCHANGE_ALL_REDUCE:
    communicator.allReduceInPlace(stream, all, {{result, result, bytes, dtype}});
    break;
  case FSDPC_EXCHANGE_MAXIMUM:
    communicator.allReduce(stream, all, Reduction::Maximum,
                           {reinterpret_cast<const double *>(staging.data()), staging.size() / sizeof(double)},
                           reinterpret_cast<double *>(result));
    break;
  case FSDPC_EXCHANGE_REDUCE_SCATTER:
    communicator.reduceScatter(stream, all, {{result, staging.data(), bytes / all.size, dtype}}, /*accumulate=*/false);
    break;
  }
}

} // namespace fsdpc
