kind: python
call: extension.cu:triple
options: [-I/research]  # torch takes any flag with "arch" in it for an architecture
libraries: [cuda]
env: {TORCH_CUDA_ARCH_LIST: 7.5 8.0 9.0+PTX}  # as a container has it
tensors: {x: {shape: [64]}}
args: [x]
check: {expect: {result: 3 * x}}
