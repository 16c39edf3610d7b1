/* Runs a kernel that was lowered for CUDA on the CPU: each thread of a block is a coroutine, and they take turns. */

#include <stdint.h>
#include <stdlib.h>
#include <ucontext.h>

enum { kThreads = 256, kBlocks = 3, kStackBytes = 1 << 15 };

typedef void Call(void *const *tensors, const int64_t *numbers);

static ucontext_t scheduler, threads[kThreads];
static int thread, block, running;
static Call *call;
static void *const *callTensors;
static const int64_t *callNumbers;

int emulated_tid(void) { return thread; }
int emulated_ctaid(void) { return block; }
int emulated_nctaid(void) { return kBlocks; }
void emulated_barrier(void) { swapcontext(&threads[thread], &scheduler); }

float emulated_shfl(int mask, float value, int distance, int clamp) {
  static float lanes[kThreads];
  if (mask != -1 || clamp != 31)
    abort();
  lanes[thread] = value;
  emulated_barrier();
  value = lanes[thread ^ distance];
  emulated_barrier();
  return value;
}

static void runThread(void) {
  call(callTensors, callNumbers);
  --running;
}

void emulate(Call *kernel, void *const *tensors, const int64_t *numbers) {
  static char stacks[kThreads][kStackBytes];
  call = kernel;
  callTensors = tensors;
  callNumbers = numbers;
  for (block = 0; block < kBlocks; ++block) {
    for (thread = 0; thread < kThreads; ++thread) {
      getcontext(&threads[thread]);
      threads[thread].uc_stack = (stack_t){.ss_sp = stacks[thread], .ss_size = kStackBytes};
      threads[thread].uc_link = &scheduler;
      makecontext(&threads[thread], runThread, 0);
    }
    for (running = kThreads; running > 0;) {
      for (thread = 0; thread < kThreads; ++thread)
        swapcontext(&scheduler, &threads[thread]);
      /* A barrier that only some threads reach would hang a GPU. */
      if (running % kThreads != 0)
        abort();
    }
  }
}
