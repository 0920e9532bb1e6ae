// Elimination with partial pivoting, one matrix row in each thread's registers and several matrices
// a warp. Rows are relabelled, never moved, and every matrix takes the same steps. One that needs
// the slow path is marked with a NaN and left to a second kernel, so the host never waits.
#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "det/rescue.h"

namespace fusezoo::cuda {
namespace {

constexpr int kThreads = 128;

// One thread's share of the elimination of a matrix of order up to kLanes.
template <class T, int kLanes>
struct RowOfMatrix {
  template <class Args>
  __device__ explicit RowOfMatrix(const Args& args) : n(args.n), lane(threadIdx.x % kLanes) {
    const int64_t number = int64_t{blockIdx.x} * (kThreads / kLanes) + threadIdx.x / kLanes;
    // Spare threads take part in the shuffles, on the last matrix, and write nothing.
    writes = number < args.count && lane < n;
    index = lesser(number, args.count - 1);
    const T* matrix = static_cast<const T*>(args.input.data) + index * n * n;
    T largest = 1;
#pragma unroll
    for (int j = 0; j < kLanes; ++j) {
      entries[j] = lane < n && j < n ? matrix[lane * n + j] : 0;
      largest = Max{}(largest, fabs(entries[j]));
    }
    floor = warp_reduce<kLanes>(largest, Max{}, kFullWarp) / kSafeSize<T>;
  }

  template <class U>
  __device__ static U from_lane(U value, int source) {
    return __shfl_sync(kFullWarp, value, source, kLanes);
  }

  // The lanes of this matrix for which `vote` holds, as bits counted from its first lane.
  __device__ static unsigned lanes_where(bool vote) {
    const int first = threadIdx.x & (kWarpSize - kLanes);
    return (__ballot_sync(kFullWarp, vote) & group_mask<kLanes>()) >> first;
  }

  // With kInvert, Gauss-Jordan in place: a cleared column holds a column of the right-hand side,
  // which starts as `diagonal` times the identity. The pivots are the same either way.
  template <bool kInvert>
  __device__ __forceinline__ void eliminate(T diagonal = 0) {
    unsigned unused = kFullWarp >> (kWarpSize - n);
#pragma unroll
    for (int k = 0; k < kLanes; ++k) {
      if (k >= n) break;
      const bool candidate = unused >> lane & 1;
      const T size = candidate ? fabs(entries[k]) : 0;
      const T best = warp_reduce<kLanes>(size, Max{}, kFullWarp);
      const int source = __ffs(lanes_where(candidate && !(size < best))) - 1;
      const T pivot = from_lane(entries[k], source);
      trusted &= best >= floor && best <= kSafeSize<T>;

      // Moving this row to the front would pass over the unused rows before it.
      const bool odd = __popc(unused & ((1u << source) - 1)) & 1;
      unused &= ~(1u << source);
      det.multiply(odd ? -pivot : pivot);

      const bool chosen = lane == source;
      const T multiplier = chosen ? 0 : entries[k] / pivot;
#pragma unroll
      for (int j = kInvert ? 0 : k + 1; j < kLanes; ++j) {
        if (j != k) entries[j] = fma(-multiplier, from_lane(entries[j], source), entries[j]);
      }
      if constexpr (kInvert) {
        entries[k] = chosen ? diagonal : -multiplier * diagonal;
        if (chosen) own_step = k, own_pivot = pivot;
        if (lane == k) row_of_step = source;
      }
    }
  }

  const int n, lane;
  int64_t index;
  bool writes, trusted = true;
  T entries[kLanes], floor, own_pivot = 1;
  typename Scaling<T>::Product det;
  int own_step = 0;
  int row_of_step = 0;  // lane k holds the row that gave pivot k
};

template <class T, int kLanes>
__global__ void __launch_bounds__(kThreads) det_forward_kernel(DetForwardArgs args) {
  RowOfMatrix<T, kLanes> row(args);
  row.template eliminate<false>();
  if (!row.writes || row.lane != 0) return;
  write_det<T>(args, row.index, row.det);
  if (!row.trusted) static_cast<T*>(args.result.data)[row.index] = NAN;
}

template <class T, int kLanes>
__global__ void __launch_bounds__(kThreads) det_backward_kernel(DetBackwardArgs args) {
  // The scale of det's gradient must be known before the inversion starts.
  typename Scaling<T>::Product det;
  if (!args.log) {
    RowOfMatrix<T, kLanes> row(args);
    row.template eliminate<false>();
    det = row.det;
  }
  RowOfMatrix<T, kLanes> row(args);
  const T weight = static_cast<const T*>(args.weight.data)[row.index];
  const auto scale = Scaling<T>::gradient_scale(weight, det);
  row.template eliminate<true>(scale.early);

  const T reciprocal = 1 / row.own_pivot;
  bool finite = true;
#pragma unroll
  for (int j = 0; j < kLanes; ++j) {
    row.entries[j] *= reciprocal;
    finite &= row.entries[j] * 0 == 0;
  }
  const bool solved = row.lanes_where(!finite) == 0 && row.trusted;

  // This thread holds a row of the inverse, so each store of the group fills a row of the gradient.
  T* grad = static_cast<T*>(args.grad.data) + row.index * row.n * row.n + row.own_step;
#pragma unroll
  for (int j = 0; j < kLanes; ++j) {
    if (j >= row.n) break;
    const int target = row.from_lane(row.row_of_step, j);
    if (row.writes) grad[target * row.n] = solved ? scale.late(row.entries[j]) : T(NAN);
  }
}

struct OneWarp {
  static constexpr int kSize = kWarpSize;
  __device__ int rank() const { return threadIdx.x; }
  __device__ void sync() const { __syncthreads(); }
};

// Each block is one warp, which looks at the marks of 32 matrices and redoes those that have one.
template <class T, class Args>
__global__ void __launch_bounds__(kWarpSize)
    det_rescue_kernel(Args args, const T* marks, int step) {
  __shared__ Rescue<kMaxCudaOrder> rescue;
  const int64_t first = int64_t{blockIdx.x} * kWarpSize, own = first + threadIdx.x;
  const T mark = own < args.count ? marks[own * step] : 0;
  for (unsigned marked = __ballot_sync(kFullWarp, mark != mark); marked; marked &= marked - 1) {
    const int64_t index = first + __ffs(marked) - 1;
    if constexpr (std::is_same_v<Args, DetForwardArgs>) {
      rescue.forward<T>(OneWarp{}, args, index);
    } else {
      rescue.backward<T>(OneWarp{}, args, index);
    }
  }
}

template <class T, int kLanes = 2, class Args>
void run(Context& context, const Args& args, const Array& marks, int step) {
  if (args.n > kLanes) {
    if constexpr (kLanes < kMaxCudaOrder) return run<T, 2 * kLanes>(context, args, marks, step);
    fail("compute a determinant", "the CUDA kernels take orders up to 32");
  }
  const int64_t blocks = ceil_div(args.count, kThreads / kLanes);
  if constexpr (std::is_same_v<Args, DetForwardArgs>) {
    launch(context, det_forward_kernel<T, kLanes>, blocks, kThreads, 0, args);
  } else {
    launch(context, det_backward_kernel<T, kLanes>, blocks, kThreads, 0, args);
  }
  launch(context, det_rescue_kernel<T, Args>, ceil_div(args.count, kWarpSize), kWarpSize, 0, args,
         static_cast<const T*>(marks.data), step);
}

template <class Args>
void dispatch(Context& context, const Args& args, const Array& marks, int step) {
  if (args.input.dtype == DType::kFloat32) return run<float>(context, args, marks, step);
  run<double>(context, args, marks, step);
}

}  // namespace

void det_forward(Context& context, const DetForwardArgs& args) {
  dispatch(context, args, args.result, 1);
}

void det_backward(Context& context, const DetBackwardArgs& args) {
  dispatch(context, args, args.grad, args.n * args.n);
}

}  // namespace fusezoo::cuda
