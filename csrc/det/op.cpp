#include "det/kernel.h"
#include "target.h"

namespace fusezoo {
namespace {

struct Matrices {
  explicit Matrices(const Tensor& input) : dtype(float_dtype_of(input)) {
    const Shape shape = input.sizes();
    const size_t rank = shape.size();
    STD_TORCH_CHECK(rank >= 2 && shape[rank - 1] == shape[rank - 2],
                    "fusezoo: the det kernels take square matrices");
    const int limit = input.is_cuda() ? kMaxCudaOrder : kMaxCpuOrder;
    STD_TORCH_CHECK(shape[rank - 1] >= 1 && shape[rank - 1] <= limit,
                    "fusezoo: the det kernels take orders from 1 to ", limit);
    STD_TORCH_CHECK(size_of(dtype) >= 4, "fusezoo: the det kernels take float32 or float64");
    batch = Shape(shape.data(), rank - 2);
    count = Rows(input, 2).count;
    n = static_cast<int>(shape[rank - 1]);
  }

  DType dtype;
  Shape batch;
  int64_t count;
  int n;
};

std::tuple<Tensor, Tensor> forward(const Tensor& input, bool log) {
  const Matrices matrices(input);
  Call call(input);
  Output result = call.output(matrices.batch, matrices.dtype);
  Output logabsdet = call.output(matrices.batch, matrices.dtype, log);
  const DetForwardArgs args{call.input(input, input.numel()), result.array, logabsdet.array,
                            matrices.count, matrices.n};
  FUSEZOO_RUN(call, det_forward, args);
  return {std::move(result.tensor), std::move(logabsdet.tensor)};
}

Tensor det(Tensor input) { return std::get<0>(forward(input, false)); }

std::tuple<Tensor, Tensor> slogdet(Tensor input) { return forward(input, true); }

Tensor backward(Tensor input, Tensor weight, bool log) {
  const Matrices matrices(input);
  Call call(input);
  Output grad = call.output(input.sizes(), matrices.dtype);
  const DetBackwardArgs args{call.input(input, input.numel()),
                             call.input(weight, matrices.count, matrices.dtype),
                             grad.array,
                             matrices.count,
                             matrices.n,
                             log};
  FUSEZOO_RUN(call, det_backward, args);
  return std::move(grad.tensor);
}

}  // namespace

FUSEZOO_IMPLEMENT(m) {
  m.impl("det_forward", TORCH_BOX(&det));
  m.impl("slogdet_forward", TORCH_BOX(&slogdet));
  m.impl("det_backward", TORCH_BOX(&backward));
}

}  // namespace fusezoo
