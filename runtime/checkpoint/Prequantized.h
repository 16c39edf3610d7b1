#pragma once

#include "runtime/checkpoint/WeightFiles.h"

namespace fsdpc {

/// A weight that bitsandbytes has quantised and saved, under its key and some more.
class Prequantized {
public:
  /// Empty if the tensor under `key` is no such weight. It throws if that is one which is incomplete or cannot be read.
  static std::optional<Prequantized> find(const WeightFiles &files, const std::string &key);

  /// Its dtype is float32.
  const Quantized &form() const { return form_; }
  const std::vector<std::string> &keys() const { return keys_; }
  /// The weight's bytes as `QuantizedLayout` has them.
  std::vector<std::byte> read() const;

private:
  struct Field {
    const WeightFiles::Tensor *tensor;
    int64_t offset;
    int64_t bytes;
  };

  /// Without a `dtype`, any will do.
  void addField(const WeightFiles &files, const std::string &key, std::optional<Dtype> dtype, int64_t offset,
                int64_t bytes);
  void describeFourBits(const WeightFiles &files, const std::string &key, const std::string &stateKey);

  Quantized form_;
  std::vector<std::string> keys_;
  std::vector<Field> fields_;
  float meanScale_ = 0;
};

} // namespace fsdpc
