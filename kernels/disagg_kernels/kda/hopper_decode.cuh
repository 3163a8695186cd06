// The KDA step with its convolution and gated norm. A block takes one head of one request, whose
// state crosses memory once in each direction. It lands in shared memory while the inputs are
// prepared, and three blocks fit a multiprocessor, so memory is kept busy. Sixteen lanes share a row.
// Each 128 threads prepare one token. A small batch is bound by latency: its blocks have more threads,
// whose registers hold the state. The host defines TAPS, BOUNDED_GATE, and DEFERS: whether tokens
// are left uncommitted.

constexpr int DIM = 128, PASSES = DIM / (THREADS / 16);
constexpr int GROUPS = THREADS / DIM, RING = TAPS - 1;
constexpr bool FEW = THREADS > 256;
constexpr float L2_EPS = 1e-6f;

// Mirrors hopper_decode.Arguments.
struct Arguments {
  const u16 *qkv, *gate, *beta, *output_gate, *norm;
  const float *a_log, *bias, *conv;
  const int *starts, *slots, *has_state, *positions;
  u16 *history, *out;
  float* states;
  const int* accepted;  // these three are kda.Uncommitted
  float* updates;
  u16* inputs;
  i64 qkv_stride, gate_stride, beta_stride, output_gate_stride;
  int heads, silu, room;
  float lower_bound, eps;
};

struct alignas(16) Token {
  float qkv[3][DIM], decay[DIM], o[DIM];
  float beta;
};
struct Shared {
  float4 state[FEW ? 1 : DIM * DIM / 4];
  Token tokens[GROUPS];
  u64 landed;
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

// Where a thread's keys lie in a head's state, in units of four.
DEVICE int place(int pass, int half) { return 2 * THREADS * pass + 16 * half + int(threadIdx.x / 16 * 32 + threadIdx.x % 16); }
DEVICE int row_of(int pass) { return pass * (THREADS / 16) + int(threadIdx.x / 16); }

// A thread's part of the state.
struct State {
  Shared& shared;
  float4 held[FEW ? PASSES : 1][2];

  DEVICE float4& at(int pass, int half) { return FEW ? held[pass][half] : shared.state[place(pass, half)]; }
};

DEVICE float4 quad(const float* vector, int half) { return ((const float4*)vector)[16 * half + threadIdx.x % 16]; }
DEVICE float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE float4 plus(float4 x, float factor, float4 y) {
  return {x.x + factor * y.x, x.y + factor * y.y, x.z + factor * y.z, x.w + factor * y.w};
}

// Advances the state by the last step's accepted tokens, and stores it.
DEVICE void commit(State& state, const float* updates, i64 stride, int accepted, float4* stored) {
#pragma unroll 1
  for (int n = 0; n < accepted; n++, updates += stride) {
    float4 decay[] = {quad(updates, 0), quad(updates, 1)}, k[] = {quad(updates + DIM, 0), quad(updates + DIM, 1)};
#pragma unroll(FEW ? PASSES : 4)
    for (int pass = 0; pass < PASSES; pass++) {
      float update = updates[2 * DIM + row_of(pass)];
#pragma unroll
      for (int half = 0; half < 2; half++) state.at(pass, half) = plus(times(state.at(pass, half), decay[half]), update, k[half]);
    }
  }
#pragma unroll(FEW ? 2 * PASSES : 4)
  for (int i = 0; i < 2 * PASSES; i++) store_back(stored + place(i / 2, i % 2), state.at(i / 2, i % 2));
}

// Advances the state by the token. It leaves its output there, and its update in the place of v.
DEVICE void advance(State& state, Token& token, bool more_follow, float4* stored) {
  float4 q[2], k[2], decay[2];
#pragma unroll
  for (int half = 0; half < 2; half++) {
    q[half] = quad(token.qkv[0], half), k[half] = quad(token.qkv[1], half), decay[half] = quad(token.decay, half);
  }
  auto product = [](const float4* a, const float4* b) { return sum_over<16>(dot(a[0], b[0], dot(a[1], b[1], 0))); };
  float q_scale = rsqrt_fast((product(q, q) + L2_EPS) * DIM), k_scale = rsqrt_fast(product(k, k) + L2_EPS);
  float beta = token.beta * k_scale;
  // The passes of a batch go through each stage together, so that their latencies overlap.
  constexpr int BATCH = FEW ? PASSES : 1;
#pragma unroll 1
  for (int first = 0; first < PASSES; first += BATCH) {
    float4 s[BATCH][2];
    float updates[BATCH], outputs[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
#pragma unroll
      for (int half = 0; half < 2; half++) s[i][half] = times(state.at(FEW ? i : first + i, half), decay[half]);
      updates[i] = beta * (token.qkv[2][row_of(first + i)] - k_scale * product(s[i], k));
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
#pragma unroll
      for (int half = 0; half < 2; half++) {
        s[i][half] = plus(s[i][half], updates[i], k[half]);
        if (stored) store_back(stored + place(first + i, half), s[i][half]);
        if (FEW || more_follow) state.at(FEW ? i : first + i, half) = s[i][half];
      }
      outputs[i] = q_scale * product(s[i], q);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (threadIdx.x % 16 == 0) token.o[row_of(first + i)] = outputs[i], token.qkv[2][row_of(first + i)] = updates[i];
    }
  }
}

// Brings what a block will read into the L2 cache.
DEVICE void prefetch_inputs(const Arguments& a, int head, i64 slot, int accepted) {
  int width = a.heads * DIM;
  for (int at = 32 * threadIdx.x; at < DIM * DIM; at += 32 * THREADS) prefetch(a.states + (slot * width + head * DIM) * DIM + at);
  int row = threadIdx.x / 4, offset = threadIdx.x % 4 * 32, channel = head * DIM + offset;
  if (row < 3 * TAPS) prefetch(a.conv + row * width + channel);
  if (row < 3 * RING) prefetch(a.history + (slot * 3 * RING + row) * width + channel);
  if (row == 0) prefetch(a.bias + channel), prefetch(a.norm + offset), prefetch(a.a_log + head);
  if (DEFERS && row < 3 * accepted) {
    prefetch(a.inputs + (slot * a.room * 3 + row) * width + channel);
    prefetch(a.updates + (slot * a.room + row / 3) * 3 * width + (3 * head + row % 3) * DIM + offset);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, FEW ? 1 : 3) kda_decode(const __grid_constant__ Arguments a) {
  Shared& shared = *(Shared*)shared_memory();
  int head = blockIdx.x, sequence = blockIdx.y;
  pdl_trigger();
  // These come from the host or from PyTorch's kernels, which no later kernel overlaps.
  auto uploaded = [](const int* at) { return *(const volatile int*)at; };
  i64 slot = uploaded(a.slots + sequence), start = uploaded(a.starts + sequence);
  int width = a.heads * DIM, length = uploaded(a.starts + sequence + 1) - start;
  bool has_state = uploaded(a.has_state + sequence);
  int cached = uploaded(a.positions + start), accepted = DEFERS && slot >= 0 ? uploaded(a.accepted + slot) : 0;
  if (slot >= 0 && (FEW || accepted)) prefetch_inputs(a, head, slot, accepted);
  pdl_wait();
  if (slot < 0) {
#pragma unroll 1
    for (int index = 0; index < length; index++) a.out[(start + index) * width + head * DIM + threadIdx.x % DIM] = 0;
    return;
  }
  auto stored = (float4*)(a.states + (slot * width + head * DIM) * DIM);
  State state = {shared};
  if (FEW || !has_state) {
#pragma unroll
    for (int i = 0; i < 2 * PASSES; i++) state.at(i / 2, i % 2) = has_state ? stored[place(i / 2, i % 2)] : float4{};
  } else if (threadIdx.x == 0) {
    copy_bulk(shared.state, stored, sizeof shared.state, &shared.landed);
  }

  float* updates = a.updates + slot * a.room * 3 * width + head * 3 * DIM;
#pragma unroll 1
  for (int base = 0; base < length; base += GROUPS, accepted = 0) {
    u32 thread = fresh_thread_index();
    int group = thread / DIM, lane = thread % DIM, channel = head * DIM + lane, index = base + group;
    i64 token = start + index;
    Token& own = shared.tokens[group];
    // Rows of q, k and v.
    const u16* current = a.qkv + start * a.qkv_stride + channel;
    u16 *history = a.history + slot * RING * 3 * width + channel, *inputs = a.inputs + slot * a.room * 3 * width + channel;
    auto ring_row = [&](int tap) { return history + u32(cached + index + tap) % RING * 3 * width; };
    u32 taps[3][TAPS];
    float output_scale;
    if (index < length) {
      // Every load comes before any use, so that they wait together.
      float weights[3][TAPS];
#pragma unroll
      for (int tap = 0; tap < TAPS; tap++) {
        int at = index + tap - RING;  // among this step's tokens
        const u16* row = at >= 0 ? current + at * a.qkv_stride : DEFERS && at + accepted >= 0 ? inputs + (at + accepted) * 3 * width : ring_row(tap);
#pragma unroll
        for (int part = 0; part < 3; part++) {
          taps[part][tap] = cached + at >= 0 ? row[part * width] : 0;
          weights[part][tap] = a.conv[(3 * tap + part) * width + channel];
        }
      }
      float z = low_bf16(a.gate[token * a.gate_stride + channel]) + a.bias[channel], a_log = a.a_log[head];
      float output_gate = low_bf16(a.output_gate[token * a.output_gate_stride + channel]);
      float weight = low_bf16(a.norm[lane]), beta = low_bf16(a.beta[token * a.beta_stride + head]);
#pragma unroll
      for (int part = 0; part < 3; part++) {
        float sum = 0;
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++) sum += low_bf16(taps[part][tap]) * weights[part][tap];
        own.qkv[part][lane] = sum * sigmoid(sum);
      }
      own.beta = sigmoid(beta);
      own.decay[lane] = expf(BOUNDED_GATE ? a.lower_bound * sigmoid(expf(a_log) * z)
                                          : -expf(a_log) * (fmaxf(z, 0) + log1pf(expf(-fabsf(z)))));
      output_scale = weight * sigmoid(output_gate) * (a.silu ? output_gate : 1);
    }
    __syncthreads();
#pragma unroll
    for (int part = 0; part < 3; part++) {
#pragma unroll
      for (int tap = 0; tap < RING; tap++) {
        if (DEFERS && index == 0) ring_row(tap)[part * width] = taps[part][tap];
      }
      if (index >= length) continue;
      // A row of the ring that this replaces is too old for any later token.
      if (DEFERS) inputs[(3 * index + part) * width] = taps[part][RING];
      else if (index + RING >= length) ring_row(RING)[part * width] = taps[part][RING];
    }
    if (has_state && !FEW) barrier_wait(&shared.landed, 0);
    if (DEFERS && base == 0) commit(state, updates, 3 * width, accepted, stored);
#pragma unroll 1
    for (int n = base; n < min(base + GROUPS, length); n++) {
      advance(state, shared.tokens[n - base], n < length - 1, n == length - 1 && !DEFERS ? stored : nullptr);
    }
    __syncthreads();
    if (index < length) {
      float4 o = ((const float4*)own.o)[lane % 32];
      float scale = rsqrt_fast(sum_over<32>(dot(o, o, 0)) / DIM + a.eps) * output_scale;
      a.out[token * width + channel] = pack_bf16(own.o[lane] * scale, 0);
      float* update = updates + index * 3 * width + lane;
      if (DEFERS) update[0] = own.decay[lane], update[DIM] = own.qkv[1][lane], update[2 * DIM] = own.qkv[2][lane];
    }
  }
}
