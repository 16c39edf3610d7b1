// fsdpc/trainer.h: weights, buffers and the optimizer's state.

#include "runtime/api/Handle.h"
#include "runtime/checkpoint/Weights.h"
#include "runtime/device/cpu/HostMemory.h"
#include "runtime/state/Quantization.h"

using namespace fsdpc;

namespace {

/// The caller's memory for each parameter and buffer that it names, by the tensor's first name.
std::map<std::string, std::byte *> matchWeights(const State &state, const fsdpc_tensors &weights) {
  const Batch tensors = toBatch(weights);
  std::map<std::string, std::optional<TensorInfo>> known;
  for (const BatchTensor &tensor : tensors)
    known[tensor.key];
  for (const ParameterInfo &parameter : state.parameters())
    if (const auto wanted = known.find(parameter.name()); wanted != known.end())
      wanted->second = parameter.dequantized();
  for (const State::Buffer &buffer : state.buffers())
    if (const auto wanted = known.find(buffer.info.name()); wanted != known.end())
      wanted->second = buffer.info;
  std::map<std::string, std::byte *> matched;
  for (const BatchTensor &tensor : tensors) {
    const std::optional<TensorInfo> &found = known[tensor.key];
    if (!found || nameOf(found->dtype) != tensor.dtype || found->shape != tensor.shape)
      throw Error("the model has no ", tensor.dtype, " tensor '", tensor.key, "' of shape ", formatShape(tensor.shape));
    matched[tensor.key] = static_cast<std::byte *>(tensor.data);
  }
  return matched;
}

/// The interface counts declared state from 1, after FSDPC_STATE_WEIGHTS.
size_t checkedState(const State &state, int64_t number) {
  if (number < 1 || std::cmp_greater(number, state.declared().size()))
    throw Error("there is no state number ", number);
  return number - 1;
}

size_t checkedDeviceState(const State &state, int64_t number) {
  const size_t declared = checkedState(state, number);
  if (state.declared()[declared].info.onHost || !state.declared()[declared].isPresent)
    throw Error(state.declared().describe(declared), " is not present on the device");
  return declared;
}

/// Where the caller wants a tensor, ready to be written; or null.
template <typename Key> std::byte *placeIn(const std::map<Key, std::byte *> &targets, const Key &key, int64_t bytes) {
  const auto target = targets.find(key);
  if (target == targets.end())
    return nullptr;
  prefault({target->second, static_cast<size_t>(bytes)});
  return target->second;
}

} // namespace

fsdpc_status fsdpc_trainer_follow_rank_zero(fsdpc_trainer *trainer, const fsdpc_tensors *tensors) {
  return guarded([&] {
    Communicator &communicator = trainer->communicator();
    std::map<std::string, std::byte *> places;
    trainer->agreeOn({.call = "following rank 0"}, [&] { places = matchWeights(trainer->state(), *tensors); });
    for (const BatchTensor &tensor : communicator.size() > 1 ? toBatch(*tensors) : Batch()) {
      const std::span bytes(places[tensor.key], bytesOf(dtypeNamed(tensor.dtype).value(), elementsIn(tensor.shape)));
      const std::vector<std::string> checksums = communicator.exchange(checksumOf(bytes));
      if (std::ranges::count(checksums, checksums.front()) != communicator.size())
        std::ranges::copy(std::as_bytes(std::span<const char>(fromRankZero(communicator, bytes))), bytes.begin());
    }
  });
}

fsdpc_status fsdpc_trainer_part(fsdpc_trainer *trainer, int64_t parameter, int64_t state, fsdpc_part *part) {
  return settled(trainer, [&] {
    State &own = trainer->state();
    Part held;
    if (state == FSDPC_STATE_WEIGHTS) {
      held = own.held(Store::Weights, checkedParameter(own, parameter));
      own.setWeightsLent(true);
    } else {
      const size_t declared = checkedDeviceState(own, state);
      if (own.declared()[declared].info.parameter != checkedParameter(own, parameter))
        throw Error("state number ", state, " is ", own.declared().describe(declared), ", not of parameter number ",
                    parameter);
      held = own.declared().partOf(declared);
    }
    *part = {held.bytes.data(), held.firstElement, held.elements, own.updates[parameter]};
  });
}

fsdpc_status fsdpc_trainer_return_parts(fsdpc_trainer *trainer) {
  return guarded([&] { trainer->state().setWeightsLent(false); });
}

fsdpc_status fsdpc_trainer_load_weights(fsdpc_trainer *trainer, const char *path, const char *frozen_model,
                                        fsdpc_blob_fn *receive) {
  return fsdpc_trainer_load_fitting_weights(trainer, path, frozen_model, 0, nullptr, receive);
}

fsdpc_status fsdpc_trainer_load_fitting_weights(fsdpc_trainer *trainer, const char *path, const char *frozen_model,
                                                int64_t count, const char *const *reshaped, fsdpc_blob_fn *receive) {
  return settled(trainer, [&] {
    WeightsOutcome outcome;
    runTogether(trainer->communicator(), "loading weights", [&] {
      outcome = loadWeights(*trainer, {.paths = {path},
                                       .frozenModel = frozen_model,
                                       .allowsMissing = true,
                                       .allowsUnused = true,
                                       .reshaped = std::set<std::string>(reshaped, reshaped + count)});
    });
    agree(trainer->communicator(),
          {.call = "loading weights",
           .facts = {{"the weights to load", concat("digest ", std::hex, outcome.digest), concat(" in ", path)}}});
    for (const std::string &name : outcome.missing)
      send(receive, "missing", name);
    for (const std::string &name : outcome.unused)
      send(receive, "unused", name);
  });
}

fsdpc_status fsdpc_trainer_share_buffers(fsdpc_trainer *trainer, const fsdpc_tensors *buffers) {
  return queued(trainer, [&] {
    const auto places = matchWeights(trainer->state(), *buffers);
    for (const State::Buffer &buffer : trainer->state().buffers())
      if (const auto place = places.find(buffer.info.name());
          place != places.end() && place->second != buffer.tensor.data_ptr())
        buffer.tensor.set_(trainer->device().wrap(place->second, buffer.info.shape, buffer.info.dtype));
  });
}

fsdpc_status fsdpc_trainer_get_weights(fsdpc_trainer *trainer, const fsdpc_tensors *weights) {
  return settled(trainer, [&] {
    std::map<std::string, std::byte *> targets;
    runTogether(trainer->communicator(), "state_dict", [&] { targets = matchWeights(trainer->state(), *weights); });
    trainer->gatherWeights([&](const TensorInfo &info, std::span<const std::byte> bytes) {
      const TensorInfo whole = info.dequantized();
      std::byte *place = placeIn(targets, info.name(), whole.bytes());
      if (place != nullptr && info.quantized)
        dequantize(*info.quantized, bytes, 0, whole.elements(), place);
      else if (place != nullptr)
        std::ranges::copy(bytes, place);
    });
  });
}

fsdpc_status fsdpc_trainer_optimizer_states(fsdpc_trainer *trainer, fsdpc_state_fn *receive) {
  return settled(trainer, [&] {
    const DeclaredState &declared = trainer->state().declared();
    for (size_t number = 0; number < declared.size(); ++number) {
      const auto &[info, isPresent, value] = declared[number];
      const std::string dtype(nameOf(info.dtype));
      const fsdpc_state_info described = {
          .number = static_cast<int64_t>(number) + 1,
          .parameter = static_cast<int64_t>(info.parameter),
          .tensor = {info.key.c_str(), dtype.c_str(), std::ssize(info.shape), info.shape.data(), nullptr},
          .on_host = info.onHost ? 1 : 0,
          .is_number = info.isNumber ? 1 : 0,
          .is_present = isPresent ? 1 : 0,
          .value = value};
      receive(&described);
    }
  });
}

fsdpc_status fsdpc_trainer_replace_optimizer_state(fsdpc_trainer *trainer, int64_t count, const int64_t *states,
                                                   const double *values) {
  return settled(trainer, [&] {
    const char *const call = "replacing the optimizer's state";
    std::map<size_t, double> present;
    Intent intent{.call = call};
    intent.error = errorOf([&] {
      const DeclaredState &declared = trainer->state().declared();
      for (int64_t index = 0; index < count; ++index)
        present[checkedState(trainer->state(), states[index])] = values[index];
      for (const auto &[number, value] : present)
        intent.facts.push_back({concat("the optimizer's state ", declared.describe(number)),
                                declared[number].info.onHost ? formatSetting(value) : "a tensor"});
      std::ranges::sort(intent.facts, {}, &Fact::description);
    });
    trainer->agreeOn({.call = call}, [] {});
    agree(trainer->communicator(), intent);
    trainer->replaceOptimizerState(present);
  });
}

fsdpc_status fsdpc_trainer_get_optimizer_state(fsdpc_trainer *trainer, const int64_t *states,
                                               const fsdpc_tensors *wholes) {
  return settled(trainer, [&] {
    std::map<size_t, std::byte *> targets;
    runTogether(trainer->communicator(), "optimizer_state_dict", [&] {
      for (size_t index = 0; const BatchTensor &whole : toBatch(*wholes)) {
        const size_t number = checkedDeviceState(trainer->state(), states[index++]);
        const StateInfo &info = trainer->state().declared()[number].info;
        if (whole.dtype != nameOf(info.dtype) || whole.shape != info.shape)
          throw Error(trainer->state().declared().describe(number), " is ", nameOf(info.dtype), " ",
                      formatShape(info.shape), ", not ", whole.dtype, " ", formatShape(whole.shape));
        targets[number] = static_cast<std::byte *>(whole.data);
      }
    });
    trainer->gatherOptimizerState([&](size_t number) {
      const StateInfo &info = trainer->state().declared()[number].info;
      return placeIn(targets, number, bytesOf(info.dtype, elementsIn(info.shape)));
    });
  });
}

fsdpc_status fsdpc_trainer_settings(fsdpc_trainer *trainer, fsdpc_blob_fn *receive) {
  return settled(trainer, [&] {
    send(receive, "groups", formatSettings(trainer->state().settings.over(trainer->manifest().settings.groups)));
  });
}
