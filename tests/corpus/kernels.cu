// The corpus's CUDA kernels. Each works in float and rounds once.

__device__ int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

template <class T> __device__ void update(float alpha, const T* x, T* y, int i) {
  y[i] = T(alpha * float(x[i]) + float(y[i]));
}

// y += alpha * x

template <class T> __global__ void grid_stride(float alpha, const T* x, T* y, int n) {
  for (int i = thread_index(); i < n; i += gridDim.x * blockDim.x) update(alpha, x, y, i);
}

template <class T> __global__ void fours_and_tail(float alpha, const T* x, T* y, int n) {
  int first = 4 * thread_index();
  for (int i = first; i < min(first + 4, n); ++i) update(alpha, x, y, i);
}

template <class T> __global__ void fours_without_tail(float alpha, const T* x, T* y, int n) {
  int first = 4 * thread_index();
  if (first + 4 > n) return;
  for (int i = first; i < first + 4; ++i) update(alpha, x, y, i);
}

template <class T> __global__ void out_of_bounds(float alpha, const T* x, T* y, int n) {
  if (thread_index() <= n) update(alpha, x, y, thread_index());
}

// The sums of rows, with a block of 64 threads to a row

constexpr int THREADS = 64;

template <class T> __device__ float own_share(const T* x, int cols) {
  float total = 0;
  for (int i = threadIdx.x; i < cols; i += THREADS) total += float(x[blockIdx.x * cols + i]);
  return total;
}

__device__ float warp_sum(float value) {
  for (int lanes = 16; lanes; lanes /= 2) value += __shfl_xor_sync(~0u, value, lanes);
  return value;
}

__device__ float tree_sum(float value, int last_step) {
  __shared__ float partial[THREADS];
  partial[threadIdx.x] = value;
  for (int step = THREADS / 2; step >= last_step; step /= 2) {
    __syncthreads();
    if (threadIdx.x < step) partial[threadIdx.x] += partial[threadIdx.x + step];
  }
  __syncthreads();
  return partial[0];
}

template <class T> __global__ void shared_tree(const T* x, T* out, int cols) {
  float total = tree_sum(own_share(x, cols), 1);
  if (threadIdx.x == 0) out[blockIdx.x] = T(total);
}

template <class T> __global__ void shuffles_and_atomics(const T* x, T* out, int cols) {
  __shared__ float total;
  if (threadIdx.x == 0) total = 0;
  __syncthreads();
  float share = warp_sum(own_share(x, cols));
  if (threadIdx.x % 32 == 0) atomicAdd(&total, share);
  __syncthreads();
  if (threadIdx.x == 0) out[blockIdx.x] = T(total);
}

template <class T> __global__ void tree_stops_early(const T* x, T* out, int cols) {
  float total = tree_sum(own_share(x, cols), 2);
  if (threadIdx.x == 0) out[blockIdx.x] = T(total);
}

template <class T> __global__ void first_warp_only(const T* x, T* out, int cols) {
  float total = warp_sum(own_share(x, cols));
  if (threadIdx.x == 0) out[blockIdx.x] = T(total);
}

// Softmax, with a warp to a row

__device__ float warp_max(float value) {
  for (int lanes = 16; lanes; lanes /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, lanes));
  return value;
}

template <class T> __device__ void normalise(const T* row, T* out, int cols, float peak, float total) {
  for (int i = threadIdx.x; i < cols; i += 32) out[blockIdx.x * cols + i] = T(__expf(float(row[i]) - peak) / total);
}

template <class T> __device__ void padded_softmax(const T* x, T* out, int cols, float padding) {
  const T* row = x + blockIdx.x * cols;
  int padded = (cols + 31) / 32 * 32;
  float peak = -1e30f, total = 0;
  for (int i = threadIdx.x; i < padded; i += 32) peak = fmaxf(peak, i < cols ? float(row[i]) : padding);
  peak = warp_max(peak);
  for (int i = threadIdx.x; i < padded; i += 32) total += __expf((i < cols ? float(row[i]) : padding) - peak);
  normalise(row, out, cols, peak, warp_sum(total));
}

template <class T> __global__ void three_passes(const T* x, T* out, int cols) { padded_softmax(x, out, cols, -1e30f); }

template <class T> __global__ void loads_zeros(const T* x, T* out, int cols) { padded_softmax(x, out, cols, 0); }

template <class T> __global__ void online(const T* x, T* out, int cols) {
  const T* row = x + blockIdx.x * cols;
  float peak = -1e30f, total = 0;
  for (int i = threadIdx.x; i < cols; i += 32) {
    float raised = fmaxf(peak, float(row[i]));
    total = total * __expf(peak - raised) + __expf(float(row[i]) - raised);
    peak = raised;
  }
  float highest = warp_max(peak);
  normalise(row, out, cols, highest, warp_sum(total * __expf(peak - highest)));
}

// Products of square matrices, with a thread to an element

constexpr int TILE = 8;

template <class T> __device__ void tiled_product(const T* a, const T* b, T* c, int n, int tiles) {
  __shared__ float left[TILE][TILE], right[TILE][TILE];
  int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * TILE + y, col = blockIdx.x * TILE + x;
  float total = 0;
  for (int start = 0; start < tiles * TILE; start += TILE) {
    left[y][x] = row < n && start + x < n ? float(a[row * n + start + x]) : 0;
    right[y][x] = col < n && start + y < n ? float(b[(start + y) * n + col]) : 0;
    __syncthreads();
    for (int k = 0; k < TILE; ++k) total += left[y][k] * right[k][x];
    __syncthreads();
  }
  if (row < n && col < n) c[row * n + col] = T(total);
}

template <class T> __global__ void shared_tiles(const T* a, const T* b, T* c, int n) {
  tiled_product(a, b, c, n, (n + TILE - 1) / TILE);
}

template <class T> __global__ void tiles_rounded_down(const T* a, const T* b, T* c, int n) {
  tiled_product(a, b, c, n, n / TILE);
}

template <class T> __global__ void backwards_in_double(const T* a, const T* b, T* c, int n) {
  int row = blockIdx.y * TILE + threadIdx.y, col = blockIdx.x * TILE + threadIdx.x;
  if (row >= n || col >= n) return;
  double total = 0;
  for (int k = n - 1; k >= 0; --k) total += double(float(a[row * n + k])) * float(b[k * n + col]);
  c[row * n + col] = T(float(total));
}

__device__ int tickets;  // Nothing puts it back to zero.

template <class T> __global__ void first_launch_only(const T* a, const T* b, T* c, int n) {
  int blocks = gridDim.x * gridDim.y;
  __shared__ int ticket;
  if (threadIdx.x == 0 && threadIdx.y == 0) ticket = atomicAdd(&tickets, 1);
  __syncthreads();
  if (ticket < blocks) tiled_product(a, b, c, n, (n + TILE - 1) / TILE);
}
