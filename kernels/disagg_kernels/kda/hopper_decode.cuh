// The KDA step with its convolution and gated norm. A block takes one head of one request, whose
// state crosses memory once in each direction. It lands in shared memory while the inputs are
// prepared, and three blocks fit a multiprocessor, so memory is kept busy. Sixteen lanes share a row.
// Each 128 threads prepare one token. A small batch is bound by latency: its blocks have more threads,
// whose registers hold the state. The host defines HEADS, TAPS, BOUNDED_GATE, and DEFERS: whether
// tokens are left uncommitted.

constexpr int DIM = 128, WIDTH = HEADS * DIM, PASSES = DIM / (THREADS / 16);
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
  int silu, room;
  float lower_bound, eps;
};

struct alignas(16) Token {
  float qkv[3][DIM], decay[DIM], o[DIM];
  float squares[2][DIM / 32];  // of q and of k, summed by warp
  float beta;
};
struct Shared {
  float4 state[FEW ? 1 : DIM * DIM / 4];
  Token tokens[GROUPS];
  alignas(16) float accepted[GROUPS][FEW ? 3 * DIM : 1];  // what the last step's first tokens left
  u64 landed;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE float sigmoid(float x) { return reciprocal(1 + expf(-x)); }
DEVICE float dot(float4 a, float4 b, float sum) { return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// Lane l gets the sum of x[l % N] over its LANES. Each exchange halves what a lane holds, so four sums over
// sixteen take 5 shuffles and not 16. The order of the additions is the same for any N.
template <int LANES, int N>
DEVICE float sum_each(float (&x)[N]) {
#pragma unroll
  for (int other = 1; other < LANES; other *= 2) {
    bool upper = threadIdx.x & other;
#pragma unroll
    for (int i = 0; i < N; i += 2 * other) {
      float low = x[i], high = x[(i + other) % N];
      x[i] = (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, other);
    }
  }
  return x[0];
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

// Advances the state by a token of the last step, which left its decay, k and update.
DEVICE void commit(State& state, const float* left) {
  float4 decay[] = {quad(left, 0), quad(left, 1)}, k[] = {quad(left + DIM, 0), quad(left + DIM, 1)};
#pragma unroll(FEW ? PASSES : 4)
  for (int pass = 0; pass < PASSES; pass++) {
    float update = left[2 * DIM + row_of(pass)];
#pragma unroll
    for (int half = 0; half < 2; half++) state.at(pass, half) = plus(times(state.at(pass, half), decay[half]), update, k[half]);
  }
}

// Advances the state by the token. It leaves its output there, and its update in the place of v.
DEVICE void advance(State& state, Token& token, bool more_follow, float4* stored) {
  float4 q[2], k[2], decay[2];
#pragma unroll
  for (int half = 0; half < 2; half++) {
    q[half] = quad(token.qkv[0], half), k[half] = quad(token.qkv[1], half), decay[half] = quad(token.decay, half);
  }
  auto product = [](const float4* a, const float4* b) { return dot(a[0], b[0], dot(a[1], b[1], 0)); };
  auto squared = [&](int part) { return token.squares[part][0] + token.squares[part][1] + token.squares[part][2] + token.squares[part][3] + L2_EPS; };
  float q_scale = rsqrt_fast(squared(0) * DIM), k_scale = rsqrt_fast(squared(1)), beta = token.beta * k_scale;
  // The passes of a batch go through each stage together, and a lane finishes the row of only one.
  constexpr int BATCH = FEW ? PASSES : 1;
  int own = threadIdx.x % BATCH;
#pragma unroll 1
  for (int first = 0; first < PASSES; first += BATCH) {
    float4 s[BATCH][2];
    float terms[BATCH];
    int row = row_of(first + own);
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
#pragma unroll
      for (int half = 0; half < 2; half++) s[i][half] = times(state.at(FEW ? i : first + i, half), decay[half]);
      terms[i] = product(s[i], k);
    }
    float own_update = beta * (token.qkv[2][row] - k_scale * sum_each<16>(terms));
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      float update = FEW ? __shfl_sync(ALL_LANES, own_update, threadIdx.x % 32 - own + i) : own_update;
#pragma unroll
      for (int half = 0; half < 2; half++) {
        s[i][half] = plus(s[i][half], update, k[half]);
        if (stored) store_back(stored + place(first + i, half), s[i][half]);
        if (FEW || more_follow) state.at(FEW ? i : first + i, half) = s[i][half];
      }
      terms[i] = product(s[i], q);
    }
    float output = q_scale * sum_each<16>(terms);
    __syncwarp();
    if (threadIdx.x % 16 < BATCH) token.o[row] = output, token.qkv[2][row] = own_update;
  }
}

// Brings what a block will read into the L2 cache.
DEVICE void prefetch_inputs(const Arguments& a, int head, i64 slot, int accepted) {
  for (int at = 32 * threadIdx.x; at < DIM * DIM; at += 32 * THREADS) prefetch(a.states + (slot * WIDTH + head * DIM) * DIM + at);
  int row = threadIdx.x / 4, offset = threadIdx.x % 4 * 32, channel = head * DIM + offset;
  if (row < 3 * TAPS) prefetch(a.conv + row * WIDTH + channel);
  if (row < 3 * RING) prefetch(a.history + (slot * 3 * RING + row) * WIDTH + channel);
  if (row == 0) prefetch(a.bias + channel), prefetch(a.norm + offset), prefetch(a.a_log + head);
  if (DEFERS && row < 3 * accepted) {
    prefetch(a.inputs + (slot * a.room * 3 + row) * WIDTH + channel);
    prefetch(a.updates + (slot * a.room + row / 3) * 3 * WIDTH + (3 * head + row % 3) * DIM + offset);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, FEW ? 1 : 3) kda_decode(const __grid_constant__ Arguments a) {
  Shared& shared = *(Shared*)shared_memory();
  int head = blockIdx.x, sequence = blockIdx.y;
  pdl_trigger();
  // These come from the host or from PyTorch's kernels, which no later kernel overlaps.
  auto uploaded = [](const int* at) { return *(const volatile int*)at; };
  i64 slot = uploaded(a.slots + sequence), start = uploaded(a.starts + sequence);
  int length = uploaded(a.starts + sequence + 1) - start;
  bool has_state = uploaded(a.has_state + sequence);
  int cached = uploaded(a.positions + start), accepted = DEFERS && slot >= 0 ? uploaded(a.accepted + slot) : 0;
  if (slot >= 0 && (FEW || accepted)) prefetch_inputs(a, head, slot, accepted);
  pdl_wait();
  if (slot < 0) {
#pragma unroll 1
    for (int index = 0; index < length; index++) a.out[(start + index) * WIDTH + head * DIM + threadIdx.x % DIM] = 0;
    return;
  }
  auto stored = (float4*)(a.states + (slot * WIDTH + head * DIM) * DIM);
  State state = {shared};
  if (FEW || !has_state) {
#pragma unroll
    for (int i = 0; i < 2 * PASSES; i++) state.at(i / 2, i % 2) = has_state ? stored[place(i / 2, i % 2)] : float4{};
  } else if (threadIdx.x == 0) {
    copy_bulk(shared.state, stored, sizeof shared.state, &shared.landed);
  }

  float* updates = a.updates + slot * a.room * 3 * WIDTH + head * 3 * DIM;
#pragma unroll 1
  for (int base = 0; base < length; base += GROUPS, accepted = 0) {
    u32 thread = fresh_thread_index();
    int group = thread / DIM, lane = thread % DIM, channel = head * DIM + lane, index = base + group;
    i64 token = start + index;
    Token& own = shared.tokens[group];
    // Rows of q, k and v.
    const u16* current = a.qkv + start * a.qkv_stride + channel;
    u16 *history = a.history + slot * RING * 3 * WIDTH + channel, *inputs = a.inputs + slot * a.room * 3 * WIDTH + channel;
    auto ring_row = [&](int tap) { return history + u32(cached + index + tap) % RING * 3 * WIDTH; };
    u32 taps[3][TAPS];
    float output_scale, left[3];
    // Every load comes before any use, so that they wait together.
    int staged = FEW ? min(accepted, GROUPS) : 0;
#pragma unroll
    for (int part = 0; part < 3; part++) left[part] = group < staged ? updates[group * 3 * WIDTH + part * DIM + lane] : 0;
    if (index < length) {
      float weights[3][TAPS];
#pragma unroll
      for (int tap = 0; tap < TAPS; tap++) {
        int at = index + tap - RING;  // among this step's tokens
        const u16* row = at >= 0 ? current + at * a.qkv_stride : DEFERS && at + accepted >= 0 ? inputs + (at + accepted) * 3 * WIDTH : ring_row(tap);
#pragma unroll
        for (int part = 0; part < 3; part++) {
          taps[part][tap] = cached + at >= 0 ? row[part * WIDTH] : 0;
          weights[part][tap] = a.conv[(3 * tap + part) * WIDTH + channel];
        }
      }
      float z = low_bf16(a.gate[token * a.gate_stride + channel]) + a.bias[channel], a_log = a.a_log[head];
      float output_gate = low_bf16(a.output_gate[token * a.output_gate_stride + channel]);
      float weight = low_bf16(a.norm[lane]), beta = low_bf16(a.beta[token * a.beta_stride + head]);
      float squares[2];
#pragma unroll
      for (int part = 0; part < 3; part++) {
        float sum = 0;
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++) sum += low_bf16(taps[part][tap]) * weights[part][tap];
        own.qkv[part][lane] = sum *= sigmoid(sum);
        if (part < 2) squares[part] = sum * sum;
      }
      own.squares[lane % 2][lane / 32] = sum_each<32>(squares);
      own.beta = sigmoid(beta);
      own.decay[lane] = expf(BOUNDED_GATE ? a.lower_bound * sigmoid(expf(a_log) * z)
                                          : -expf(a_log) * (fmaxf(z, 0) + log1pf(expf(-fabsf(z)))));
      output_scale = weight * sigmoid(output_gate) * (a.silu ? output_gate : 1);
    }
#pragma unroll
    for (int part = 0; part < 3; part++) {
      if (group < staged) shared.accepted[group][part * DIM + lane] = left[part];
    }
    __syncthreads();
#pragma unroll
    for (int part = 0; part < 3; part++) {
#pragma unroll
      for (int tap = 0; tap < RING; tap++) {
        if (DEFERS && index == 0) ring_row(tap)[part * WIDTH] = taps[part][tap];
      }
      if (index >= length) continue;
      // A row of the ring that this replaces is too old for any later token.
      if (DEFERS) inputs[(3 * index + part) * WIDTH] = taps[part][RING];
      else if (index + RING >= length) ring_row(RING)[part * WIDTH] = taps[part][RING];
    }
    if (has_state && !FEW) barrier_wait(&shared.landed, 0);
    if (DEFERS && base == 0) {
#pragma unroll 1
      for (int n = 0; n < accepted; n++) commit(state, n < staged ? shared.accepted[n] : updates + n * 3 * WIDTH);
#pragma unroll(FEW ? 2 * PASSES : 4)
      for (int i = 0; i < 2 * PASSES; i++) store_back(stored + place(i / 2, i % 2), state.at(i / 2, i % 2));
    }
#pragma unroll 1
    for (int n = base; n < min(base + GROUPS, length); n++) {
      advance(state, shared.tokens[n - base], n < length - 1, n == length - 1 && !DEFERS ? stored : nullptr);
    }
    __syncthreads();
    if (index < length) {
      float4 o = ((const float4*)own.o)[lane % 32];
      float squares[] = {dot(o, o, 0)}, scale = rsqrt_fast(sum_each<32>(squares) / DIM + a.eps) * output_scale;
      a.out[token * WIDTH + channel] = pack_bf16(own.o[lane] * scale, 0);
      float* update = updates + index * 3 * WIDTH + lane;
      if (DEFERS) update[0] = own.decay[lane], update[DIM] = own.qkv[1][lane], update[2 * DIM] = own.qkv[2][lane];
    }
  }
}
