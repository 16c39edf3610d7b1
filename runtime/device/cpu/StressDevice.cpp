#include "runtime/device/cpu/StressDevice.h"

#include "runtime/device/cpu/CpuDevice.h"
#include "runtime/support/Error.h"

#include <c10/util/ScopeExit.h>

#include <map>
#include <random>

namespace fsdpc {
namespace {

/// What was asked of the streams, as a CUDA graph holds it: with the addresses and numbers of that time.
struct Tape final : Recording {
  /// The other ranks wait for this one's collectives, so a failure ends nothing early.
  void replay() override {
    std::exception_ptr failure;
    for (const std::function<void()> &queue : entries) {
      try {
        queue();
      } catch (const CommunicationError &) {
        failure = std::current_exception();
      } catch (...) {
        failure = failure ? failure : std::current_exception();
      }
    }
    if (failure)
      std::rethrow_exception(failure);
  }

  uint64_t number = 0;
  std::vector<std::function<void()>> entries;
  /// For each stream, how many entries it has been given, and how many of them the compute stream has waited for.
  std::map<const Stream *, uint64_t> given;
  std::map<const Stream *, uint64_t> joined;
};

class StressStream final : public Stream {
public:
  StressStream(Stream &inner, bool isCompute, Tape *const &tape) : inner_(inner), isCompute_(isCompute), tape_(tape) {}

  void run(std::function<void()> work) override {
    give([this, work = std::move(work)] {
      inner_.run([work, delay = drawDelay()] {
        std::this_thread::sleep_for(delay);
        work();
      });
    });
  }

  Event record() override {
    auto point = std::make_shared<Point>();
    point->tape = tape_ != nullptr ? tape_->number : 0;
    give([this, point] { *point = {inner_.record(), downloads_, point->tape}; });
    return {this, tape_ != nullptr ? tape_->given[this] : 0, point};
  }

  void wait(const Event &event) override {
    if (event.stream == nullptr)
      return;
    if (tape_ != nullptr && isCompute_ && pointOf(event).tape == tape_->number)
      tape_->joined[event.stream] = std::max(tape_->joined[event.stream], event.mark);
    give([this, event] { inner_.wait(pointOf(event).event); });
  }

  void synchronize(const Event &event) override {
    if (std::this_thread::get_id() == recorder_ && tape_ != nullptr)
      throw Error("the host waits for a stream while its work is being recorded");
    inner_.synchronize(pointOf(event).event);
    const std::scoped_lock lock(mutex_);
    for (; !arrivals_.empty() && arrivals_.front().number <= pointOf(event).downloads; arrivals_.pop_front())
      std::ranges::copy(*arrivals_.front().bytes, arrivals_.front().target);
  }

  void download(std::byte *target, std::span<const std::byte> source) {
    auto bytes = std::make_shared<std::vector<std::byte>>();
    std::fill_n(target, source.size(), std::byte{0xFF});
    run([bytes, source] { bytes->assign(source.begin(), source.end()); });
    const std::scoped_lock lock(mutex_);
    arrivals_.push_back({++downloads_, target, bytes});
  }

private:
  struct Point {
    Event event;
    uint64_t downloads = 0;
    uint64_t tape = 0;
  };
  struct Arrival {
    uint64_t number;
    std::byte *target;
    std::shared_ptr<std::vector<std::byte>> bytes;
  };

  static const Point &pointOf(const Event &event) { return *static_cast<const Point *>(event.handle.get()); }

  void give(std::function<void()> queue) {
    if (tape_ == nullptr) {
      queue();
      return;
    }
    recorder_ = std::this_thread::get_id();
    ++tape_->given[this];
    tape_->entries.push_back(std::move(queue));
  }

  /// Compute has far more pieces of work than the other streams, so it is held up only now and then.
  std::chrono::microseconds drawDelay() {
    constexpr unsigned kMaxMicroseconds = 3000;
    constexpr unsigned kOneComputeIn = 200;
    return std::chrono::microseconds(!isCompute_ || random_() % kOneComputeIn == 0 ? random_() % kMaxMicroseconds : 0);
  }

  Stream &inner_;
  bool isCompute_;
  Tape *const &tape_;
  std::atomic<std::thread::id> recorder_;
  std::minstd_rand random_{std::random_device()()};
  uint64_t downloads_ = 0;
  std::mutex mutex_;
  std::deque<Arrival> arrivals_;
};

class StressDevice final : public CpuDevice {
public:
  using CpuDevice::CpuDevice;

  std::string name() const override { return "the CPU under stress"; }
  bool isHost() const override { return false; }
  Stream &stream(fsdpc_stream kind) override { return streams_.at(kind); }

  void poison(std::span<std::byte> memory) override {
    // These bytes are NaN in every floating-point type.
    computeStream().run([memory] { std::ranges::fill(memory, std::byte{0xFF}); });
  }

  void download(Stream &stream, std::byte *target, std::span<const std::byte> source) override {
    dynamic_cast<StressStream &>(stream).download(target, source);
  }

  std::shared_ptr<void> pin(std::span<std::byte> pages) override {
    return {pages.data(), [this](void * /*pages*/) { computeStream().drain(); }};
  }

  bool canRecord() const override { return true; }

  std::unique_ptr<Recording> record(const std::function<void()> &queue, int64_t /*seededCalls*/) override {
    auto tape = std::make_unique<Tape>();
    tape->number = ++tapes_;
    tape_ = tape.get();
    const auto stop = c10::make_scope_exit([&] { tape_ = nullptr; });
    queue();
    for (const fsdpc_stream kind : {FSDPC_STREAM_GATHER, FSDPC_STREAM_REDUCE})
      if (tape->joined[&stream(kind)] != tape->given[&stream(kind)])
        throw Error("the compute stream does not wait for all the work of another");
    return tape;
  }

private:
  uint64_t tapes_ = 0;
  Tape *tape_ = nullptr;
  std::array<StressStream, 3> streams_ = {{{CpuDevice::stream(FSDPC_STREAM_COMPUTE), true, tape_},
                                           {CpuDevice::stream(FSDPC_STREAM_GATHER), false, tape_},
                                           {CpuDevice::stream(FSDPC_STREAM_REDUCE), false, tape_}}};
};

} // namespace

std::unique_ptr<Device> makeStressDevice(std::string_view gemm) { return std::make_unique<StressDevice>(gemm); }

} // namespace fsdpc
