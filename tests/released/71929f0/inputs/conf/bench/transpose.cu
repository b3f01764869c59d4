// out[col][row] = in[row][col]. Each block of TILE x blockDim.y threads moves one TILE x TILE square.
constexpr int TILE = 32;

// Neighbouring threads read neighbouring elements, but write a whole row apart.
extern "C" __global__ void transpose_naive(const float* __restrict__ in, float* __restrict__ out, int rows, int cols) {
  const long long col = blockIdx.x * TILE + threadIdx.x;
  for (int i = threadIdx.y; i < TILE; i += blockDim.y) {
    const long long row = blockIdx.y * TILE + i;
    if (row < rows && col < cols) out[col * rows + row] = in[row * cols + col];
  }
}

// The square is turned in shared memory, so that the writes are coalesced too.
extern "C" __global__ void transpose_tiled(const float* __restrict__ in, float* __restrict__ out, int rows, int cols) {
  __shared__ float tile[TILE][TILE + 1];  // the spare column spreads a column over all the banks
  const long long top = blockIdx.y * TILE, left = blockIdx.x * TILE;
  const int lane = threadIdx.x;
  for (int i = threadIdx.y; i < TILE; i += blockDim.y) {
    if (top + i < rows && left + lane < cols) tile[i][lane] = in[(top + i) * cols + left + lane];
  }
  __syncthreads();
  for (int i = threadIdx.y; i < TILE; i += blockDim.y) {
    if (left + i < cols && top + lane < rows) out[(left + i) * rows + top + lane] = tile[lane][i];
  }
}
