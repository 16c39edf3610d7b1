#include "runtime/checkpoint/Reader.h"

#include "runtime/support/File.h"

#include <algorithm>

namespace fsdpc {

CheckpointReader::CheckpointReader(std::filesystem::path folder)
    : folder_(std::move(folder)), index_(CheckpointIndex::read(folder_)) {
  checked([&] {
    for (size_t rank = 0; rank < index_.files.size(); ++rank)
      if (const int64_t bytes = File::openForReading(folder_ / fileNameOf(rank)).size();
          bytes != index_.files[rank].bytes)
        throw Error(fileNameOf(rank), " has ", bytes, " bytes, but was saved with ", index_.files[rank].bytes);
  });
}

void CheckpointReader::checked(const std::function<void()> &work) const {
  try {
    work();
  } catch (const AccessError &) {
    throw;
  } catch (const Error &error) {
    throw DamagedCheckpoint(folder_.string(), " is damaged: ", error.what());
  }
}

int64_t CheckpointReader::readPiece(size_t rank, const SavedPiece &piece, const Range &range, std::byte *target) const {
  // Both count from the piece's start.
  const int64_t begin = std::max<int64_t>(range.firstByte - piece.firstByte, 0);
  const int64_t end = std::min(range.firstByte + range.bytes - piece.firstByte, piece.bytes);
  if (begin >= end)
    return 0;
  const File file = File::openForReading(folder_ / fileNameOf(rank));
  block_.resize(kChecksumBlockBytes);
  for (int64_t number = begin / kChecksumBlockBytes; number * kChecksumBlockBytes < end; ++number) {
    const int64_t start = number * kChecksumBlockBytes;
    const std::span block = std::span(block_).first(std::min(kChecksumBlockBytes, piece.bytes - start));
    file.readAt(piece.fileOffset + start, block);
    if (checksumOf(block) != piece.checksums[number])
      throw Error("'", range.key, "' in ", fileNameOf(rank), " does not match its checksum");
    const int64_t first = std::max(begin, start);
    if (target != nullptr)
      std::ranges::copy(block.subspan(first - start, std::min(end, start + kChecksumBlockBytes) - first),
                        target + (piece.firstByte + first - range.firstByte));
  }
  return end - begin;
}

void CheckpointReader::read(const Range &range, std::byte *target) const {
  checked([&] {
    int64_t found = 0;
    for (size_t rank = 0; rank < index_.files.size(); ++rank) {
      const auto piece = index_.files[rank].pieces.find(range.key);
      if (range.rank.value_or(rank) == rank && piece != index_.files[rank].pieces.end())
        found += readPiece(rank, piece->second, range, target);
    }
    if (found != range.bytes)
      throw Error("it holds ", found, " of the ", range.bytes, " bytes wanted of '", range.key, "'");
  });
}

Nonfinite CheckpointReader::findNonfinite(size_t firstRank, size_t stride) const {
  Nonfinite found;
  std::vector<std::byte> bytes;
  for (size_t rank = firstRank; rank < index_.files.size(); rank += stride) {
    const SavedFile &file = index_.files[rank];
    if (file.nonfinite) {
      found.add(*file.nonfinite);
      continue;
    }
    const auto scan = [&](const std::string &key, Dtype dtype) {
      const auto piece = file.pieces.find(key);
      for (int64_t start = 0; piece != file.pieces.end() && start < piece->second.bytes; start += kChecksumBlockBytes) {
        bytes.resize(std::min(kChecksumBlockBytes, piece->second.bytes - start));
        read({key, piece->second.firstByte + start, std::ssize(bytes), rank}, bytes.data());
        found.scan(key, dtype, bytes);
      }
    };
    for (const SavedParameter &parameter : index_.parameters)
      for (const TensorInfo &tensor : parameter.storedTensors())
        scan(tensor.name(), tensor.dtype);
    for (const SavedBuffer &buffer : index_.buffers)
      scan(concat(kBufferPrefix, buffer.name()), buffer.dtype);
  }
  return found;
}

void CheckpointReader::verifyHeader(size_t rank) const {
  checked([&] {
    std::vector<std::byte> header(index_.files[rank].headerBytes);
    File::openForReading(folder_ / fileNameOf(rank)).readAt(0, header);
    if (checksumOf(header) != index_.files[rank].headerChecksum)
      throw Error("the header of ", fileNameOf(rank), " does not match its checksum");
  });
}

void CheckpointReader::verifyAll() const {
  for (const SavedParameter &parameter : index_.parameters)
    for (const TensorInfo &tensor : parameter.storedTensors())
      read({tensor.name(), 0, tensor.bytes()}, nullptr);
  for (size_t rank = 0; rank < index_.files.size(); ++rank) {
    verifyHeader(rank);
    for (const auto &[key, piece] : index_.files[rank].pieces)
      if (key.starts_with(kBufferPrefix) || key.starts_with(kBlobPrefix))
        read({key, 0, piece.bytes, rank}, nullptr);
  }
}

} // namespace fsdpc
