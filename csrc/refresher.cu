// The refresher's kernels and the hand-over between its stream and training's.
//
// The interface is plain C, so one build serves every version of PyTorch. Each function returns
// null, or CUDA's description of what went wrong.
#include <cuda_runtime.h>

#include <algorithm>

#include "refresher.cuh"

namespace {

constexpr int kRowsPerBlock = 4;
constexpr unsigned kWholeWarp = 0xFFFFFFFFu;

__device__ int64_t my_row() { return static_cast<int64_t>(blockIdx.x) * kRowsPerBlock + threadIdx.y; }

__global__ void write_bank_kernel(BankRows job) {
  const int64_t row = my_row();
  if (row >= job.rows) return;
  float squares = job.squares(row, threadIdx.x);
  for (int apart = kLanes / 2; apart; apart /= 2) squares += __shfl_xor_sync(kWholeWarp, squares, apart);
  job.write(row, threadIdx.x, squares);
}

__global__ void draw_kernel(Draws job) {
  const int64_t row = my_row();
  if (row >= job.rows) return;
  const int end = job.end(row);
  uint64_t floor = 0;
  for (int number = 0; number < job.count; ++number) {
    unsigned long long best = job.next(row, threadIdx.x, end, floor);
    for (int apart = kLanes / 2; apart; apart /= 2) best = min(best, __shfl_xor_sync(kWholeWarp, best, apart));
    floor = job.take(row, threadIdx.x, number, best);
  }
}

// Runs `work` on `device`, and leaves the caller's device current.
template <typename Work>
const char* on_device(int device, Work work) {
  int before = device;
  cudaError_t status = cudaGetDevice(&before);
  if (status == cudaSuccess) status = cudaSetDevice(device);
  if (status == cudaSuccess) status = work();
  if (before != device) cudaSetDevice(before);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

template <typename Job>
const char* launch(void (*kernel)(Job), Job job, int device, cudaStream_t stream) {
  if (job.rows == 0) return nullptr;
  return on_device(device, [&] {
    const dim3 blocks(static_cast<unsigned>((job.rows + kRowsPerBlock - 1) / kRowsPerBlock));
    void* arguments[] = {&job};
    return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, dim3(kLanes, kRowsPerBlock), arguments, 0, stream);
  });
}

}  // namespace

extern "C" {

// Whether the driver can run this build on `device`.
const char* sentiwsp_check(int device) {
  cudaFuncAttributes attributes;
  return on_device(device, [&] { return cudaFuncGetAttributes(&attributes, draw_kernel); });
}

const char* sentiwsp_hand_over(int device, cudaStream_t source, cudaStream_t target) {
  return on_device(device, [&] {
    cudaEvent_t reached;
    cudaError_t status = cudaEventCreateWithFlags(&reached, cudaEventDisableTiming);
    if (status != cudaSuccess) return status;
    status = cudaEventRecord(reached, source);
    if (status == cudaSuccess) status = cudaStreamWaitEvent(target, reached);
    cudaEventDestroy(reached);  // CUDA keeps it until the wait is over.
    return status;
  });
}

const char* sentiwsp_write_bank(const void* vectors, int dtype, int64_t rows, int width, int normalise,
                                __half* bank, int device, cudaStream_t stream) {
  return launch(write_bank_kernel, BankRows{vectors, dtype, rows, width, normalise, bank}, device, stream);
}

const char* sentiwsp_draw(const int64_t* found, const int64_t* positives, int64_t rows, int hits, int top_k,
                          int count, uint32_t key, int64_t first, int32_t* out, int device,
                          cudaStream_t stream) {
  return launch(draw_kernel, Draws{found, positives, rows, hits, top_k, count, key, first, out}, device, stream);
}

// The same two jobs on host memory, with a loop in place of the warp.

const char* sentiwsp_write_bank_on_host(const void* vectors, int dtype, int64_t rows, int width,
                                        int normalise, __half* bank) {
  const BankRows job{vectors, dtype, rows, width, normalise, bank};
  for (int64_t row = 0; row < rows; ++row) {
    float squares = 0;
    for (int lane = 0; lane < kLanes; ++lane) squares += job.squares(row, lane);
    for (int lane = 0; lane < kLanes; ++lane) job.write(row, lane, squares);
  }
  return nullptr;
}

const char* sentiwsp_draw_on_host(const int64_t* found, const int64_t* positives, int64_t rows, int hits,
                                  int top_k, int count, uint32_t key, int64_t first, int32_t* out) {
  const Draws job{found, positives, rows, hits, top_k, count, key, first, out};
  for (int64_t row = 0; row < rows; ++row) {
    const int end = job.end(row);
    uint64_t floor = 0;
    for (int number = 0; number < count; ++number) {
      uint64_t best = kNone;
      for (int lane = 0; lane < kLanes; ++lane) best = std::min(best, job.next(row, lane, end, floor));
      floor = job.take(row, 0, number, best);
    }
  }
  return nullptr;
}

}  // extern "C"
