// The KDA step with its convolution and gated norm. A block takes one head of one request, whose
// state crosses memory once in each direction. It lands in shared memory while the inputs are
// prepared, and three blocks fit a multiprocessor, so memory is kept busy. Sixteen lanes share a row.
// Each 256 threads prepare one token. A small batch is bound by latency, and its blocks have more threads.
// The host defines TAPS and BOUNDED_GATE.

constexpr int DIM = 128, PASSES = DIM / (THREADS / 16);
constexpr int GROUPS = THREADS / (2 * DIM);
constexpr float L2_EPS = 1e-6f;

// Mirrors hopper_decode.Arguments.
struct Arguments {
  const u16 *qkv, *gate, *beta, *output_gate, *norm;
  const float *a_log, *bias, *conv;
  const int *starts, *slots, *has_state, *kept, *positions;
  u16 *history, *out;
  float* states;
  i64 qkv_stride, gate_stride, beta_stride, output_gate_stride;
  int heads, silu;
  float lower_bound, eps;
};

struct alignas(16) Token {
  float qkv[3][DIM], decay[DIM], o[DIM];
  float beta;
};
struct Shared {
  float4 state[DIM * DIM / 4];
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
DEVICE int place(int pass, int half) { return (pass * THREADS + threadIdx.x) / 16 * 32 + 16 * half + threadIdx.x % 16; }

// Advances the state by the token, and leaves its output there.
DEVICE void advance(Shared& shared, Token& token, bool more_follow, float4* stored) {
  float4 q[2], k[2], decay[2];
#pragma unroll
  for (int half = 0; half < 2; half++) {
    auto quad = [half](const float* vector) { return ((const float4*)vector)[16 * half + threadIdx.x % 16]; };
    q[half] = quad(token.qkv[0]), k[half] = quad(token.qkv[1]), decay[half] = quad(token.decay);
  }
  auto product = [](const float4* a, const float4* b) { return sum_over<16>(dot(a[0], b[0], dot(a[1], b[1], 0))); };
  float q_scale = rsqrt_fast((product(q, q) + L2_EPS) * DIM), k_scale = rsqrt_fast(product(k, k) + L2_EPS);
  float beta = token.beta * k_scale;
#pragma unroll(2 * GROUPS)
  for (int pass = 0; pass < PASSES; pass++) {
    int row = (pass * THREADS + threadIdx.x) / 16;
    float4 s[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float4 old = shared.state[place(pass, half)], d = decay[half];
      s[half] = {old.x * d.x, old.y * d.y, old.z * d.z, old.w * d.w};
    }
    float update = beta * (token.qkv[2][row] - k_scale * product(s, k));
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float4 &x = s[half], y = k[half];
      x = {x.x + update * y.x, x.y + update * y.y, x.z + update * y.z, x.w + update * y.w};
      if (stored) store_back(stored + place(pass, half), x);
      if (more_follow) shared.state[place(pass, half)] = x;
    }
    float output = q_scale * product(s, q);
    if (threadIdx.x % 16 == 0) token.o[row] = output;
  }
}

// Brings what a block will read into the L2 cache.
DEVICE void prefetch_inputs(const Arguments& a, int head, i64 slot) {
  i64 width = a.heads * DIM;
  for (int at = 32 * threadIdx.x; at < DIM * DIM; at += 32 * THREADS) prefetch(a.states + (slot * width + head * DIM) * DIM + at);
  int row = threadIdx.x / 4, channel = head * DIM + threadIdx.x % 4 * 32;
  if (row < 3 * TAPS) prefetch(a.conv + row * width + channel);
  if (row < 3 * (TAPS - 1)) prefetch(a.history + (slot * 3 * (TAPS - 1) + row) * width + channel);
  if (row == 0) prefetch(a.bias + channel), prefetch(a.norm + channel % DIM), prefetch(a.a_log + head);
}

extern "C" __global__ void __launch_bounds__(THREADS, GROUPS > 1 ? 1 : 3) kda_decode(const __grid_constant__ Arguments a) {
  Shared& shared = *(Shared*)shared_memory();
  int head = blockIdx.x, sequence = blockIdx.y, lane = threadIdx.x % DIM, channel = head * DIM + lane;
  pdl_trigger();
  // These come from the host, and no kernel writes them.
  auto uploaded = [](const int* at) { return *(const volatile int*)at; };
  i64 slot = uploaded(a.slots + sequence), start = uploaded(a.starts + sequence), width = a.heads * DIM;
  int length = uploaded(a.starts + sequence + 1) - start;
  bool has_state = uploaded(a.has_state + sequence);
  int cached = uploaded(a.positions + start);
  if (GROUPS > 1 && slot >= 0) prefetch_inputs(a, head, slot);
  pdl_wait();
  int kept = a.kept[sequence];
  if (slot < 0) {
#pragma unroll 1
    for (int index = 0; index < length; index++) a.out[(start + index) * width + channel] = 0;
    return;
  }
  auto stored = (float4*)(a.states + (slot * width + head * DIM) * DIM);
  if (!has_state) {
    for (int i = 0; i < 2 * PASSES; i++) shared.state[place(i / 2, i % 2)] = {};
  } else if (threadIdx.x == 0) {
    copy_bulk(shared.state, stored, sizeof shared.state, &shared.landed);
  }

  // A group's first 128 threads convolve q and k, and the others v twice over, which saves a branch.
  bool first = threadIdx.x % (2 * DIM) < DIM;
  int group = threadIdx.x / (2 * DIM), parts[] = {first ? 0 : 2, first ? 1 : 2};
  Token& own = shared.tokens[group];
  auto current = [&](int i, int index) { return a.qkv + (start + index) * a.qkv_stride + parts[i] * width + channel; };
  auto history = [&](int i, u32 row) {
    return a.history + ((slot * (TAPS - 1) + row) * 3 + parts[i]) * width + channel;
  };
#pragma unroll 1
  for (int base = 0; base < length; base += GROUPS) {
    // Every load comes before any use, so that they wait together. A spare group repeats the last token.
    int index = min(base + group, length - 1);
    i64 token = start + index;
    u32 recent[2][TAPS], ring[2][TAPS - 1];
    float weights[2][TAPS];
#pragma unroll
    for (int n = 0; n < 2 * TAPS; n++) {
      int i = n / TAPS, tap = n % TAPS;
      if (tap < TAPS - 1) ring[i][tap] = *history(i, tap);
      recent[i][tap] = *current(i, max(index + tap - (TAPS - 1), 0));
      weights[i][tap] = a.conv[(3 * tap + parts[i]) * width + channel];
    }
    float z = low_bf16(a.gate[token * a.gate_stride + channel]) + a.bias[channel], a_log = a.a_log[head];
    float output_gate = low_bf16(a.output_gate[token * a.output_gate_stride + channel]);
    float weight = low_bf16(a.norm[lane]), beta = low_bf16(a.beta[token * a.beta_stride + head]);
#pragma unroll
    for (int i = 0; i < 2; i++) {
      float sum = 0;
#pragma unroll
      for (int tap = 0; tap < TAPS; tap++) {
        int position = cached + index + tap - (TAPS - 1);
        u32 input = position >= cached ? recent[i][tap] : 0;
#pragma unroll
        for (int row = 0; row < TAPS - 1; row++) {
          input += ring[i][row] * ((position >= 0) & (position < cached) & (u32(position) % (TAPS - 1) == row));
        }
        sum += low_bf16(input) * weights[i][tap];
      }
      own.qkv[parts[i]][lane] = sum * sigmoid(sum);
    }
    own.beta = sigmoid(beta);
    own.decay[lane] = expf(BOUNDED_GATE ? a.lower_bound * sigmoid(expf(a_log) * z)
                                        : -expf(a_log) * (fmaxf(z, 0) + log1pf(expf(-fabsf(z)))));
    float output_scale = weight * sigmoid(output_gate) * (a.silu ? output_gate : 1);
    __syncthreads();
    if (index < kept && index + TAPS - 1 >= kept) {  // the row that this replaces is too old for any later token
#pragma unroll
      for (int i = 0; i < 2; i++) *history(i, u32(cached + index) % (TAPS - 1)) = recent[i][TAPS - 1];
    }
    if (has_state) barrier_wait(&shared.landed, 0);
#pragma unroll 1
    for (int n = base; n < min(base + GROUPS, length); n++) {
      advance(shared, shared.tokens[n - base], n < length - 1, n == kept - 1 ? stored : nullptr);
    }
    __syncthreads();
    if (first && base + group < length) {
      float4 o = ((const float4*)own.o)[lane % 32];
      float scale = rsqrt_fast(sum_over<32>(dot(o, o, 0)) / DIM + a.eps) * output_scale;
      a.out[token * width + channel] = pack_bf16(own.o[lane] * scale, 0);
    }
  }
}
