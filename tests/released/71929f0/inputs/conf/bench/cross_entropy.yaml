cross_entropy:
  kind: python
  description: torch's cross_entropy over a vocabulary, forward and backward
  call: torch.nn.functional.cross_entropy
  autograd: [forward, backward]
  x: tokens
  axes:
    tokens: 256..1024:x4 if device_type == 'cuda' else 16..64:x4
    vocabulary: 151936 if device_type == 'cuda' else 18992
    dtype: float32  # as models compute their loss
  tensors:
    logits: {shape: [tokens, vocabulary]}
    labels: {shape: [tokens], dtype: int64, high: vocabulary}
  args: [logits, labels]
  check: {reference: "transformer.py:cross_entropy_by_definition"}
  work:
    bytes: ((autograd != 'backward') + 2 * (autograd in ['backward', 'full'])) * nbytes(logits)
