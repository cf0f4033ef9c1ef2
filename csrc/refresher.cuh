// The arithmetic of the refresher's kernels. It also compiles for the host, where tests call it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstdint>

#define BOTH __host__ __device__ inline

enum Dtype { kFloat32, kBFloat16, kFloat16 };
constexpr int kLanes = 32;  // One warp takes one row.
constexpr uint64_t kNone = ~0ull;

BOTH float load(const void* values, int dtype, int64_t at) {
  if (dtype == kBFloat16) return __bfloat162float(static_cast<const __nv_bfloat16*>(values)[at]);
  if (dtype == kFloat16) return __half2float(static_cast<const __half*>(values)[at]);
  return static_cast<const float*>(values)[at];
}

// Vectors [rows, width] go into an fp16 bank of that shape, scaled to length 1 if asked.
struct BankRows {
  const void* vectors;
  int dtype;
  int64_t rows;
  int width;
  int normalise;
  __half* bank;

  BOTH float squares(int64_t row, int lane) const {
    float sum = 0;
    for (int column = lane; column < width; column += kLanes) {
      const float value = load(vectors, dtype, row * width + column);
      sum += value * value;
    }
    return sum;
  }

  BOTH void write(int64_t row, int lane, float all_squares) const {
    const float scale = normalise ? 1 / fmaxf(sqrtf(all_squares), 1e-12f) : 1;
    for (int column = lane; column < width; column += kLanes) {
      const int64_t at = row * width + column;
      bank[at] = __float2half(load(vectors, dtype, at) * scale);
    }
  }
};

BOTH uint32_t mix(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x7FEB352Du;
  x = (x ^ (x >> 15)) * 0x46CA68B5u;
  return x ^ (x >> 16);
}

// Each query takes `count` of its first `top_k` usable hits, in the order of their hashes.
struct Draws {
  const int64_t* found;  // [rows, hits], best first
  const int64_t* positives;
  int64_t rows;
  int hits;
  int top_k;
  int count;
  uint32_t key;
  int64_t first;  // The number of row 0 among all the window's queries.
  int32_t* out;   // [rows, count]

  BOTH bool usable(int64_t row, int place) const {
    const int64_t id = found[row * hits + place];
    return id >= 0 && id != positives[row];
  }

  // One past the place of the last hit that may be drawn.
  BOTH int end(int64_t row) const {
    int place = 0;
    for (int seen = 0; place < hits && seen < top_k; ++place) seen += usable(row, place);
    return place;
  }

  // The lowest (hash, id) from `floor` on, among this lane's hits. The hash is one-to-one, so
  // raising the floor past a drawn hit also passes any repeat of it.
  BOTH uint64_t next(int64_t row, int lane, int end, uint64_t floor) const {
    const uint32_t salt = mix(static_cast<uint32_t>(first + row) ^ key);
    uint64_t best = kNone;
    for (int place = lane; place < end; place += kLanes) {
      const auto id = static_cast<uint32_t>(found[row * hits + place]);
      const uint64_t turn = static_cast<uint64_t>(mix(id ^ salt)) << 32 | id;
      if (usable(row, place) && turn >= floor && turn < best) best = turn;
    }
    return best;
  }

  // Stores a draw, which is -1 if there was none, and returns the floor for the next.
  BOTH uint64_t take(int64_t row, int lane, int number, uint64_t best) const {
    if (lane == 0) out[row * count + number] = static_cast<int32_t>(best);
    return best == kNone ? kNone : best + 1;
  }
};
