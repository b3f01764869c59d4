# Ops of Qwen3-8B at its shapes, forward and backward. On the CPU they are an eighth as wide.
defaults:
  - bench: [rms_norm, swiglu, cross_entropy, rotary]
