// SwiGLU and SiTU, as moe.swiglu defines them. The host defines CLAMPED, SOFT_GATE and SOFT_UP.

DEVICE float activate(float gate, float up, float gate_limit, float up_limit) {
  if (CLAMPED) {
    gate = min_keeping_nan(gate, gate_limit);
    up = max_keeping_nan(min_keeping_nan(up, up_limit), -up_limit);
  }
  if (SOFT_UP) up = up_limit * tanh_fast(up * reciprocal(up_limit));
  float half = (SOFT_GATE ? gate_limit * tanh_fast(gate * reciprocal(gate_limit)) : gate) / 2;
  return fmaf(half, tanh_fast(gate / 2), half) * up;  // sigmoid(x) is (1 + tanh(x / 2)) / 2
}
