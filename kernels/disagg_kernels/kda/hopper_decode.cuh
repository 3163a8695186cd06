// The KDA step with its convolution and gated norm. A block holds one head of one request's state
// in registers, so the state crosses memory once in each direction. Eight lanes share a row.
// The host defines TAPS and BOUNDED_GATE.

constexpr int DIM = 128, ROWS = 8 * DIM / THREADS, QUADS = DIM / 32;
constexpr float L2_EPS = 1e-6f;

DEVICE float4 LOAD(const float4* p) { return STREAM & 1 ? __ldcs(p) : STREAM & 4 ? __ldcg(p) : *p; }
DEVICE void STORE(float4* p, float4 x) { if (STREAM & 2) __stcs(p, x); else *p = x; }
// Mirrors hopper_decode.Arguments.
struct Arguments {
  const u16 *qkv, *gate, *beta, *output_gate, *norm;
  const float *a_log, *bias, *conv;
  const int *starts, *slots, *has_state, *kept;
  u16 *history, *out;
  float* states;
  i64 qkv_stride, gate_stride, beta_stride, output_gate_stride;
  int heads;
  float lower_bound, eps;
};

struct Shared {
  alignas(16) float qkv[3][DIM], decay[DIM], output_scale[DIM], o[DIM];
  float beta;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE float sigmoid(float x) { return reciprocal(1 + expf(-x)); }
DEVICE float dot(float4 a, float4 b, float sum) { return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

template <int LANES>
DEVICE float sum_over(float x) {
#pragma unroll
  for (int other = 1; other < LANES; other *= 2) x += __shfl_xor_sync(ALL_LANES, x, other);
  return x;
}

// One channel of a request's q, k or v. Negative indices reach into its history.
struct Inputs {
  const u16* current;
  u16* history;
  i64 stride, width;
  bool has_state;

  DEVICE u16 at(int index) const {
    if (index < 0 && !has_state) return 0;
    return *(index < 0 ? history + (TAPS - 1 + index) * width : current + index * stride);
  }
};

// Advances the state by the token in `shared`, and leaves its output there.
DEVICE void advance(float4 (&state)[ROWS][QUADS], Shared& shared) {
  auto quad = [](const float* vector, int j) { return ((const float4*)vector)[8 * j + threadIdx.x % 8]; };
  float reads[ROWS] = {}, outputs[ROWS] = {}, qq = 0, kk = 0, qk = 0;
#pragma unroll
  for (int j = 0; j < QUADS; j++) {
    float4 q = quad(shared.qkv[0], j), k = quad(shared.qkv[1], j), decay = quad(shared.decay, j);
    qq = dot(q, q, qq), kk = dot(k, k, kk), qk = dot(q, k, qk);
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      float4& s = state[r][j];
      s = {s.x * decay.x, s.y * decay.y, s.z * decay.z, s.w * decay.w};
      reads[r] = dot(s, k, reads[r]), outputs[r] = dot(s, q, outputs[r]);
    }
  }
  float q_scale = rsqrt_fast((sum_over<8>(qq) + L2_EPS) * DIM), k_scale = rsqrt_fast(sum_over<8>(kk) + L2_EPS);
  float updates[ROWS];
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    int row = r * THREADS / 8 + threadIdx.x / 8;
    updates[r] = shared.beta * k_scale * (shared.qkv[2][row] - k_scale * sum_over<8>(reads[r]));
    float output = q_scale * sum_over<8>(outputs[r] + updates[r] * qk);
    if (threadIdx.x % 8 == 0) shared.o[row] = output;
  }
#pragma unroll
  for (int j = 0; j < QUADS; j++) {
    float4 k = quad(shared.qkv[1], j);
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      float4& s = state[r][j];
      s = {s.x + updates[r] * k.x, s.y + updates[r] * k.y, s.z + updates[r] * k.z, s.w + updates[r] * k.w};
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) kda_decode(const __grid_constant__ Arguments a) {
  Shared& shared = *(Shared*)shared_memory();
  int head = blockIdx.x, sequence = blockIdx.y, lane = threadIdx.x % DIM, channel = head * DIM + lane;
  i64 slot = a.slots[sequence], start = a.starts[sequence], width = a.heads * DIM;
  int length = a.starts[sequence + 1] - start, kept = a.kept[sequence];
  bool has_state = a.has_state[sequence];
  if (slot < 0) {
    for (int index = 0; index < length; index++) a.out[(start + index) * width + channel] = 0;
    return;
  }
  float4 state[ROWS][QUADS] = {};
  auto stored = [&](int r, int j) {
    return (float4*)(a.states + (slot * width + head * DIM + r * THREADS / 8 + threadIdx.x / 8) * DIM) + 8 * j + threadIdx.x % 8;
  };
  // Each 128 threads prepare their own vectors: q, k, v, then the gates.
  constexpr int PARTS = 4 * DIM / THREADS;
  int first_part = threadIdx.x / DIM * PARTS;
  auto inputs = [&](int part) {
    i64 at = part * width + channel;
    return Inputs{a.qkv + start * a.qkv_stride + at, a.history + slot * (TAPS - 1) * 3 * width + at, a.qkv_stride, 3 * width, has_state};
  };
  if (has_state) {
#pragma unroll
    for (int i = 0; i < ROWS * QUADS; i++) state[i / QUADS][i % QUADS] = LOAD(stored(i / QUADS, i % QUADS));
  }

  for (int index = 0; index < length; index++) {
    i64 token = start + index;
#pragma unroll
    for (int i = 0; i < PARTS; i++) {
      if (int part = first_part + i; part < 3) {
        float sum = 0;
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++) {
          sum += low_bf16(inputs(part).at(index - (TAPS - 1) + tap)) * a.conv[(3 * tap + part) * width + channel];
        }
        shared.qkv[part][lane] = sum * sigmoid(sum);
      } else {
        float z = low_bf16(a.gate[token * a.gate_stride + channel]) + a.bias[channel], rate = expf(a.a_log[head]);
        float output_gate = low_bf16(a.output_gate[token * a.output_gate_stride + channel]);
        float weight = low_bf16(a.norm[lane]), beta = low_bf16(a.beta[token * a.beta_stride + head]);
        shared.decay[lane] = expf(BOUNDED_GATE ? a.lower_bound * sigmoid(rate * z)
                                               : -rate * (fmaxf(z, 0) + log1pf(expf(-fabsf(z)))));
        shared.output_scale[lane] = weight * sigmoid(output_gate);
        if (lane == 0) shared.beta = sigmoid(beta);
      }
    }
    __syncthreads();
    float output_scale = shared.output_scale[lane];
    advance(state, shared);
    if (index == kept - 1) {
#pragma unroll
      for (int i = 0; i < ROWS * QUADS; i++) STORE(stored(i / QUADS, i % QUADS), state[i / QUADS][i % QUADS]);
    }
    __syncthreads();
    if (threadIdx.x < DIM) {
      float4 o = ((const float4*)shared.o)[lane % 32];
      float scale = rsqrt_fast(sum_over<32>(dot(o, o, 0)) / DIM + a.eps) * output_scale;
      a.out[token * width + channel] = pack_bf16(shared.o[lane] * scale, 0);
    }
  }

#pragma unroll
  for (int i = 0; i < PARTS; i++) {
    if (first_part + i == 3) break;
    Inputs own = inputs(first_part + i);
    u16 latest[TAPS - 1];
#pragma unroll
    for (int tap = 0; tap < TAPS - 1; tap++) latest[tap] = own.at(kept - (TAPS - 1) + tap);
#pragma unroll
    for (int tap = 0; tap < TAPS - 1; tap++) own.history[tap * own.width] = latest[tap];
  }
}
